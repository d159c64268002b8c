//! Sequences that are first prefilled and then decoded, as a workload.

use clap::Args;
use serde::Serialize;

use super::conv1d::Causal;
use super::sequence::{FAMILY, Sequence};
use crate::numbers::activation::Activation;
use crate::numbers::dims::{Layout, Sizes, Tokens};
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, Pass, require_float, require_sizes};
use crate::ops::tensor::{TensorDef, Tensors};
use crate::ops::workload::{Precision, Scale, Work, Workload};
use crate::{Invalid, require};

/// A causal conv1d with SiLU. x and y are (sequences, D, time), with zeros past a sequence's end.
#[derive(Debug, Clone, PartialEq, Serialize, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct Streamed {
    /// The length of each prompt. Any may be 0
    #[arg(long, value_name = "A,B,…", default_value = "300,2,0,77")]
    pub lengths: Sizes,
    /// The tokens that each sequence then decodes, one at a time
    #[arg(long, value_name = "N", default_value_t = 5, allow_negative_numbers = true)]
    pub steps: u64,
    /// D, the channels
    #[arg(long, default_value_t = 256, allow_negative_numbers = true)]
    pub dim: u64,
    /// K, from 1 to 8
    #[arg(long, default_value_t = 4, allow_negative_numbers = true)]
    pub width: u64,
    /// f32, f16 or bf16
    #[arg(long, default_value = "f16")]
    pub dtype: DType,
    /// forward, or with --steps 0 backward, which runs both passes
    #[arg(long, default_value = "forward")]
    pub op: Pass,
}

impl Streamed {
    pub fn sequences(&self) -> u64 {
        self.lengths.0.len() as u64
    }

    /// The row at which each prompt starts, and then the first decoded row.
    pub fn offsets(&self) -> Vec<i32> {
        let ends = self.lengths.0.iter().scan(0, |end, &length| {
            *end += length as i32;
            Some(*end)
        });
        [0].into_iter().chain(ends).collect()
    }

    /// One pass over whole sequences, padded to the longest.
    pub fn whole(&self) -> Causal {
        let seq_len = self.lengths.0.iter().max().unwrap_or(&0).saturating_add(self.steps);
        let sequence =
            Sequence { batch: self.sequences(), dim: self.dim, seq_len, dtype: self.dtype };
        Causal { sequence, width: self.width, layout: Layout::Nhwc, activation: Activation::Swish }
    }

    /// Each channel of each sequence, with the number of its tokens.
    fn lines<'a>(&'a self, values: &'a mut [f64]) -> impl Iterator<Item = (&'a mut [f64], usize)> {
        let lengths = self.lengths.0.iter().flat_map(|length| {
            std::iter::repeat_n((length + self.steps) as usize, self.dim as usize)
        });
        values.chunks_mut(self.whole().sequence.seq_len as usize).zip(lengths)
    }

    fn clear_padding(&self, tensors: &mut Tensors) {
        for (_, values) in tensors.iter_mut().filter(|(name, _)| is_sequence(name)) {
            self.lines(values).for_each(|(line, length)| line[length..].fill(0.0));
        }
    }

    /// y in f32, one token at a time, with nothing kept of the past but a state.
    fn decode(&self, inputs: &Tensors) -> Vec<f64> {
        let (mut y, width) = (inputs["x"].clone(), self.width as usize);
        for ((line, length), channel) in self.lines(&mut y).zip((0..self.dim as usize).cycle()) {
            let (taps, mut window) = (&inputs["w"][channel * width..][..width], vec![0.0; width]);
            for token in &mut line[..length] {
                window.rotate_left(1);
                window[width - 1] = *token as f32;
                let sum: f32 =
                    taps.iter().zip(&window).map(|(&tap, sample)| tap as f32 * sample).sum();
                *token = Activation::Swish.apply(f64::from(sum) + inputs["b"][channel]);
            }
        }
        y
    }
}

fn is_sequence(name: &str) -> bool {
    ["x", "y", "dy", "dx"].contains(&name)
}

impl Workload for Streamed {
    fn flags(&self) -> String {
        let no_steps = if self.steps == 0 { " --steps 0" } else { "" };
        family::as_flags(self) + no_steps
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(FAMILY, self)
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let mut tensors = self.whole().tensors();
        tensors.retain(|tensor| self.op == Pass::Backward || !tensor.name.starts_with('d'));
        for TensorDef { name, storage, .. } in &mut tensors {
            if is_sequence(name) {
                *storage = storage
                    .clone()
                    .of_tokens(Tokens { prompts: self.lengths.0.clone(), steps: self.steps });
            } else if name.ends_with('w') {
                storage.layout = Layout::Chwn;
            }
        }
        tensors
    }

    fn work(&self) -> Work {
        let tokens = self.lengths.0.iter().map(|length| (length + self.steps) as f64).sum::<f64>();
        Work::Bytes(2.0 * tokens * self.dim as f64 * self.dtype.bytes() as f64)
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let mut outputs = match (self.op, precision) {
            (Pass::Backward, _) => self.whole().compute(inputs, precision),
            (_, Precision::Reference) => [("y", self.whole().forward(inputs, precision).1)].into(),
            (_, Precision::Working) => [("y", self.decode(inputs))].into(),
        };
        self.clear_padding(&mut outputs);
        outputs
    }

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        self.whole().scale(inputs, output)
    }

    fn derive(&self, inputs: &mut Tensors, _: bool) {
        self.clear_padding(inputs);
    }
}

impl Family for Streamed {
    const NAME: &str = FAMILY;

    type Flags = Streamed;

    fn from_flags(flags: Self, _: Option<&Self>) -> Result<Self, Invalid> {
        require_float(flags.dtype, Layout::Nhwc)?;
        require_sizes(&[("width", flags.width)], 8)?;
        require!(flags.steps <= 1 << 16, "--steps {}: the most is 65536", flags.steps);
        let tokens = flags
            .lengths
            .0
            .iter()
            .map(|length| length.saturating_add(flags.steps))
            .fold(0, u64::saturating_add);
        require!(
            (1..=1 << 30).contains(&tokens),
            "--lengths and --steps give {tokens} tokens, and there must be 1 to 2³⁰"
        );
        require!(
            flags.op == Pass::Forward || flags.steps == 0,
            "--op backward needs --steps 0: decoding has no gradient"
        );
        flags.whole().checked().map(|_| flags)
    }
}
