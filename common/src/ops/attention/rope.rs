//! Rotary position embedding: its flags, and the tables that it reads.

use std::sync::Arc;

use clap::Args;
use cudnn::TensorSpec;
use itertools::iproduct;
use serde::Serialize;
use verify::{Computation, Draw, Draws, Hints, Tensors};

use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, require_float, require_sizes};
use crate::ops::problem::{AnyProblem, Work, by_name};
use crate::{Invalid, require};

pub(super) const TABLES: [&str; 3] = ["cos", "sin", "quarter_turn"];

/// y turns channels i and i + D/2 of x by the angle position · 10000^(−2i/D).
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct Rope {
    /// B, the number of sequences
    #[arg(long, default_value_t = 2, allow_negative_numbers = true)]
    pub batch: u64,
    /// H, the number of heads
    #[arg(long, default_value_t = 8, allow_negative_numbers = true)]
    pub heads: u64,
    /// S, the tokens of a sequence
    #[arg(long, default_value_t = 256, allow_negative_numbers = true)]
    pub seq_len: u64,
    /// D, the channels of one head
    #[arg(long, default_value_t = 64, allow_negative_numbers = true)]
    pub head_dim: u64,
    /// bf16, f16 or f32
    #[arg(long, default_value = "bf16")]
    pub dtype: DType,
}

/// The tables for so many sequences, one after another.
pub(super) fn tables(sequences: u64, length: u64, size: u64) -> Tensors {
    let half = size / 2;
    let angles = iproduct!(0..sequences, 0..length, 0..size).map(|(_, position, channel)| {
        position as f64 * 10_000f64.powf(-((channel % half) as f64) / half as f64)
    });
    let turn = |(from, to)| f64::from(to == from + half) - f64::from(from == to + half);
    let turns: Vec<f64> = iproduct!(0..size, 0..size).map(turn).collect();
    by_name([
        ("cos", angles.clone().map(f64::cos).collect()),
        ("sin", angles.map(f64::sin).collect()),
        ("quarter_turn", turns),
    ])
}

impl Rope {
    /// x and y, with one matrix for each head of each sequence.
    pub fn heads(&self) -> TensorSpec {
        Layout::Nchw.spec(self.dtype, &[self.batch * self.heads, self.seq_len, self.head_dim])
    }

    /// The cosines or the sines.
    pub fn angles(&self) -> TensorSpec {
        Layout::Nchw.spec(DType::F32, &[1, self.seq_len, self.head_dim])
    }

    pub fn quarter_turn(&self) -> TensorSpec {
        Layout::Nchw.spec(self.dtype, &[1, self.head_dim, self.head_dim])
    }
}

impl AnyProblem for Rope {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn work(&self) -> Work {
        Work::Bytes(2.0 * self.heads().bytes() as f64)
    }

    fn hints(&self) -> Hints {
        let Rope { batch, heads, seq_len, head_dim, dtype } = *self;
        let whole = Layout::Nchw.spec(dtype, &[batch, heads, seq_len, head_dim]);
        let draws = TABLES.map(|name| (name, Draws::new(Draw::Derived, None)));
        let fill = move |_: &Computation, inputs: &mut Tensors, _| {
            inputs.extend(tables(1, seq_len, head_dim));
            Ok(())
        };
        Hints {
            storages: by_name([("x", whole.clone()), ("y", whole)]),
            draws: by_name(draws),
            adjust: Some(Arc::new(fill)),
            ..Hints::default()
        }
    }
}

impl Family for Rope {
    const NAME: &str = "rope";

    type Flags = Rope;

    fn from_flags(rope: Rope, _: Option<&Rope>) -> Result<Rope, Invalid> {
        let Rope { batch, heads, seq_len, head_dim, dtype } = rope;
        require_sizes(&[("batch", batch), ("heads", heads)], 65_535)?;
        require_sizes(&[("seq-len", seq_len)], 1 << 24)?;
        require_sizes(&[("head-dim", head_dim)], 4096)?;
        require!(head_dim.is_multiple_of(2), "--head-dim {head_dim} is odd, and RoPE turns pairs");
        require_float(dtype, Layout::Nchw).map(|()| rope)
    }

    fn neighbours(&self) -> Vec<Rope> {
        vec![Rope { head_dim: self.head_dim.next_multiple_of(8), ..*self }]
    }
}
