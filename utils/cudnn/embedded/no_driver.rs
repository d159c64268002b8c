//! A `libcuda.so.1` that refuses every call.
//!
//! cuDNN will not answer for its run-time compiled engines until a library of that name has these
//! functions, though it needs nothing of them to answer.

#![no_std]

/// `CUDA_ERROR_STUB_LIBRARY`
const NOT_A_DRIVER: u32 = 34;

macro_rules! refuse {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> u32 {
            NOT_A_DRIVER
        }
    )*};
}

refuse! {
    cuInit cuGetErrorName cuGetErrorString cuDriverGetVersion cuDeviceGet cuDeviceGetCount
    cuCtxGetCurrent cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent cuStreamGetCtx
    cuLinkCreate cuLinkAddData cuLinkComplete cuLinkDestroy
    cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel
    cuLibraryLoadData cuLibraryLoadFromFile cuLibraryGetKernel cuLibraryUnload
    cuKernelSetAttribute cuKernelGetAttribute cuKernelGetFunction
    cuOccupancyMaxPotentialClusterSize
}

#[panic_handler]
fn unreachable(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
