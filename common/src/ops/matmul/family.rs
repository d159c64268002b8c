//! A product as a family.

use cudnn::{GraphBuilder, Layout, TensorSpec};
use verify::Hints;

use super::problem::{Epilogue, Matmul, Transposed};
use crate::Invalid;
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family};
use crate::ops::problem::{AnyProblem, Work, by_name};

impl AnyProblem for Matmul {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn work(&self) -> Work {
        let products = if self.epilogue == Epilogue::Swiglu { 2.0 } else { 1.0 };
        Work::Flops(2.0 * products * self.c().elements() as f64 * self.k as f64)
    }

    fn share_of_last_graph(&self) -> f64 {
        if self.epilogue == Epilogue::Swiglu { 0.5 } else { 1.0 }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        self.up_graph().into_iter().chain([self.graph()]).collect()
    }

    fn hints(&self) -> Hints {
        let bias = TensorSpec::new(self.c().dtype(), &[self.n], Layout::ChannelsFirst);
        Hints {
            storages: by_name([("bias", bias)]),
            constants: by_name(Matmul::SCALES),
            ..Hints::default()
        }
    }
}

impl Family for Matmul {
    const NAME: &str = "matmul";

    type Flags = Matmul;

    fn from_flags(flags: Matmul, _: Option<&Matmul>) -> Result<Matmul, Invalid> {
        flags.checked()
    }

    /// The layout that tensor cores like, sizes that they can load whole, and the commonest type.
    fn neighbours(&self) -> Vec<Matmul> {
        let by_columns = Matmul { transpose: Some(Transposed::B), ..*self };
        let [m, n, k] = [self.m, self.n, self.k].map(|size| size.next_multiple_of(16));
        let padded = Matmul { m, n, k, ..by_columns };
        let in_f16 =
            |other| Matmul { dtype: DType::F16, weights: Some(DType::F16), block: None, ..other };
        let all = [by_columns, padded, in_f16(*self), in_f16(padded)];
        all.into_iter().filter(|other| other != self).collect()
    }
}
