//! The sizes that the causal problems share.

use cudnn::causal::{Element, Sizes};
use serde::Serialize;

use verify::{Draw, Draws};

use crate::numbers::dtype::DType;

pub(super) const FAMILY: &str = "causal";

/// The sizes and type of one sequence tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Sequence {
    pub batch: u64,
    pub dim: u64,
    pub seq_len: u64,
    pub dtype: DType,
}

impl Sequence {
    pub fn dims(&self) -> [u64; 3] {
        [self.batch, self.dim, self.seq_len]
    }

    pub fn bytes(&self) -> f64 {
        self.dims().iter().map(|&size| size as f64).product::<f64>() * self.dtype.bytes() as f64
    }

    pub(super) fn flags(&self) -> String {
        format!(
            "--batch {} --dim {} --seq-len {} --dtype {}",
            self.batch, self.dim, self.seq_len, self.dtype
        )
    }

    pub(super) fn sizes(&self) -> Sizes {
        let element = match self.dtype {
            DType::F16 => Element::F16,
            DType::Bf16 => Element::Bf16,
            _ => Element::F32,
        };
        Sizes { batch: self.batch, dim: self.dim, seq_len: self.seq_len, element }
    }

    pub(super) fn json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self);
        json["family"] = FAMILY.into();
        json
    }

    /// Those of dy, which is so sparse on exact inputs that a weight's gradient stays exact.
    pub(super) fn gradient_draws(&self) -> Draws {
        Draws::new(Draw::Normal(1.0), Draw::Sparse(self.batch.saturating_mul(self.seq_len)))
    }
}

/// The usual draw of a filter's taps, and an exact one with at most `count` that are not zero.
pub(super) fn taps(width: u64, count: u64) -> Draws {
    Draws::new(Draw::Normal(1.0 / (width as f64).sqrt()), Draw::PerRow { count, row: width })
}

/// Zeros before the start, and none after the end, make a convolution causal.
pub(super) fn causal(width: u64) -> cudnn::Conv {
    cudnn::Conv::new(1).pad_unevenly(&[width - 1], &[0])
}
