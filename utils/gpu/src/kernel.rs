use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaFunction, CudaModule, DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::{Buffer, Gpu, Nvrtc, Result, Source, TensorMap};

type Loaded = HashMap<(usize, Source), Weak<CudaModule>>;
/// The modules that are in use, by their context. Other streams and other sizes often need the same one.
static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(Mutex::default);

#[repr(transparent)]
struct Maps([TensorMap; 4]);

// SAFETY: it is plain bytes, laid out as a C struct of four maps.
unsafe impl DeviceRepr for Maps {}

/// Compiled source, loaded on one GPU.
#[derive(Debug, Clone)]
pub struct Module {
    gpu: Gpu,
    module: Arc<CudaModule>,
}

impl Module {
    /// Compiles `source` for `gpu` and loads it.
    pub fn compile(gpu: &Gpu, nvrtc: &Nvrtc, source: &Source) -> Result<Self> {
        let (context, loaded) =
            (gpu.stream().context(), || LOADED.lock().unwrap_or_else(PoisonError::into_inner));
        let key = (context.cu_ctx().addr(), source.clone());
        if let Some(module) = loaded().get(&key).and_then(Weak::upgrade) {
            return Ok(Module { gpu: gpu.clone(), module });
        }
        let module =
            context.load_module(Ptx::from_binary(nvrtc.compile(source, gpu.info().arch)?))?;
        loaded().retain(|_, module| module.strong_count() > 0);
        loaded().insert(key, Arc::downgrade(&module));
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
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_with(size, arguments, None) }
    }

    /// Like [`Self::launch`], for a kernel whose last parameter is a struct of four maps.
    ///
    /// # Safety
    /// As for [`Self::launch`], which also holds for the maps' tensors.
    pub unsafe fn launch_with(
        &self,
        size: Launch,
        arguments: &[Argument],
        maps: Option<[TensorMap; 4]>,
    ) -> Result<()> {
        let maps = maps.map(Maps);
        crate::keep_for_recording(self);
        let mut launch = self.gpu.stream().launch_builder(&self.function);
        for Argument(bits) in arguments {
            launch.arg(bits);
        }
        maps.as_ref().map(|maps| launch.arg(maps));
        let config = LaunchConfig {
            grid_dim: (size.blocks, 1, 1),
            block_dim: (size.threads, 1, 1),
            shared_mem_bytes: size.shared_bytes,
        };
        // SAFETY: the caller vouches for the arguments.
        self.gpu.queue(|| Ok(unsafe { launch.launch(config) }.map(drop)?))
    }
}
