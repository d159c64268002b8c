//! A decode step on a framework's own tensors, whose states are (slots, D, length).

use cudnn::causal::{Activation, Conv1d, Sizes};
use gpu::{Argument, Gpu, Kernel, Launch, Module, Nvrtc, Result, Source};

use crate::cut::{ALIGNMENT, Cut, FILTERS, Machine};
use crate::schedule::SHORT;

const THREADS: u64 = 128;

/// All that a decode step depends on, but its addresses.
#[derive(Debug, Clone, Copy)]
pub struct Decoding {
    /// Its length is that of x, which is (entries, D, tokens). Its layout plays no part.
    pub conv: Conv1d,
    /// Those of x, in elements.
    pub x_strides: [u64; 3],
    /// The states' slots, and the length of each, which is at least K − 1.
    pub states: [u64; 2],
    /// Those of the states.
    pub state_strides: [u64; 3],
    /// Whether the weights and the bias are f32, and not of x's type.
    pub f32_weights: bool,
    /// Whether each state is a ring, in which a position says where the next token goes.
    pub has_rings: bool,
    /// Whether x, the states, the weights and the bias all start at multiples of 16 bytes.
    pub is_aligned: bool,
}

/// The kernel of one layer's decode step.
#[derive(Debug)]
pub struct Update {
    kernel: Kernel,
    launch: Launch,
    decoding: Decoding,
}

impl Decoding {
    /// What NVRTC compiles.
    pub fn source(&self, machine: Machine) -> Result<Source> {
        self.conv.validate()?;
        Ok(self.cut().schedule(self.conv.sizes, false, machine)?.source)
    }

    fn cut(&self) -> Cut {
        let Decoding { conv, x_strides, states: [_, length], state_strides, .. } = *self;
        let Sizes { batch, dim, seq_len: tokens, element } = conv.sizes;
        let is_channels_last = state_strides[1] == 1 && (state_strides[2] == dim || length == 1);
        let is_packed = is_channels_last || state_strides[1..] == [length, 1];
        // Half the widest access makes twice as many threads, which hide each other's waits.
        let piece = ALIGNMENT / 2 / element.bytes();
        let is_usual = is_packed
            && (tokens, x_strides[1]) == (1, 1)
            && (1..=SHORT).contains(&length)
            && (self.is_aligned && !self.has_rings)
            && [dim, x_strides[0], state_strides[0]].iter().all(|it| it.is_multiple_of(piece));
        let usual = [("LENGTH", length), ("CHANNELS_LAST", is_channels_last.into())];
        let mut defines = vec![
            ("WIDTH", conv.width),
            ("SILU", (conv.activation == Activation::Silu).into()),
            ("F32_WEIGHTS", self.f32_weights.into()),
        ];
        defines.extend(usual.into_iter().filter(|_| is_usual));
        Cut {
            files: &[FILTERS, include_str!("../kernels/update.cu")],
            defines,
            access: if is_usual { "EVEN" } else { "RAGGED" },
            piece,
            threads: THREADS,
            blocks: match is_usual {
                true => batch * dim.div_ceil(THREADS * piece),
                false => (batch * dim).div_ceil(THREADS),
            },
            blocks_per_sm: 4,
            ..Cut::default()
        }
    }
}

impl Update {
    /// Compiles it.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, decoding: Decoding) -> Result<Update> {
        let module = Module::compile(gpu, nvrtc, &decoding.source(Machine::of(gpu))?)?;
        let launch = Launch {
            blocks: decoding.cut().blocks as u32,
            threads: THREADS as u32,
            shared_bytes: 0,
        };
        Ok(Update { kernel: module.kernel("update")?, launch, decoding })
    }

    /// Queues a step, given the addresses of x, the states, w (D, K), b (D), a packed y, the slots and the positions.
    ///
    /// The last two hold an i32 for each entry. They and b may be absent, as the address 0. An entry whose
    /// slot is out of range gets zeros.
    ///
    /// # Safety
    /// The memory must be as described. Nothing that is written may overlap anything else.
    pub unsafe fn launch(&self, addresses: [u64; 7]) -> Result<()> {
        let Decoding { conv: Conv1d { sizes, .. }, x_strides, states, state_strides, .. } =
            self.decoding;
        let words = addresses.into_iter().chain([sizes.batch, sizes.seq_len]).chain(x_strides);
        let words = words.chain(states).chain(state_strides).map(Argument::from);
        // SAFETY: the caller vouches for the memory.
        unsafe { self.kernel.launch(self.launch, &Vec::from_iter(words)) }
    }
}
