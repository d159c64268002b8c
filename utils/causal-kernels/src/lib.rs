//! CUDA kernels for causal conv1d that run at the speed of memory, on sm_75 and newer.
//!
//! They need the driver and NVRTC, and no cuDNN or CUDA headers. Each direction compiles at its
//! first call, for its width, type, layout and channel count. Sums are f32, and tensors are
//! aligned to 16 bytes.
//!
//! | file in `kernels/` | serves |
//! | --- | --- |
//! | `rows.cu` | NCW, up to 8 taps |
//! | `columns.cu` | NWH, up to 8 taps |
//! | `tiles.cu` | both layouts, up to 256 taps |
//! | `b2b.cu` | the back-to-back block |
//! | `packed.cu`, `step.cu` | the [`stream`] calls of a server |
//! | `update.cu` | an [`Update`], the decode step for PyTorch's tensors |
//!
//! An infinity or a NaN changes only the samples whose window holds it, and its channel's weight gradients.
//!
//! ```no_run
//! use causal_kernels::{Activation, Conv1d, Element, Inputs, Kernels, Layout, Sizes};
//!
//! let gpu = gpu::Driver::load()?.open(0)?;
//! let nvrtc = gpu::Nvrtc::open("libnvrtc.so.13".as_ref())?;
//! let sizes = Sizes { batch: 1, dim: 1, seq_len: 3, element: Element::F32 };
//! let conv = Conv1d { sizes, width: 2, layout: Layout::Ncw, activation: Activation::Identity };
//!
//! let upload = |values: &[f32]| gpu.upload(&values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>());
//! let inputs = Inputs { x: upload(&[1.0, 2.0, 3.0])?, w: upload(&[10.0, 1.0])?, b: upload(&[0.0])? };
//! let y = gpu.alloc(12)?;
//! Kernels::new(&gpu, &nvrtc, conv).forward(&inputs, &y)?;
//! assert_eq!(y.read()?, upload(&[1.0, 12.0, 23.0])?.read()?);
//! # Ok::<(), gpu::Error>(())
//! ```

mod cut;
mod pass;
mod reverse;
mod schedule;
pub mod stream;
mod tiling;
mod update;

use std::sync::OnceLock;

pub use cudnn::causal::{
    Activation, B2b, B2bGradients, B2bInputs, Conv1d, Element, Gradients, InputGradients, Inputs,
    Layout, MAX_WIDTH, Sizes,
};
use gpu::{Buffer, Gpu, Nvrtc, Result};

pub use self::cut::Machine;
pub use self::pass::Pass;
pub use self::reverse::Reverse;
pub use self::schedule::{Direction, Foreign, Schedule};
pub use self::update::{Decoding, Update};

/// The kernels of one problem, a [`Conv1d`] or a [`B2b`], on one GPU.
#[derive(Debug)]
pub struct Kernels<Problem> {
    gpu: Gpu,
    nvrtc: Nvrtc,
    problem: Problem,
    machine: Machine,
    deterministic: bool,
    passes: [OnceLock<Pass>; 2],
}

impl<Problem> Kernels<Problem> {
    /// Compiles nothing yet. Give `nvrtc` a cache, and later processes skip the compilation.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, problem: Problem) -> Self {
        let machine = Machine::of(gpu);
        let (gpu, nvrtc) = (gpu.clone(), nvrtc.clone());
        Kernels { gpu, nvrtc, problem, machine, deterministic: false, passes: Default::default() }
    }

    /// Whether the weight gradients repeat bit for bit, at the cost of a second kernel. The other
    /// results always do.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Kernels { deterministic, passes: Default::default(), ..self }
    }

    /// Takes the kernels that another kind of GPU would get, so that one GPU can test them all.
    pub fn as_on(self, machine: Machine) -> Self {
        Kernels { machine, passes: Default::default(), ..self }
    }

    fn pass(
        &self,
        schedule: fn(&Problem, Direction, Machine) -> Result<Schedule>,
        direction: Direction,
        gradients: &[(&Buffer, u64)],
    ) -> Result<&Pass> {
        let known = &self.passes[direction as usize];
        if let Some(pass) = known.get() {
            return Ok(pass);
        }
        let schedule = schedule(&self.problem, direction, self.machine)?;
        let mut pass = Pass::new(&self.gpu, &self.nvrtc, schedule)?;
        if self.deterministic && direction == Direction::Backward {
            pass = pass.in_order(gradients.iter().map(|(_, elements)| elements).sum())?;
        }
        Ok(known.get_or_init(|| pass))
    }
}

impl Kernels<Conv1d> {
    /// Queues the forward pass.
    pub fn forward(&self, inputs: &Inputs, y: &Buffer) -> Result<()> {
        let Inputs { x, w, b } = inputs;
        self.problem.require_forward(&self.gpu, inputs, y)?;
        let pass = self.pass(Schedule::conv1d, Direction::Forward, &[])?;
        pass.require_aligned(&[("x", x), ("w", w), ("b", b), ("y", y)])?;
        // SAFETY: the buffers were just checked.
        unsafe { pass.launch(&[x, w, b, y], &[]) }
    }

    /// Queues the backward pass.
    pub fn backward(
        &self,
        inputs: &Inputs,
        dy: &Buffer,
        to: &InputGradients,
        gradients: Gradients,
    ) -> Result<()> {
        let (Inputs { x, w, b }, Conv1d { sizes, width, .. }) = (inputs, self.problem);
        let sums = [(&to.dw, sizes.dim.saturating_mul(width)), (&to.db, sizes.dim)];
        let pass = self.pass(Schedule::conv1d, Direction::Backward, &sums)?;
        pass.require_aligned(&[("x", x), ("w", w), ("b", b), ("dy", dy), ("dx", &to.dx)])?;
        self.problem.prepare_backward(&self.gpu, inputs, dy, to, gradients)?;
        // SAFETY: the buffers were just checked.
        unsafe { pass.launch(&[x, w, b, dy, &to.dx], &sums) }
    }
}

impl Kernels<B2b> {
    /// Queues the forward pass. Keep `y` for the backward pass.
    pub fn forward(&self, inputs: &B2bInputs, y: &Buffer, y_gated: &Buffer) -> Result<()> {
        let B2bInputs { x, w_proj, w_mixer, skip } = inputs;
        self.problem.require_forward(&self.gpu, inputs, y, y_gated)?;
        let pass = self.pass(Schedule::b2b, Direction::Forward, &[])?;
        pass.require_aligned(&[("x", x), ("y", y), ("y_gated", y_gated)])?;
        // SAFETY: the buffers were just checked.
        unsafe { pass.launch(&[x, w_proj, w_mixer, skip, y, y_gated], &[]) }
    }

    /// Queues the backward pass. `y` is the forward pass's, and `dy` the gradient of y_gated.
    pub fn backward(
        &self,
        inputs: &B2bInputs,
        [y, dy]: [&Buffer; 2],
        to: &B2bGradients,
        gradients: Gradients,
    ) -> Result<()> {
        let B2bInputs { x, w_proj, w_mixer, skip } = inputs;
        let B2b { sizes: Sizes { dim, .. }, proj_width, mixer_width } = self.problem;
        let sums = [
            (&to.dw_proj, dim.saturating_mul(proj_width).saturating_mul(3)),
            (&to.dw_mixer, dim.saturating_mul(mixer_width)),
            (&to.dskip, dim),
        ];
        let pass = self.pass(Schedule::b2b, Direction::Backward, &sums)?;
        pass.require_aligned(&[("x", x), ("y", y), ("dy", dy), ("dx", &to.dx)])?;
        self.problem.prepare_backward(&self.gpu, inputs, [y, dy], to, gradients)?;
        // SAFETY: the buffers were just checked.
        unsafe { pass.launch(&[x, w_proj, w_mixer, skip, y, dy, &to.dx], &sums) }
    }
}
