//! One training step of a two-layer network: y = conv(relu(conv(x, w1)), w2), fitted to a target.

use super::Invalid;
use super::conv::convolve;
use super::dtype::DType;
use super::problem::{Op, Problem};
use super::workload::{Accuracy, Precision, TensorDef, Tensors, Work, Workload};
use crate::require;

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
        (super::workload::rms(dy) / self.loss_scale).powi(2)
    }
}

impl Workload for Network {
    fn flags(&self) -> String {
        self.first.flags()
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.first.json();
        json["second_layer"] = self.second.json();
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let (first, second) = (&self.first, &self.second);
        let summed = |problem: &Problem, op| Problem { op, ..problem.clone() }.reduction_length();
        let terms =
            summed(first, Op::Fprop) + 2 * summed(second, Op::Fprop) + summed(first, Op::Wgrad);
        let accuracy = Accuracy { terms, intermediate_error: 0.0, integer_exact: false };
        let (activations, w1, w2) = (first.storage("y"), first.storage("w"), second.storage("w"));
        let mut tensors = vec![
            TensorDef::input("x", first.storage("x"), 1.0),
            TensorDef::input("w1", w1.clone(), first.operand_spreads()[1]),
            TensorDef::input("w2", w2.clone(), second.operand_spreads()[1]),
            TensorDef::input("target", activations.clone(), 0.25),
        ];
        let outputs = [
            ("h", &activations),
            ("dy", &activations),
            ("dh", &activations),
            ("dw1", &w1),
            ("dw2", &w2),
            ("w1_next", &w1),
            ("w2_next", &w2),
        ];
        tensors.extend(
            outputs.map(|(name, storage)| TensorDef::output(name, storage.clone(), accuracy)),
        );
        tensors
    }

    fn scalars(&self) -> Vec<(&'static str, f32)> {
        vec![("loss_scale", self.loss_scale as f32), ("learning_rate", self.learning_rate as f32)]
    }

    fn work(&self) -> Work {
        Work::Flops(2.0 * self.first.flops() + 3.0 * self.second.flops())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let conv = |problem: &Problem, op, a: &[f64], b: &[f64]| {
            convolve(&Problem { op, ..problem.clone() }, a, b, precision)
        };
        let zip = |a: &[f64], b: &[f64], each: &dyn Fn(f64, f64) -> f64| {
            a.iter().zip(b).map(|(&a, &b)| each(a, b)).collect::<Vec<_>>()
        };
        let (x, w1, w2) = (&inputs["x"], &inputs["w1"], &inputs["w2"]);
        // The GPU branches on h as it stored it, where a tiny value has become zero.
        let is_active = |h: f64| {
            if precision == Precision::Working { self.first.dtype } else { DType::F64 }.round(h)
                > 0.0
        };

        let h: Vec<f64> =
            conv(&self.first, Op::Fprop, x, w1).iter().map(|sum| sum.max(0.0)).collect();
        let y = conv(&self.second, Op::Fprop, &h, w2);
        let dy = zip(&y, &inputs["target"], &|y, target| self.loss_scale * (y - target));
        let dw2 = conv(&self.second, Op::Wgrad, &h, &dy);
        let unmasked = conv(&self.second, Op::Dgrad, &dy, w2);
        let dh = zip(&unmasked, inputs.get("h").unwrap_or(&h), &|dh, h| {
            if is_active(h) { dh } else { 0.0 }
        });
        let dw1 = conv(&self.first, Op::Wgrad, x, &dh);
        let [w1_next, w2_next] = [(w1, &dw1), (w2, &dw2)]
            .map(|(w, dw)| zip(w, dw, &|w, dw| w - self.learning_rate * dw));
        [
            ("h", h),
            ("dy", dy),
            ("dh", dh),
            ("dw1", dw1),
            ("dw2", dw2),
            ("w1_next", w1_next),
            ("w2_next", w2_next),
        ]
        .into()
    }

    fn branches_on(&self) -> Option<&'static str> {
        Some("h")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::workload::assert_gradients;

    #[test]
    fn gradients_match_finite_differences() {
        let network =
            Network::new("--input 2,2,5,4 --filter 3,2,2,2 --dtype f64".parse().unwrap()).unwrap();
        let loss = |_: &Tensors, outputs: &Tensors| {
            outputs["dy"].iter().map(|dy| dy * dy).sum::<f64>() / network.loss_scale / 2.0
        };
        assert_gradients(&network, &[("w1", "dw1"), ("w2", "dw2")], loss);
    }
}
