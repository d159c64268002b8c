//! A decode step on a framework's own tensors, whose states are (slots, D, length).

use cudnn::causal::{Activation, Conv1d};
use gpu::{Argument, Gpu, Kernel, Launch, Module, Nvrtc, Result};

use crate::cut::{Cut, Machine, widest_piece};
use crate::schedule::Schedule;

const THREADS: u64 = 128;

/// A tensor of (entries, D, steps).
#[derive(Debug, Clone, Copy)]
pub struct Strided {
    /// That of its first element.
    pub address: u64,
    /// The size of its first axis.
    pub entries: u64,
    /// The size of its last axis.
    pub steps: u64,
    /// In elements.
    pub strides: [u64; 3],
}

/// The kernel of one layer's decode step.
#[derive(Debug)]
pub struct Update {
    kernel: Kernel,
    dim: u64,
}

impl Schedule {
    /// The schedule of an [`Update`]. The batch, the length and the layout play no part in it.
    pub fn update(conv: &Conv1d, f32_weights: bool, machine: Machine) -> Result<Schedule> {
        conv.validate()?;
        let is_silu = conv.activation == Activation::Silu;
        let cut = Cut {
            files: &[include_str!("../kernels/update.cu")],
            defines: vec![
                ("WIDTH", conv.width),
                ("SILU", is_silu.into()),
                ("F32_WEIGHTS", f32_weights.into()),
            ],
            access: "RAGGED",
            piece: widest_piece(conv.sizes),
            threads: THREADS,
            blocks_per_sm: 1,
            ..Cut::default()
        };
        cut.schedule(conv.sizes, false, machine)
    }
}

impl Update {
    /// Compiles it, for weights and a bias in f32 or else in the type of x.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, conv: &Conv1d, f32_weights: bool) -> Result<Update> {
        let schedule = Schedule::update(conv, f32_weights, Machine::of(gpu))?;
        let kernel = Module::compile(gpu, nvrtc, schedule.source())?.kernel("update")?;
        Ok(Update { kernel, dim: conv.sizes.dim })
    }

    /// Queues a step. `packed` has the addresses of w (D, K), b (D), y (sized as x), the slots and the positions.
    ///
    /// The last two hold an i32 for each entry. They and b may be absent, as the address 0. An entry whose
    /// slot is out of range gets zeros. With positions a state is a ring, and the next token goes to that place in it.
    ///
    /// # Safety
    /// The memory must be as described, and a state at least K − 1 long. Nothing that is written may overlap anything else.
    pub unsafe fn launch(&self, x: Strided, states: Strided, packed: [u64; 5]) -> Result<()> {
        let words = |it: Strided| [it.address, it.entries, it.steps].into_iter().chain(it.strides);
        let words = packed.into_iter().chain(words(x)).chain(words(states));
        let blocks = (x.entries * self.dim).div_ceil(THREADS).max(1) as u32;
        let size = Launch { blocks, threads: THREADS as u32, shared_bytes: 0 };
        // SAFETY: the caller vouches for the memory.
        unsafe { self.kernel.launch(size, &Vec::from_iter(words.map(Argument::from))) }
    }
}
