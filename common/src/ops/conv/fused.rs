//! A convolution followed by a formula that works element by element.

use std::cell::RefCell;
use std::sync::Arc;

use cudnn::TensorSpec;
use rayon::prelude::*;
use serde::Serialize;

use super::problem::{Op, Problem};
use super::reference::convolve;
use crate::numbers::activation::Activation;
use crate::numbers::dims::{ChannelPadding, Storage};
use crate::numbers::dtype::DType;
use crate::ops::tensor::{APPROXIMATION, Accuracy, Draw, Exactness, TensorDef, Tensors, rms};
use crate::ops::workload::{Precision, Scale, Work, Workload};
use crate::{Invalid, require};

/// The formula's slope is taken at this many elements.
const SLOPE_SAMPLES: usize = 512;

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

/// The value that a named tensor or scalar has at the element being computed.
pub type Operands<'a> = &'a dyn Fn(&str) -> f64;

type Formula = Arc<dyn Fn(f64, Operands) -> f64 + Send + Sync>;

/// y = formula(conv(x, w)), where the formula may read more tensors and scalars by name.
#[derive(Clone)]
pub struct Fused {
    pub problem: Problem,
    /// What it was made from, if that was built-in steps.
    pub steps: Vec<Step>,
    tensors: Vec<TensorDef>,
    scalars: Vec<(&'static str, f64)>,
    formula: Formula,
    /// What the output `amax` is the largest magnitude of.
    amax: Option<Formula>,
}

impl Fused {
    /// The bare convolution, to which the methods below add.
    pub fn new(problem: Problem) -> Result<Fused, Invalid> {
        require!(problem.op == Op::Fprop, "--op {}: this lesson fuses onto fprop only", problem.op);
        let (tensors, formula) = (problem.operands().into(), Arc::new(|t, _: Operands| t));
        Ok(Fused { problem, steps: Vec::new(), tensors, scalars: Vec::new(), formula, amax: None })
    }

    /// Adds an input with one value for each channel, as a bias has.
    pub fn per_channel(self, name: &'static str) -> Fused {
        let storage = self.channel_storage();
        self.with_input(name, storage, 1.0)
    }

    /// Adds an input with the shape of y.
    pub fn like_y(self, name: &'static str) -> Fused {
        let (storage, is_int8) = (self.problem.storage("y"), self.problem.dtype == DType::I8);
        self.with_input(name, storage, if is_int8 { 30.0 } else { 1.0 })
    }

    /// Adds a number that the graph takes by value.
    pub fn scalar(mut self, name: &'static str, value: f64) -> Fused {
        self.scalars.push((name, value));
        self
    }

    /// Sets the reference: y from the convolution's result and the other values, in f64.
    pub fn formula(
        self,
        formula: impl Fn(f64, Operands) -> f64 + Send + Sync + 'static,
    ) -> Result<Fused, Invalid> {
        let known = self.tensors[2..].iter().map(|tensor| tensor.name);
        let known: Vec<_> = known.chain(self.scalars.iter().map(|(name, _)| *name)).collect();
        let unknown = RefCell::new(None);
        for t in [-1.0, 1.0] {
            formula(t, &|name| {
                unknown.replace_with(|first| {
                    first.take().or((!known.contains(&name)).then(|| name.to_owned()))
                });
                t
            });
        }
        match unknown.into_inner() {
            Some(name) => {
                Err(Invalid(format!("the formula reads {name}, and may read only {known:?}")))
            }
            None => Ok(Fused { formula: Arc::new(formula), ..self }),
        }
    }

    /// The fusion that these built-in steps make.
    pub fn of_steps(problem: Problem, steps: &[Step]) -> Result<Fused, Invalid> {
        let through = |steps: &[Step]| {
            let steps = steps.to_vec();
            move |t, at: Operands| steps.iter().fold(t, |t, step| step.apply(t, at))
        };
        let mut fused = steps.iter().fold(Fused::new(problem)?, |fused, step| step.declare(fused));
        let before_amax = steps.iter().position(|step| *step == Step::Amax);
        fused.amax = before_amax.map(|count| Arc::new(through(&steps[..count])) as Formula);
        Fused { steps: steps.to_vec(), ..fused }.formula(through(steps))
    }

    /// relu(alpha·conv(x, w) + alpha2·z + b)
    pub fn residual_bias_relu(problem: Problem, alpha: f64, alpha2: f64) -> Result<Fused, Invalid> {
        for (flag, value) in [("alpha", alpha), ("alpha2", alpha2)] {
            require!((value as f32).is_finite(), "--{flag} {value} must be a finite f32");
        }
        Fused::of_steps(
            problem,
            &[Step::Residual { alpha, alpha2 }, Step::Bias, Step::Activate(Activation::Relu)],
        )
    }

    /// How to describe a tensor with one value for each channel to cuDNN: as 1×K×1×1.
    pub fn channels(&self) -> TensorSpec {
        self.channel_storage().spec()
    }

    /// The value of a scalar, or NaN if there is none of that name.
    pub fn value_of(&self, scalar: &str) -> f64 {
        self.scalars.iter().find(|(name, _)| *name == scalar).map_or(f64::NAN, |(_, value)| *value)
    }

    /// How a tensor with one value for each channel lies in memory. It is f32 beside 8-bit tensors.
    fn channel_storage(&self) -> Storage {
        let y = self.problem.storage("y");
        let dims: Vec<u64> =
            (0..y.dims.len()).map(|axis| if axis == 1 { y.dims[1] } else { 1 }).collect();
        let dtype = if y.dtype.bytes() == 1 { DType::F32 } else { y.dtype };
        let lanes = ChannelPadding { groups: self.problem.groups, multiple: y.layout.lanes() };
        Storage::new(dtype, y.layout, &dims).padded([ChannelPadding::NONE, lanes])
    }

    fn with_input(mut self, name: &'static str, storage: Storage, spread: f64) -> Fused {
        self.tensors.push(TensorDef::input(name, storage, Draw::Normal(spread), Draw::Signs));
        self
    }

    /// A function from an element of y, and the convolution's result there, to the formula's.
    fn evaluator(&self, formula: &Formula, inputs: &Tensors) -> impl Fn(usize, f64) -> f64 + Sync {
        let pixels = self.problem.output[2..].iter().product::<u64>() as usize;
        let elements = self.problem.storage("y").elements() as usize;
        move |index, t| {
            formula(t, &|name| match inputs.get(name) {
                Some(values) if values.len() == elements => values[index],
                Some(values) => values[index / pixels % values.len()],
                None => self.value_of(name),
            })
        }
    }
}

impl Step {
    fn declare(&self, fused: Fused) -> Fused {
        match *self {
            Step::Residual { alpha, alpha2 } => {
                fused.like_y("z").scalar("alpha", alpha).scalar("alpha2", alpha2)
            }
            Step::Scale => fused.per_channel("scale"),
            Step::Bias => fused.per_channel("b"),
            Step::Multiply { name, value } => fused.scalar(name, value.into()),
            Step::Activate(Activation::HardSwish) => {
                fused.scalar("three", 3.0).scalar("sixth", 1.0 / 6.0)
            }
            Step::Activate(_) | Step::Amax => fused,
        }
    }

    fn apply(&self, t: f64, at: Operands) -> f64 {
        match *self {
            Step::Residual { alpha, alpha2 } => alpha * t + alpha2 * at("z"),
            Step::Scale => t * at("scale"),
            Step::Bias => t + at("b"),
            Step::Multiply { value, .. } => t * f64::from(value),
            Step::Activate(activation) => activation.apply(t),
            Step::Amax => t,
        }
    }

    fn is_approximated(&self) -> bool {
        matches!(self, Step::Activate(Activation::Sigmoid | Activation::Swish | Activation::Gelu))
    }
}

impl Workload for Fused {
    fn flags(&self) -> String {
        self.problem.to_string()
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.problem.to_json();
        json["epilogue"] = if self.steps.is_empty() {
            serde_json::json!(["formula"])
        } else {
            serde_json::json!(self.steps)
        };
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let (y, dtype) = (self.problem.storage("y"), self.problem.dtype);
        // Nothing is known of a formula of one's own.
        let is_approximated = self.steps.is_empty() || self.steps.iter().any(Step::is_approximated);
        let accuracy = Accuracy {
            intermediate_error: if is_approximated && dtype != DType::F64 {
                APPROXIMATION
            } else {
                0.0
            },
            ..self.problem.accuracy(if dtype == DType::I8 {
                Exactness::Never
            } else {
                Exactness::Near
            })
        };
        let single = Storage::new(DType::F32, y.layout, &vec![1; y.dims.len()]);
        let amax = self.amax.as_ref().map(|_| TensorDef::output("amax", single, accuracy));
        self.tensors
            .iter()
            .cloned()
            .chain([TensorDef::output("y", y, accuracy)])
            .chain(amax)
            .collect()
    }

    fn work(&self) -> Work {
        Work::Flops(self.problem.flops())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let mut y = convolve(&self.problem, &inputs["x"], &inputs["w"], precision);
        let amax = self.amax.as_ref().map(|formula| {
            let value = self.evaluator(formula, inputs);
            let sizes = y.par_iter().enumerate().map(|(index, &t)| value(index, t).abs());
            ("amax", vec![sizes.reduce(|| 0.0, f64::max)])
        });
        let value = self.evaluator(&self.formula, inputs);
        y.par_iter_mut().enumerate().for_each(|(index, t)| *t = value(index, *t));
        [("y", y)].into_iter().chain(amax).collect()
    }

    /// The formula passes on the errors of the sum at its steepest, so that slope is measured.
    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let formula = self.amax.as_ref().filter(|_| output == "amax").unwrap_or(&self.formula);
        let (value, sum) = (
            self.evaluator(formula, inputs),
            self.problem.typical_result(&inputs["x"], &inputs["w"]),
        );
        let steepest = |index: usize| {
            let places =
                (-8..=8).flat_map(|step| [f64::from(step) / 2.0, f64::from(step) * sum / 2.0]);
            let slopes =
                places.map(|t| 2.0 * (value(index, t + 0.25) - value(index, t - 0.25)).abs());
            slopes.fold(0.0, f64::max)
        };
        let elements = self.problem.storage("y").elements() as usize;
        let slopes: Vec<f64> =
            (0..elements).step_by((elements / SLOPE_SAMPLES) | 1).map(steepest).collect();
        Scale {
            uncancelled: sum * rms(&slopes),
            slope: slopes.into_iter().fold(0.0, f64::max),
            ..Scale::default()
        }
    }

    fn constants(&self) -> Vec<(&'static str, f64)> {
        self.scalars.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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

    #[test]
    fn a_formula_of_ones_own_reads_tensors_and_scalars_by_name() {
        let problem = Problem::new(&[1, 1, 2], &[2, 1, 1]).checked().unwrap();
        let fused =
            Fused::new(problem).unwrap().per_channel("b").like_y("gate").scalar("slope", 0.5);
        let refusal = fused.clone().formula(|t, at| t + at("bias")).err().unwrap();
        assert!(refusal.0.contains("reads bias"));
        let fused =
            fused.formula(|t, at| (t + at("b")).max(at("slope") * (t + at("b"))) * at("gate"));
        let inputs = [
            ("x", vec![1.0, 2.0]),
            ("w", vec![3.0, -2.0]),
            ("b", vec![1.0, 0.0]),
            ("gate", vec![1.0, 2.0, 3.0, 4.0]),
        ];
        assert_eq!(
            fused.unwrap().compute(&inputs.into(), Precision::Reference)["y"],
            [4.0, 14.0, -3.0, -8.0]
        );
    }
}
