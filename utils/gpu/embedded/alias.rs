//! An empty library. `build.rs` links it as `libcuda.so`, with a need for `libcuda.so.1`.

#![no_std]

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
