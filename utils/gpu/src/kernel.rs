use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaFunction, CudaModule, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::{Buffer, Gpu, Nvrtc, Result, Source};

/// Compiled source, loaded on one GPU.
#[derive(Debug, Clone)]
pub struct Module {
    gpu: Gpu,
    module: Arc<CudaModule>,
}

impl Module {
    /// Compiles `source` for `gpu` and loads it.
    pub fn compile(gpu: &Gpu, nvrtc: &Nvrtc, source: &Source) -> Result<Self> {
        let cubin = nvrtc.compile(source, gpu.info().arch)?;
        let module = gpu.stream().context().load_module(Ptx::from_binary(cubin))?;
        Ok(Module { gpu: gpu.clone(), module })
    }

    /// Finds an `extern "C"` kernel.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        Ok(Kernel { gpu: self.gpu.clone(), function: self.module.load_function(name)? })
    }
}

/// The size of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

/// One 64-bit kernel parameter: a pointer, a `long long` or a `double`.
#[derive(Debug, Clone, Copy)]
pub struct Argument(u64);

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        Argument(buffer.address())
    }
}

impl From<u64> for Argument {
    fn from(integer: u64) -> Self {
        Argument(integer)
    }
}

impl From<f64> for Argument {
    fn from(real: f64) -> Self {
        Argument(real.to_bits())
    }
}

/// A kernel that is ready to launch on its GPU's stream.
#[derive(Debug, Clone)]
pub struct Kernel {
    gpu: Gpu,
    function: CudaFunction,
}

impl Kernel {
    /// Lets launches use `bytes` of dynamic shared memory. The default limit is 48 KiB.
    pub fn allow_shared_memory(&self, bytes: u32) -> Result<()> {
        self.gpu.make_current()?;
        let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        Ok(self.function.set_attribute(limit, bytes as i32)?)
    }

    /// Queues the kernel.
    ///
    /// # Safety
    /// `arguments` must match the kernel's parameters, and the kernel must stay inside the buffers
    /// among them, which must belong to this GPU's stream.
    pub unsafe fn launch(&self, size: Launch, arguments: &[Argument]) -> Result<()> {
        crate::keep_for_recording(self);
        let mut launch = self.gpu.stream().launch_builder(&self.function);
        for Argument(bits) in arguments {
            launch.arg(bits);
        }
        let config = LaunchConfig {
            grid_dim: (size.blocks, 1, 1),
            block_dim: (size.threads, 1, 1),
            shared_mem_bytes: size.shared_bytes,
        };
        // SAFETY: the caller vouches for the arguments.
        self.gpu.queue(|| Ok(unsafe { launch.launch(config) }.map(drop)?))
    }
}
