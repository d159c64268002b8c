//! A norm as a workload, and as a family.

use std::sync::Arc;

use cudnn::GraphBuilder;
use itertools::iproduct;

use super::problem::{Kind, Normalisation};
use crate::Invalid;
use crate::catalogue::Least;
use crate::numbers::dims::{Layout, Sizes};
use crate::numbers::dtype::DType;
use crate::ops::dice::Dice;
use crate::ops::family::{self, Case, Family, Pass, Purpose};
use crate::ops::tensor::{APPROXIMATION, Accuracy, Draw, Exactness, TensorDef, Tensors, peak, rms};
use crate::ops::workload::{Precision, Scale, Work, Workload};

impl Normalisation {
    fn is_frozen(&self) -> bool {
        self.inference && self.kind == Kind::Batch
    }

    /// Each element's index, with those of its statistics and its channel.
    fn places(&self) -> impl Iterator<Item = [usize; 3]> {
        let ([images, channels, pixels], kind) =
            (self.folded().map(|size| size as usize), self.kind);
        iproduct!(0..images, 0..channels, 0..pixels).enumerate().map(
            move |(at, (image, channel, _))| {
                let group = match kind {
                    Kind::Layer | Kind::Rms => image,
                    Kind::Batch => channel,
                    Kind::Instance => image * channels + channel,
                };
                [at, group, channel]
            },
        )
    }

    /// The sums of `term` over each group (`by` 1) or each channel (`by` 2).
    fn sums(&self, by: usize, term: impl Fn([usize; 3]) -> f64) -> Vec<f64> {
        let count = if by == 1 { self.statistics() } else { self.channels() }.elements();
        let mut sums = vec![0.0; count as usize];
        self.places().for_each(|place| sums[place[by]] += term(place));
        sums
    }

    fn means(&self, stored: DType, term: impl Fn([usize; 3]) -> f64) -> Vec<f64> {
        self.sums(1, term).iter().map(|sum| stored.round(sum / self.group_size())).collect()
    }

    /// Each group's mean, variance and 1/√(variance + eps).
    fn moments(&self, inputs: &Tensors, stored: DType) -> [Vec<f64>; 3] {
        let (x, centring) = (&inputs["x"], f64::from(self.kind != Kind::Rms));
        let mut mean = self.means(stored, |[at, ..]| centring * x[at]);
        let mut variance = self.means(stored, |[at, group, _]| (x[at] - mean[group]).powi(2));
        if self.is_frozen() {
            (mean, variance) = (inputs["running_mean"].clone(), inputs["running_var"].clone());
        }
        let inv_std = variance.iter().map(|v| (v + f64::from(self.eps)).powf(-0.5)).collect();
        [mean, variance, inv_std]
    }

    fn group_size(&self) -> f64 {
        (self.x().elements() / self.statistics().elements()) as f64
    }
}

impl Workload for Normalisation {
    fn flags(&self) -> String {
        family::as_flags(self)
    }

    fn json(&self) -> serde_json::Value {
        family::as_json(Self::NAME, self)
    }

    fn tensors(&self) -> Vec<TensorDef> {
        // Everything is summed in f32, so the bound is tight on any inputs.
        let accuracy = Accuracy {
            intermediate_error: APPROXIMATION,
            ..Accuracy::new(0, DType::F32, Exactness::Near)
        };
        let (has_mean, saves) =
            (self.kind != Kind::Rms, !self.inference || self.kind == Kind::Instance);
        let (is_backward, normal) = (self.op == Pass::Backward, || Draw::Normal(1.0));
        let running = |name, draw| {
            let tensor = TensorDef::input(name, self.channels(), draw, None);
            if self.inference { tensor } else { tensor.updated(accuracy) }
        };
        let tensors = [
            // A mean far from 0 shows whether it was taken off.
            (true, TensorDef::input("x", self.x(), normal(), Draw::Positive(2.0))),
            (true, TensorDef::input("scale", self.channels(), normal(), None)),
            (has_mean, TensorDef::input("bias", self.channels(), normal(), None)),
            (is_backward, TensorDef::input("dy", self.x(), normal(), None)),
            (self.kind == Kind::Batch, running("running_mean", normal())),
            (self.kind == Kind::Batch, running("running_var", Draw::Positive(1.0))),
            (true, TensorDef::output("y", self.x(), accuracy)),
            (saves && has_mean, TensorDef::output("mean", self.statistics(), accuracy)),
            (saves, TensorDef::output("inv_std", self.statistics(), accuracy)),
            (is_backward, TensorDef::output("dx", self.x(), accuracy)),
            (is_backward, TensorDef::output("dscale", self.channels(), accuracy)),
            (is_backward && has_mean, TensorDef::output("dbias", self.channels(), accuracy)),
        ];
        tensors.into_iter().filter_map(|(is_used, tensor)| is_used.then_some(tensor)).collect()
    }

    /// The forward pass reads x and writes y. The backward one reads x and dy, and writes dx.
    fn work(&self) -> Work {
        Work::Bytes(self.x().bytes() as f64 * if self.op == Pass::Backward { 5.0 } else { 2.0 })
    }

    fn share_of_last_graph(&self) -> f64 {
        if self.op == Pass::Backward { 3.0 / 5.0 } else { 1.0 }
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let stored = if precision == Precision::Working { DType::F32 } else { DType::F64 };
        let (x, scale, bias, count) =
            (&inputs["x"], &inputs["scale"], inputs.get("bias"), self.group_size());
        let means = |term: &dyn Fn([usize; 3]) -> f64| self.means(stored, term);
        let centring = f64::from(self.kind != Kind::Rms);
        let [mean, variance, inv_std] = self.moments(inputs, stored);
        let unit = |[at, group, _]: [usize; 3]| (x[at] - mean[group]) * inv_std[group];
        let y =
            |place: [usize; 3]| unit(place) * scale[place[2]] + bias.map_or(0.0, |b| b[place[2]]);
        let mut outputs = Tensors::from([("y", self.places().map(y).collect())]);

        if let Some(dy) = inputs.get("dy") {
            let d_unit = |[at, _, channel]: [usize; 3]| dy[at] * scale[channel];
            let (level, slope) = (means(&d_unit), means(&|place| d_unit(place) * unit(place)));
            let dx = |place @ [_, group, _]: [usize; 3]| {
                inv_std[group]
                    * (d_unit(place) - centring * level[group] - unit(place) * slope[group])
            };
            outputs.insert("dx", self.places().map(dx).collect());
            outputs.insert("dscale", self.sums(2, |place| dy[place[0]] * unit(place)));
            outputs.insert("dbias", self.sums(2, |[at, ..]| dy[at]));
        }
        if self.kind == Kind::Batch && !self.inference {
            let unbiased = count / (count - 1.0);
            for (name, new, factor) in
                [("running_mean", &mean, 1.0), ("running_var", &variance, unbiased)]
            {
                let moved = |(old, new): (&f64, &f64)| {
                    old + f64::from(Self::MOMENTUM) * (factor * new - old)
                };
                outputs.insert(name, inputs[name].iter().zip(new).map(moved).collect());
            }
        }
        outputs.extend([("mean", mean), ("inv_std", inv_std)]);
        outputs
    }

    /// A small group whose x lie close together has a large inv_std, which magnifies each rounding.
    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let (scale, moments) = (&inputs["scale"], || self.moments(inputs, DType::F64));
        // What a mean in f32 may shift its group by, over the error that the bounds allow anyway.
        let shift = || {
            let [mean, _, inv_std] = moments();
            let offsets: Vec<f64> = mean.iter().zip(inv_std).map(|(mean, by)| mean * by).collect();
            peak(&offsets) * 2.0 * DType::F32.roundoff() / APPROXIMATION
        };
        let (uncancelled, peak) = match output {
            "y" => (0.0, shift() * peak(scale)),
            "mean" => (rms(&inputs["x"]), 0.0),
            "dx" => {
                let (dy, [.., inv_std]) = (&inputs["dy"], moments());
                let term =
                    |[at, group, channel]: [usize; 3]| inv_std[group] * dy[at] * scale[channel];
                let terms: Vec<f64> = self.places().map(term).collect();
                (rms(&terms), peak(&terms))
            }
            "dscale" | "dbias" => {
                let sum = rms(&inputs["dy"]) * ((inputs["dy"].len() / scale.len()) as f64).sqrt();
                (sum, if output == "dscale" { 3.0 * shift() * sum } else { 0.0 })
            }
            _ => (0.0, 0.0),
        };
        Scale { uncancelled, peak, slope: 0.0 }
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

    fn cases() -> Vec<Case> {
        let sweep = |kind| {
            let least = Least::COMPILING.on_arch(80);
            Case::new(
                &format!("sweep-norm-{kind}"),
                &format!("--kind {kind} --dtype bf16"),
                Purpose::Sweep,
                least,
            )
        };
        Kind::ALL.iter().map(sweep).collect()
    }

    fn random(dice: &mut Dice) -> String {
        // A norm along rows has some fifty plans, which compile for seconds each.
        let kinds =
            if dice.one_in(5) { [Kind::Layer, Kind::Rms] } else { [Kind::Batch, Kind::Instance] };
        let kind = dice.pick(&kinds);
        let input = match kind {
            Kind::Layer | Kind::Rms => format!("{},{}", dice.size(200), dice.aligned(2100)),
            _ => format!(
                "{},{},{}",
                dice.size(9),
                dice.aligned(72),
                dice.list(2, |dice| dice.size(20))
            ),
        };
        format!(
            "--kind {kind} --input {input} --dtype {} --layout {} --eps {} {}",
            dice.pick(&["f32", "f16", "bf16"]),
            dice.pick(&["nchw", "nhwc"]),
            dice.pick(&["1e-5", "1e-5", "1e-3", "1"]),
            dice.maybe(4, |_| "--inference".into())
        )
    }

    fn examples() -> Vec<Arc<dyn Workload>> {
        let flags = iproduct!(Kind::ALL, ["f32", "f16", "bf16"], ["", "--inference"]).map(
            |(kind, dtype, more)| format!("--kind {kind} --input 4,8,24 --dtype {dtype} {more}"),
        );
        family::parsed::<Self>(flags)
    }
}
