//! One training step of a two-layer network: y = conv(relu(conv(x, w1)), w2), fitted to a target.

use std::sync::Arc;

use verify::{Computation, Draw, Draws, Hints, Tensors, Trial};

use super::problem::{Op, Problem};
use crate::ops::problem::{AnyProblem, Work, by_name};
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
        let pixels = (first.y().elements() / channels) as f64;
        let loss_scale = 1.0 / pixels.sqrt();
        // Below the inverse of the loss's largest curvature, so that every step lowers it.
        let curvature = loss_scale * pixels * second.reduction_length() as f64 / 2.0;
        Ok(Network { first, second, loss_scale, learning_rate: 1.0 / curvature })
    }

    /// The mean squared error, from the output `dy`.
    pub fn mean_squared_error(&self, dy: &[f64]) -> f64 {
        dy.iter().map(|dy| (dy / self.loss_scale).powi(2)).sum::<f64>() / dy.len() as f64
    }
}

impl AnyProblem for Network {
    fn flags(&self) -> String {
        self.first.to_string()
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.first.to_json();
        json["second_layer"] = self.second.to_json();
        json
    }

    fn work(&self) -> Work {
        Work::Flops(2.0 * self.first.flops() + 3.0 * self.second.flops())
    }

    fn hints(&self) -> Hints {
        let filter = |layer: &Problem, count| {
            let row = layer.reduction_length();
            Draws::new(
                Draw::Normal(1.0 / (1u64 << (row.ilog2() / 2).min(10)) as f64),
                Draw::PerRow { count, row },
            )
        };
        // Each error spreads through the second filter before a wgrad sums it.
        let errors = Draw::Sparse(TAPS[1] * self.first.y().elements() / self.first.output[1]);
        let loss_scale = self.loss_scale;
        // The exact draw of the target says where y is to miss it by 1.
        let aim = move |computation: &Computation, inputs: &mut Tensors, are_exact: bool| {
            if are_exact {
                let dy = Trial::new(computation.clone(), inputs.clone()).expected("dy")?;
                let both = inputs["target"].iter().zip(dy.iter());
                let aimed = both.map(|(miss, dy)| (dy / loss_scale).round() + 2.0 * miss).collect();
                inputs.insert("target".into(), Arc::new(aimed));
            }
            Ok(())
        };
        Hints {
            draws: by_name([
                ("x", Draws::new(Draw::Normal(1.0), Draw::Signs)),
                ("w1", filter(&self.first, TAPS[0])),
                ("w2", filter(&self.second, TAPS[1])),
                ("target", Draws::new(Draw::Normal(0.25), errors)),
            ]),
            constants: by_name([("loss_scale", loss_scale), ("learning_rate", self.learning_rate)]),
            adjust: Some(Arc::new(aim)),
            ..Hints::default()
        }
    }
}
