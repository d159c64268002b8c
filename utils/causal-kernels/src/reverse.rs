//! Turning filters round, between our order of taps and that of cuDNN's FFT calls.

use cudnn::causal::Conv1d;
use gpu::{Buffer, Gpu, Kernel, Launch, Module, Nvrtc, Result, Source};

const TEXT: &str = r#"extern "C" __global__ void reverse(const ELEMENT* from, ELEMENT* to, long long width, long long count) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < count) to[at] = from[at + width - 1 - 2 * (at % width)];
}"#;

/// Copies the (D, K) weights of one problem, with each channel's taps in the opposite order.
#[derive(Debug)]
pub struct Reverse {
    gpu: Gpu,
    kernel: Kernel,
    conv: Conv1d,
}

impl Reverse {
    /// Compiles it.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, conv: Conv1d) -> Result<Reverse> {
        let element = if conv.sizes.element.bytes() == 2 { "short" } else { "int" };
        let source = Source { text: TEXT.into(), options: vec![format!("-DELEMENT={element}")] };
        let kernel = Module::compile(gpu, nvrtc, &source)?.kernel("reverse")?;
        Ok(Reverse { gpu: gpu.clone(), kernel, conv })
    }

    /// Queues the copy.
    pub fn copy(&self, from: &Buffer, to: &Buffer) -> Result<()> {
        let Conv1d { sizes, width, .. } = self.conv;
        let (count, size) = (sizes.dim.saturating_mul(width), sizes.element.bytes());
        for (name, buffer) in [("the filters", from), ("their reverse", to)] {
            buffer.require(name, &self.gpu, count.saturating_mul(size), size)?;
        }
        let launch = Launch { blocks: count.div_ceil(256) as u32, threads: 256, shared_bytes: 0 };
        // SAFETY: both buffers hold `count` elements.
        unsafe { self.kernel.launch(launch, &[from.into(), to.into(), width.into(), count.into()]) }
    }
}
