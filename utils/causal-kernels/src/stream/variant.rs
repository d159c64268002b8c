//! Which kernel serves a call, and how its work is cut into blocks.

use cudnn::causal::{Activation, Conv1d, Element, Layout, Sizes};
use gpu::{Error, Launch, Result, Source};

use crate::cut::{Cut, FILTERS, Machine};
use crate::schedule::{self, SHORT, SLIDER};

const STATES: &str = include_str!("../../kernels/states.cuh");
const THREADS: u64 = 128;

/// One causal convolution with a bias, apart from its batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layer {
    /// D, the channels.
    pub dim: u64,
    /// K, from 1 to 8.
    pub width: u64,
    /// The type of every tensor but the weight gradients.
    pub element: Element,
    /// What is applied after the bias.
    pub activation: Activation,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Forward,
    Backward,
    Step,
}

/// All that a compiled kernel depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    pub layer: Layer,
    pub kind: Kind,
    /// Those of x, of y or dy, and of dx.
    pub strides: [u64; 3],
    /// In bytes.
    pub alignment: u64,
}

impl Layer {
    /// Checks the sizes.
    pub fn validate(&self) -> Result<()> {
        if !(1..=SHORT).contains(&self.width) {
            return Err(Error::Invalid(format!(
                "width is {}, and must be from 1 to {SHORT}",
                self.width
            )));
        }
        self.over(1).validate()
    }

    /// What NVRTC compiles for each call, on dense rows with this alignment in bytes. It needs no GPU.
    pub fn sources(self, machine: Machine, alignment: u64) -> Result<Vec<Source>> {
        self.validate()?;
        let variant = |kind| Variant { layer: self, kind, strides: [self.dim; 3], alignment };
        [Kind::Forward, Kind::Backward, Kind::Step]
            .into_iter()
            .map(|kind| variant(kind).source(machine))
            .collect()
    }

    /// The launch with one thread for each channel of each sequence.
    pub(super) fn ends(&self, sequences: u64) -> Result<Launch> {
        launch(sequences.saturating_mul(self.dim.div_ceil(THREADS)))
    }

    fn over(self, tokens: u64) -> Conv1d {
        let Layer { dim, width, element, activation } = self;
        Conv1d {
            sizes: Sizes { batch: 1, dim, seq_len: tokens, element },
            width,
            layout: Layout::Nwh,
            activation,
        }
    }
}

fn launch(blocks: u64) -> Result<Launch> {
    match i32::try_from(blocks) {
        Ok(blocks) => {
            Ok(Launch { blocks: blocks as u32, threads: THREADS as u32, shared_bytes: 0 })
        }
        Err(_) => Err(Error::Invalid("the batch is more than one launch can take".into())),
    }
}

impl Variant {
    /// The launch over packed rows, and the length of a stretch.
    pub fn walks(&self, tokens: u64, machine: Machine) -> Result<(Launch, u64)> {
        let cut = self.cut(tokens, machine);
        Ok((launch(cut.blocks)?, cut.stretch))
    }

    pub fn step(&self, entries: u64) -> Result<Launch> {
        launch(entries.saturating_mul(self.layer.dim.div_ceil(THREADS * self.widest())))
    }

    pub fn source(&self, machine: Machine) -> Result<Source> {
        let (mut cut, Layer { width, activation, .. }) = (self.cut(1, machine), self.layer);
        cut.access = if self.alignment < 4 { "RAGGED" } else { "EVEN" };
        cut.defines.extend([
            ("WIDTH", width),
            ("SILU", (activation == Activation::Silu).into()),
            ("TAPS_FIRST", 1),
        ]);
        cut.defines.extend(["X_STRIDE", "Y_STRIDE", "DX_STRIDE"].into_iter().zip(self.strides));
        Ok(cut.schedule(self.layer.over(1).sizes, self.kind == Kind::Backward, machine)?.source)
    }

    /// The most elements in one access. Under a word's alignment they move one by one, a word at a time.
    fn widest(&self) -> u64 {
        self.alignment.max(4) / self.layer.element.bytes()
    }

    fn cut(&self, tokens: u64, machine: Machine) -> Cut {
        if self.kind == Kind::Step {
            let files = &[STATES, include_str!("../../kernels/step.cu")];
            return Cut {
                files,
                piece: self.widest(),
                threads: THREADS,
                blocks_per_sm: 4,
                ..Cut::default()
            };
        }
        let columns = schedule::columns(
            &self.layer.over(tokens),
            self.kind == Kind::Backward,
            machine,
            self.alignment,
            false,
        );
        Cut {
            files: &[FILTERS, SLIDER, STATES, include_str!("../../kernels/packed.cu")],
            ..columns
        }
    }
}
