//! Sequences that are first prefilled and then decoded.

use std::sync::Arc;

use clap::Args;
use cudnn::GraphBuilder;
use cudnn::causal::WeightOrder;
use itertools::iproduct;
use serde::Serialize;
use verify::{Computation, Hints, Moved, Storage, Tensors};

use super::conv1d::Causal;
use super::sequence::{FAMILY, Sequence};
use crate::numbers::activation::Activation;
use crate::numbers::dims::{Layout, Sizes};
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, Pass, require_float, require_sizes};
use crate::ops::problem::{AnyProblem, Work};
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

    /// A server keeps a row for each token: first all the prompts, and then each step's for every sequence.
    fn rows(&self) -> Vec<Moved> {
        let (dim, longest) = (self.dim as usize, self.whole().sequence.seq_len as usize);
        let prompts = self
            .lengths
            .0
            .iter()
            .enumerate()
            .map(|(sequence, &length)| (sequence * longest, length as usize));
        let decoded = iproduct!(0..self.steps as usize, prompts.clone())
            .map(|(step, (first, length))| (first + length + step, 1));
        let place = |row: &mut usize, (first, count): (usize, usize)| {
            Some((first * dim..(first + count) * dim, std::mem::replace(row, *row + count) * dim))
        };
        prompts.chain(decoded).scan(0, place).collect()
    }
}

impl AnyProblem for Streamed {
    fn flags(&self) -> String {
        let no_steps = if self.steps == 0 { " --steps 0" } else { "" };
        family::as_flags(self) + no_steps
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(FAMILY, self)
    }

    fn work(&self) -> Work {
        let tokens = self.lengths.0.iter().map(|length| (length + self.steps) as f64).sum::<f64>();
        Work::Bytes(2.0 * tokens * self.dim as f64 * self.dtype.bytes() as f64)
    }

    fn formula(&self) -> Vec<GraphBuilder> {
        vec![self.whole().describe(WeightOrder::TapsFirst, self.op)]
    }

    fn hints(&self) -> Hints {
        let (mut hints, problem) = (self.whole().hints_for(WeightOrder::TapsFirst), self.clone());
        let tokens = Storage::from(Layout::Nhwc.spec(self.dtype, &self.whole().sequence.dims()))
            .moved(move || problem.rows());
        hints.storages.extend(["x", "y", "dy", "dx"].map(|name| (name.to_owned(), tokens.clone())));
        let clear_padding = |computation: &Computation, inputs: &mut Tensors, _| {
            for (name, values) in inputs {
                *values = computation.tensor(name)?.storage.existing(values.clone());
            }
            Ok(())
        };
        Hints { adjust: Some(Arc::new(clear_padding)), ..hints }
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
