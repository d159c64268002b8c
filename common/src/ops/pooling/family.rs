//! A pooling as a family.

use cudnn::GraphBuilder;

use super::problem::Pooled;
use crate::Invalid;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, Pass};
use crate::ops::problem::{AnyProblem, Work};

impl AnyProblem for Pooled {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn work(&self) -> Work {
        let passes = if self.op == Pass::Backward { 2.0 } else { 1.0 };
        Work::Bytes(passes * (self.x().bytes() as f64 + self.y().bytes() as f64))
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        self.passes()
    }
}

impl Family for Pooled {
    const NAME: &str = "pooling";

    type Flags = Pooled;

    fn from_flags(flags: Self, _: Option<&Self>) -> Result<Self, Invalid> {
        flags.checked()
    }

    /// Channels last, as many channels as load whole, the commonest type, and the forward pass alone.
    fn neighbours(&self) -> Vec<Self> {
        let last = Pooled { layout: Layout::Nhwc, ..self.clone() };
        let mut padded = last.clone();
        padded.input.0[1] = padded.input.0[1].next_multiple_of(8);
        let in_f16 = Pooled { dtype: DType::F16, ..padded.clone() };
        let forward = Pooled { op: Pass::Forward, ..padded.clone() };
        [last, padded, in_f16, forward].into_iter().filter(|other| other != self).collect()
    }
}
