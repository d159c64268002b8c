//! Given a `libcudnn_graph.so.9`, prints its version, its CUDA's and its newest architecture, or else
//! the loader's complaint. It is a program because cuDNN cannot be unloaded once it has been asked.

#![no_std]
#![no_main]

use core::ffi::{c_char, c_int, c_void};

const RTLD_NOW: c_int = 2;

#[link(name = "c")]
#[link(name = "dl")]
unsafe extern "C" {
    fn dlopen(file: *const c_char, mode: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<extern "C" fn() -> usize>;
    fn dlerror() -> *const c_char;
    fn printf(format: *const c_char, ...) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn main(_: c_int, arguments: *const *const c_char) -> c_int {
    let names = [c"cudnnGetVersion", c"cudnnGetCudartVersion", c"cudnnGetMaxDeviceVersion"];
    // SAFETY: the caller passes one path, and the three functions take nothing and return a size_t.
    unsafe {
        let library = dlopen(*arguments.add(1), RTLD_NOW);
        let find = |name: &core::ffi::CStr| match library.is_null() {
            true => None,
            false => dlsym(library, name.as_ptr()),
        };
        // cuDNN may log to stdout too, so the answer gets a line of its own.
        match names.map(find) {
            [Some(version), Some(cuda), Some(arch)] => {
                printf(c"\n%zu %zu %zu".as_ptr(), version(), cuda(), arch())
            }
            _ => printf(c"\n%s".as_ptr(), dlerror()),
        };
    }
    0
}

#[panic_handler]
fn unreachable(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
