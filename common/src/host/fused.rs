//! A convolution followed by an epilogue of element-by-element steps.

use serde::Serialize;

use super::Invalid;
use super::conv::convolve;
use super::dims::Storage;
use super::dtype::DType;
use super::problem::{Op, Problem};
use super::workload::{Accuracy, Precision, TensorDef, Tensors, Work, Workload};
use crate::require;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Identity,
    Relu,
    /// Limits to −1..1.
    Clamp,
    Sigmoid,
    Swish,
    Gelu,
    HardSwish,
}

crate::spelled!(Activation {
    Identity: "identity",
    Relu: "relu",
    Clamp: "clamp",
    Sigmoid: "sigmoid",
    Swish: "swish" "silu",
    Gelu: "gelu",
    HardSwish: "hard-swish" "hardswish" "hard_swish",
});

pub fn sigmoid(value: f64) -> f64 {
    1.0 / (1.0 + (-value).exp())
}

impl Activation {
    pub fn apply(self, value: f64) -> f64 {
        match self {
            Activation::Identity => value,
            Activation::Relu => value.max(0.0),
            Activation::Clamp => value.clamp(-1.0, 1.0),
            Activation::Sigmoid => sigmoid(value),
            Activation::Swish => value * sigmoid(value),
            Activation::Gelu => 0.5 * value * libm::erfc(-value / std::f64::consts::SQRT_2),
            Activation::HardSwish => value * (value + 3.0).clamp(0.0, 6.0) / 6.0,
        }
    }
}

/// One step, applied to the result `t` of the step before.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// alpha·t + alpha2·z, where z has y's shape.
    Residual {
        alpha: f64,
        alpha2: f64,
    },
    /// t·scale, one value for each channel.
    Scale,
    /// t + b, one value for each channel.
    Bias,
    Activate(Activation),
    /// t times a number that the graph takes by value.
    Multiply {
        name: &'static str,
        value: f32,
    },
    /// Writes the largest |t| to the output `amax`.
    Amax,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fused {
    pub problem: Problem,
    pub steps: Vec<Step>,
}

impl Fused {
    pub fn new(problem: Problem, steps: Vec<Step>) -> Result<Fused, Invalid> {
        require!(problem.op == Op::Fprop, "--op {}: this lesson fuses onto fprop only", problem.op);
        Ok(Fused { problem, steps })
    }

    /// relu(alpha·conv(x, w) + alpha2·z + b)
    pub fn residual_bias_relu(problem: Problem, alpha: f64, alpha2: f64) -> Result<Fused, Invalid> {
        for (flag, value) in [("alpha", alpha), ("alpha2", alpha2)] {
            require!((value as f32).is_finite(), "--{flag} {value} must be a finite f32");
        }
        Fused::new(
            problem,
            vec![Step::Residual { alpha, alpha2 }, Step::Bias, Step::Activate(Activation::Relu)],
        )
    }

    /// How `b` or `scale` lies in memory. They are f32 beside 8-bit tensors.
    pub fn per_channel(&self) -> Storage {
        let y = self.problem.storage("y");
        let dims: Vec<u64> =
            (0..y.dims.len()).map(|axis| if axis == 1 { y.dims[1] } else { 1 }).collect();
        let dtype = if y.dtype.bytes() == 1 { DType::F32 } else { y.dtype };
        let lanes =
            super::dims::ChannelPadding { groups: self.problem.groups, multiple: y.layout.lanes() };
        Storage::new(dtype, y.layout, &dims).padded([super::dims::ChannelPadding::NONE, lanes])
    }
}

impl Workload for Fused {
    fn flags(&self) -> String {
        self.problem.flags()
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.problem.json();
        json["epilogue"] = serde_json::json!(self.steps);
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let (y, dtype) = (self.problem.storage("y"), self.problem.dtype);
        let is_smooth = |step: &Step| {
            matches!(
                step,
                Step::Activate(Activation::Sigmoid | Activation::Swish | Activation::Gelu)
            )
        };
        // GPUs compute these with fast approximations.
        let approximation =
            if self.steps.iter().any(is_smooth) && dtype != DType::F64 { 1e-5 } else { 0.0 };
        let accuracy = Accuracy {
            terms: self.problem.reduction_length(),
            intermediate_error: approximation,
            integer_exact: false,
        };

        let mut tensors = self.problem.tensors();
        tensors[2] = TensorDef::output("y", y.clone(), accuracy);
        for step in &self.steps {
            match step {
                Step::Residual { .. } => tensors.push(TensorDef::input(
                    "z",
                    y.clone(),
                    if dtype == DType::I8 { 30.0 } else { 1.0 },
                )),
                Step::Scale => tensors.push(TensorDef::input("scale", self.per_channel(), 1.0)),
                Step::Bias => tensors.push(TensorDef::input("b", self.per_channel(), 1.0)),
                Step::Amax => tensors.push(TensorDef::output(
                    "amax",
                    Storage::new(DType::F32, y.layout, &vec![1; y.dims.len()]),
                    accuracy,
                )),
                Step::Activate(_) | Step::Multiply { .. } => {}
            }
        }
        tensors.sort_by_key(TensorDef::is_output);
        tensors
    }

    fn scalars(&self) -> Vec<(&'static str, f32)> {
        let of_step = |step: &Step| match *step {
            Step::Multiply { name, value } => vec![(name, value)],
            Step::Residual { alpha, alpha2 } => {
                vec![("alpha", alpha as f32), ("alpha2", alpha2 as f32)]
            }
            Step::Activate(Activation::HardSwish) => vec![("three", 3.0), ("sixth", 1.0 / 6.0)],
            _ => Vec::new(),
        };
        self.steps.iter().flat_map(of_step).collect()
    }

    fn work(&self) -> Work {
        self.problem.work()
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let mut y = convolve(&self.problem, &inputs["x"], &inputs["w"], precision);
        let (channels, pixels) = (
            self.problem.output[1] as usize,
            self.problem.output[2..].iter().product::<u64>() as usize,
        );
        let mut outputs = Tensors::new();
        for step in &self.steps {
            if *step == Step::Amax {
                outputs.insert("amax", vec![y.iter().fold(0.0, |peak, t| t.abs().max(peak))]);
            }
            let [z, scale, b] =
                ["z", "scale", "b"].map(|name| inputs.get(name).map_or(&[][..], Vec::as_slice));
            for (index, t) in y.iter_mut().enumerate() {
                *t = match *step {
                    Step::Residual { alpha, alpha2 } => alpha * *t + alpha2 * z[index],
                    Step::Scale => *t * scale[index / pixels % channels],
                    Step::Bias => *t + b[index / pixels % channels],
                    Step::Activate(activation) => activation.apply(*t),
                    Step::Multiply { value, .. } => *t * f64::from(value),
                    Step::Amax => *t,
                };
            }
        }
        outputs.insert("y", y);
        outputs
    }

    fn uncancelled_size(&self, inputs: &Tensors, output: &str) -> f64 {
        let steps = self.steps.iter().take_while(|step| output != "amax" || **step != Step::Amax);
        steps.fold(
            self.problem.typical_result(&inputs["x"], &inputs["w"]),
            |size, step| match *step {
                Step::Residual { alpha, .. } => size * alpha.abs(),
                Step::Multiply { value, .. } => size * f64::from(value).abs(),
                Step::Scale => size * super::workload::rms(&inputs["scale"]),
                _ => size,
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_match_their_tables() {
        let at_minus_two =
            Activation::ALL.iter().map(|activation| format!("{:.6}", activation.apply(-2.0)));
        assert_eq!(
            at_minus_two.collect::<Vec<_>>(),
            [
                "-2.000000",
                "0.000000",
                "-1.000000",
                "0.119203",
                "-0.238406",
                "-0.045500",
                "-0.333333"
            ]
        );
    }

    #[test]
    fn a_worked_example() {
        let fused = Fused::residual_bias_relu(
            Problem::new(&[1, 1, 2], &[2, 1, 1]).checked().unwrap(),
            2.0,
            0.5,
        )
        .unwrap();
        let inputs = [
            ("x", vec![1.0, 2.0]),
            ("w", vec![3.0, -1.0]),
            ("z", vec![2.0, 4.0, 6.0, 0.0]),
            ("b", vec![10.0, 1.0]),
        ];
        assert_eq!(
            fused.compute(&inputs.into(), Precision::Reference)["y"],
            [17.0, 24.0, 2.0, 0.0]
        );
    }
}
