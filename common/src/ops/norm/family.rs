//! A norm as a family.

use cudnn::GraphBuilder;
use itertools::iproduct;
use verify::Hints;

use super::problem::Normalisation;
use crate::Invalid;
use crate::numbers::dims::{Layout, Sizes};
use crate::numbers::dtype::DType;
use crate::ops::family::{self, Family, Pass};
use crate::ops::problem::{AnyProblem, Work, by_name};

impl AnyProblem for Normalisation {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    /// The forward pass reads x and writes y. The backward one reads x and dy, and writes dx.
    fn work(&self) -> Work {
        Work::Bytes(self.x().bytes() as f64 * if self.op == Pass::Backward { 5.0 } else { 2.0 })
    }

    fn share_of_last_graph(&self) -> f64 {
        if self.op == Pass::Backward { 3.0 / 5.0 } else { 1.0 }
    }

    /// Its tensors are shown in the sizes that were asked for, and not with cuDNN's four axes.
    fn hints(&self) -> Hints {
        let shapes = [
            ("x y dy dx", self.x()),
            ("scale bias dscale dbias running_mean running_var", self.channels()),
            ("mean inv_std", self.statistics()),
        ];
        let named = shapes
            .into_iter()
            .flat_map(|(names, spec)| names.split(' ').map(move |name| (name, spec.clone())));
        Hints { storages: by_name(named), ..Hints::default() }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        match (self.inference, self.op) {
            (true, _) => vec![self.inference_graph()],
            (_, Pass::Forward) => vec![self.forward_graph()],
            (_, Pass::Backward) => vec![self.forward_graph(), self.backward_graph()],
        }
    }
}

impl Family for Normalisation {
    const NAME: &str = "norm";

    type Flags = Normalisation;

    fn from_flags(flags: Self, _: Option<&Self>) -> Result<Self, Invalid> {
        flags.checked()
    }

    /// The other layout, channels that load whole, and the other types.
    fn neighbours(&self) -> Vec<Self> {
        let mut padded = self.dims().to_vec();
        let channels = if self.is_along_rows() { padded.len() - 1 } else { 1 };
        padded[channels] = padded[channels].next_multiple_of(8);
        let all = iproduct!(
            [self.dtype, DType::F16, DType::F32],
            [self.dims(), &padded],
            [Layout::Nhwc, Layout::Nchw].map(Some)
        );
        let other = |(dtype, dims, layout): (_, &[u64], _)| {
            Normalisation { dtype, input: Some(Sizes(dims.into())), layout, ..self.clone() }
                .checked()
                .ok()
        };
        all.filter_map(other).filter(|other| other != self).collect()
    }
}
