//! A pooling as a workload, and as a family.

use std::sync::Arc;

use cudnn::{GraphBuilder, Pooling};
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::problem::{Kind, Pooled};
use crate::Invalid;
use crate::catalogue::Least;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::dice::Dice;
use crate::ops::family::{self, Case, Family, Pass, Purpose};
use crate::ops::tensor::{Accuracy, Draw, Exactness, TensorDef, Tensors, rms};
use crate::ops::workload::{Precision, Scale, Work, Workload};

impl Pooled {
    fn taps(&self) -> u64 {
        self.window.0.iter().product()
    }

    /// For each window in turn, the pixels of an image that it covers.
    fn windows(&self) -> impl Iterator<Item = impl Iterator<Item = usize> + Clone> {
        let (Pooling { window, stride, pad, .. }, x, y) =
            (self.pooling(), &self.input.0, self.y().dims);
        let spans = |axis: Option<usize>| match axis {
            None => (1, std::iter::once(0..1).collect_vec()),
            Some(axis) => {
                let span = |step: u64| {
                    let start = step * stride[axis];
                    start.saturating_sub(pad[axis])
                        ..(start + window[axis] - pad[axis]).min(x[axis + 2])
                };
                (x[axis + 2], (0..y[axis + 2]).map(span).collect())
            }
        };
        let [(_, depths), (height, rows), (width, columns)] =
            [3, 2, 1].map(|back| spans(window.len().checked_sub(back)));
        iproduct!(depths, rows, columns).map(move |(depths, rows, columns)| {
            iproduct!(depths, rows, columns)
                .map(move |(d, h, w)| ((d * height + h) * width + w) as usize)
        })
    }
}

impl Workload for Pooled {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let accuracy = |exactness| Accuracy::new(self.taps(), DType::F32, exactness);
        let of_y = if self.kind == Kind::Max { Exactness::Always } else { Exactness::Near };
        let forward = [
            TensorDef::input("x", self.x(), Draw::Normal(1.0), None),
            TensorDef::output("y", self.y(), accuracy(of_y)),
        ];
        let backward = [
            TensorDef::input("dy", self.y(), Draw::Normal(1.0), Draw::Signs),
            TensorDef::output("dx", self.x(), accuracy(Exactness::Near)),
        ];
        forward
            .into_iter()
            .chain(backward.into_iter().filter(|_| self.op == Pass::Backward))
            .collect()
    }

    fn work(&self) -> Work {
        Work::Bytes(self.bytes() as f64)
    }

    /// Of several equal maxima, the first gets the gradient.
    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let summed_in = if precision == Precision::Working { DType::F32 } else { DType::F64 };
        let (x, dy, share) = (&inputs["x"], inputs.get("dy"), 1.0 / self.taps() as f64);
        let (mut y, mut dx) = (vec![0.0; self.y().elements() as usize], vec![0.0; x.len()]);
        let planes = (self.input.0[0] * self.input.0[1]) as usize;
        let (in_x, in_y) = (x.len() / planes, y.len() / planes);
        let each_plane =
            x.par_chunks(in_x).zip(y.par_chunks_mut(in_y)).zip(dx.par_chunks_mut(in_x));
        each_plane.enumerate().for_each(|(plane, ((x, y), dx))| {
            for (at, pixels) in self.windows().enumerate() {
                let dy = dy.map_or(0.0, |dy| dy[plane * in_y + at]);
                if self.kind == Kind::Max {
                    let best =
                        pixels.reduce(|best, next| if x[next] > x[best] { next } else { best });
                    let best = best.expect("a window is larger than its pad");
                    (y[at], dx[best]) = (x[best], dx[best] + dy);
                } else {
                    y[at] = share
                        * pixels.clone().fold(0.0, |sum, pixel| summed_in.round(sum + x[pixel]));
                    pixels.for_each(|pixel| dx[pixel] += share * dy);
                }
            }
        });
        [("y", y), ("dx", dx)].into()
    }

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let terms = rms(&inputs[if output == "y" { "x" } else { "dy" }]);
        Scale { uncancelled: terms / self.taps() as f64, ..Scale::default() }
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

    fn cases() -> Vec<Case> {
        let sweep = |kind| {
            let flags = format!("--kind {kind} --input 4,32,29,28 --window 3 --stride 2 --pad 1");
            Case::new(
                &format!("sweep-pooling-{kind}"),
                &flags,
                Purpose::Sweep,
                Least::COMPILING.on_arch(80),
            )
        };
        Kind::ALL.iter().map(sweep).collect()
    }

    fn random(dice: &mut Dice) -> String {
        let axes = dice.pick(&[2, 2, 2, 3]);
        format!(
            "--kind {} --input {},{},{} --window {} --stride {} --pad {} --dtype {} --op {}",
            dice.pick(Kind::ALL),
            dice.size(9),
            dice.aligned(72),
            dice.list(axes, |dice| dice.size(33)),
            dice.list(axes, |dice| dice.pick(&[1, 2, 2, 3, 3, 7])),
            dice.list(axes, |dice| dice.pick(&[1, 2, 2, 3])),
            dice.pick(&[0, 0, 1]),
            dice.pick(&["f32", "f16", "bf16"]),
            dice.pick(&["forward", "backward", "backward"])
        )
    }

    fn examples() -> Vec<Arc<dyn Workload>> {
        let flags = iproduct!(Kind::ALL, ["f32", "f16", "bf16"]).map(|(kind, dtype)| {
            format!("--kind {kind} --input 2,8,9,9 --window 2 --stride 1 --pad 1 --dtype {dtype}")
        });
        family::parsed::<Self>(flags)
    }
}
