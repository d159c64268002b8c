//! A mixture of experts' matmul: its flags and shapes.

use clap::Args;
use cudnn::TensorSpec;
use serde::Serialize;

use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, require_sizes};
use crate::ops::problem::{AnyProblem, Work};
use crate::{Invalid, require};

/// Each row of c is that row of a, times the matrix in b of the row's expert.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct Experts {
    /// E, the number of experts
    #[arg(long, default_value_t = 4, allow_negative_numbers = true)]
    pub experts: u64,
    /// The rows of a and c, over all experts
    #[arg(long, default_value_t = 512, allow_negative_numbers = true)]
    pub tokens: u64,
    /// The columns of b and c
    #[arg(long, default_value_t = 512, allow_negative_numbers = true)]
    pub n: u64,
    /// The length of each sum
    #[arg(long, default_value_t = 256, allow_negative_numbers = true)]
    pub k: u64,
    /// bf16 or f16
    #[arg(long, default_value = "bf16")]
    pub dtype: DType,
}

impl Experts {
    /// So many rows of a.
    pub fn a(&self, rows: u64) -> TensorSpec {
        Layout::Nchw.spec(self.dtype, &[1, rows, self.k])
    }

    /// The matrices of so many experts. Each lies column by column, as PyTorch keeps a weight.
    pub fn b(&self, experts: u64) -> TensorSpec {
        Layout::Nhwc.spec(self.dtype, &[experts, self.k, self.n])
    }

    pub fn starts(&self) -> TensorSpec {
        Layout::Nchw.spec(DType::I32, &[self.experts, 1, 1])
    }
}

impl AnyProblem for Experts {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn work(&self) -> Work {
        Work::Flops(2.0 * self.a(self.tokens).elements() as f64 * self.n as f64)
    }
}

impl Family for Experts {
    const NAME: &str = "moe";

    type Flags = Experts;

    fn from_flags(problem: Experts, _: Option<&Experts>) -> Result<Experts, Invalid> {
        let Experts { experts, tokens, n, k, dtype } = problem;
        require_sizes(&[("experts", experts)], 65_535)?;
        require_sizes(&[("tokens", tokens), ("n", n), ("k", k)], i32::MAX as u64)?;
        require!(dtype.bytes() == 2, "--dtype {dtype}: the types are bf16 and f16");
        Ok(problem)
    }

    fn neighbours(&self) -> Vec<Experts> {
        vec![Experts { n: self.n.next_multiple_of(16), k: self.k.next_multiple_of(16), ..*self }]
    }
}
