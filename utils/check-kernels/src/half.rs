//! Float to half on the GPU, by the hardware's own instruction.

use gpu::{Buffer, Gpu, Launch, Module, Nvrtc, Result, Source};

const KERNEL: &str = r#"
extern "C" __global__ void float_to_half(const float* from, unsigned short* to, long long count) {
    for (long long index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to[index]) : "f"(from[index]));
    }
}"#;

/// The kernel, loaded on one GPU.
#[derive(Debug, Clone)]
pub struct Kernels {
    gpu: Gpu,
    module: Module,
}

impl Kernels {
    /// The CUDA source, which compiles without a GPU.
    pub fn source() -> Source {
        Source { text: KERNEL.into(), options: Vec::new() }
    }

    /// Compiles it for `gpu`.
    pub fn compile(gpu: &Gpu, nvrtc: &Nvrtc) -> Result<Self> {
        Ok(Kernels { gpu: gpu.clone(), module: Module::compile(gpu, nvrtc, &Self::source())? })
    }

    /// Rounds each f32 to the nearest even f16, into a new buffer.
    pub fn float_to_half(&self, floats: &Buffer) -> Result<Buffer> {
        floats.require("the floats", &self.gpu, floats.len() as u64, 4)?;
        let count = floats.len() / 4;
        let (halves, size) =
            (self.gpu.alloc(2 * count)?, Launch { blocks: 1024, threads: 256, shared_bytes: 0 });
        let arguments = [floats.into(), (&halves).into(), (count as u64).into()];
        // SAFETY: both buffers hold `count` elements.
        unsafe { self.module.kernel("float_to_half")?.launch(size, &arguments) }?;
        Ok(halves)
    }
}
