//! One training step of a two-layer network: y = conv(relu(conv(x, w1)), w2), fitted to a target.

use super::problem::{Op, Problem};
use super::reference::convolve;
use crate::numbers::dtype::DType;
use crate::ops::tensor::{Accuracy, Draw, Exactness, TensorDef, Tensors, rms};
use crate::ops::workload::{Precision, Scale, Work, Workload};
use crate::{Invalid, require};

/// On exact inputs, the taps of a filter that are not zero. So few keep every tensor small.
const TAPS: [u64; 2] = [4, 16];

/// The loss is `loss_scale`/2 · Σ (y − target)².
#[derive(Debug, Clone, PartialEq)]
pub struct Network {
    pub first: Problem,
    /// A 3×3 layer that keeps the first one's output shape.
    pub second: Problem,
    /// Keeps the gradients inside f16's range.
    pub loss_scale: f64,
    pub learning_rate: f64,
}

impl Network {
    pub fn new(first: Problem) -> Result<Network, Invalid> {
        require!(
            first.op == Op::Fprop,
            "--op {}: a training step runs all three operations",
            first.op
        );
        require!(
            first.dtype.bytes() > 1,
            "--dtype {}: training needs f64, f32, f16 or bf16",
            first.dtype
        );
        let channels = first.output[1];
        let filter = [vec![channels; 2], vec![3; first.pad.len()]].concat();
        let (dtype, layout) = (first.dtype, first.layout);
        let second = Problem {
            dtype,
            layout,
            pad: vec![1],
            post_pad: vec![1],
            ..Problem::new(&first.output, &filter)
        }
        .checked()?;
        let pixels = (first.storage("y").elements() / channels) as f64;
        let loss_scale = 1.0 / pixels.sqrt();
        // Below the inverse of the loss's largest curvature, so that every step lowers it.
        let curvature = loss_scale * pixels * second.reduction_length() as f64 / 2.0;
        Ok(Network { first, second, loss_scale, learning_rate: 1.0 / curvature })
    }

    /// The mean squared error, from the output `dy`.
    pub fn mean_squared_error(&self, dy: &[f64]) -> f64 {
        (rms(dy) / self.loss_scale).powi(2)
    }

    /// The convolution behind an output, and its operands. An update has none.
    fn sum_behind(&self, output: &str) -> Option<(Problem, [&'static str; 2])> {
        let (layer, op, operands) = match output {
            "h" => (&self.first, Op::Fprop, ["x", "w1"]),
            "dy" => (&self.second, Op::Fprop, ["h", "w2"]),
            "dh" => (&self.second, Op::Dgrad, ["dy", "w2"]),
            "dw2" => (&self.second, Op::Wgrad, ["h", "dy"]),
            "dw1" => (&self.first, Op::Wgrad, ["x", "dh"]),
            _ => return None,
        };
        Some((Problem { op, ..layer.clone() }, operands))
    }

    /// One output, from the tensors before it.
    fn step(&self, output: &str, known: &Tensors, precision: Precision) -> Vec<f64> {
        let zip = |a: &[f64], b: &str, each: &dyn Fn(f64, f64) -> f64| {
            a.iter().zip(&known[b]).map(|(&a, &b)| each(a, b)).collect()
        };
        let descend = |w: f64, dw: f64| w - self.learning_rate * dw;
        let sum = self
            .sum_behind(output)
            .map(|(problem, [a, b])| convolve(&problem, &known[a], &known[b], precision));
        match (output, sum.unwrap_or_default()) {
            ("h", sums) => sums.iter().map(|sum| sum.max(0.0)).collect(),
            ("dy", y) => zip(&y, "target", &|y, target| self.loss_scale * (y - target)),
            ("dh", unmasked) => zip(&unmasked, "h", &|dh, h| if h > 0.0 { dh } else { 0.0 }),
            ("w1_next", _) => zip(&known["w1"], "dw1", &descend),
            ("w2_next", _) => zip(&known["w2"], "dw2", &descend),
            (_, sums) => sums,
        }
    }
}

const OUTPUTS: [&str; 7] = ["h", "dy", "dh", "dw1", "dw2", "w1_next", "w2_next"];

impl Workload for Network {
    fn flags(&self) -> String {
        self.first.to_string()
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.first.to_json();
        json["second_layer"] = self.second.to_json();
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let (first, activations) = (&self.first, self.first.storage("y"));
        let filter = |name, layer: &Problem, count| {
            let exact = Draw::PerRow { count, row: layer.reduction_length() };
            TensorDef::input(
                name,
                layer.storage("w"),
                Draw::Normal(layer.operand_spreads()[1]),
                exact,
            )
        };
        // Each error spreads through the second filter before a wgrad sums it.
        let errors = Draw::Sparse(TAPS[1] * activations.elements() / first.output[1]);
        let inputs = [
            TensorDef::input("x", first.storage("x"), Draw::Normal(1.0), Draw::Signs),
            filter("w1", first, TAPS[0]),
            filter("w2", &self.second, TAPS[1]),
            TensorDef::input("target", activations.clone(), Draw::Normal(0.25), errors),
        ];
        let output = |name| match self.sum_behind(name) {
            Some((sum, _)) => TensorDef::output(
                name,
                sum.storage(sum.op.tensors()[2]),
                sum.accuracy(Exactness::Near),
            ),
            None => {
                let old = &inputs[if name == "w1_next" { 1 } else { 2 }];
                let accuracy = Accuracy::new(0, first.dtype, Exactness::Never);
                TensorDef {
                    updates: Some(old.name),
                    ..TensorDef::output(name, old.storage.clone(), accuracy)
                }
            }
        };
        [&inputs[..], &OUTPUTS.map(output)].concat()
    }

    fn work(&self) -> Work {
        Work::Flops(2.0 * self.first.flops() + 3.0 * self.second.flops())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let stored_as = if precision == Precision::Working { self.first.dtype } else { DType::F64 };
        let (mut known, mut outputs) = (inputs.clone(), Tensors::new());
        for name in OUTPUTS {
            let values = self.step(name, &known, precision);
            known
                .entry(name)
                .or_insert_with(|| values.iter().map(|&value| stored_as.round(value)).collect());
            outputs.insert(name, values);
        }
        outputs
    }

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let Some((sum, [a, b])) = self.sum_behind(output) else { return Scale::default() };
        let factor = if output == "dy" { self.loss_scale } else { 1.0 };
        // On exact inputs, every gradient counts in steps of the loss's scale.
        let slope = if output == "h" { 1.0 } else { self.loss_scale };
        Scale {
            uncancelled: factor * sum.typical_result(&inputs[a], &inputs[b]),
            slope,
            ..Scale::default()
        }
    }

    fn constants(&self) -> Vec<(&'static str, f64)> {
        vec![("loss_scale", self.loss_scale), ("learning_rate", self.learning_rate)]
    }

    /// The exact draw of the target says where y is to miss it by 1.
    fn derive(&self, inputs: &mut Tensors, is_exact: bool) {
        if is_exact {
            let h = self.step("h", inputs, Precision::Reference);
            let y = convolve(&self.second, &h, &inputs["w2"], Precision::Reference);
            inputs
                .get_mut("target")
                .into_iter()
                .flatten()
                .zip(y)
                .for_each(|(target, y)| *target += y);
        }
    }

    fn intermediates(&self) -> &'static [&'static str] {
        &OUTPUTS[..5]
    }
}
