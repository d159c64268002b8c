//! The sizes that both causal workloads share.

use cudnn::causal::{Element, Sizes};
use serde::Serialize;

use super::rows::Rows;
use crate::numbers::dtype::DType;
use crate::ops::tensor::{Accuracy, Draw, Exactness, rms};
use crate::ops::workload::Precision;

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

    pub(super) fn rows(&self, channels_per_dim: u64, width: u64, precision: Precision) -> Rows {
        let [batch, dim, len, width] =
            [self.batch, self.dim * channels_per_dim, self.seq_len, width]
                .map(|size| size as usize);
        Rows { batch, dim, len, width, precision }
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

    pub(super) fn accuracy(&self, terms: u64, intermediate_error: f64) -> Accuracy {
        Accuracy { intermediate_error, ..Accuracy::new(terms, self.dtype, Exactness::Whole) }
    }

    /// The size that a weight gradient would have if its terms did not happen to cancel.
    pub(super) fn summed_size(&self, dy: &[f64]) -> f64 {
        0.5 * (self.batch as f64 * self.seq_len as f64).sqrt() * rms(dy)
    }
}

/// The usual draw of a filter's taps, and an exact one with at most `count` that are not zero.
pub(super) fn taps(width: u64, count: u64) -> (Draw, Draw) {
    (Draw::Normal(1.0 / (width as f64).sqrt()), Draw::PerRow { count, row: width })
}
