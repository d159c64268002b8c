//! A convolution as a workload, and as a family.

use std::sync::Arc;

use cudnn::GraphBuilder;
use itertools::iproduct;

use super::flags::ProblemFlags;
use super::fused::{Fused, Step};
use super::network::Network;
use super::problem::{Op, Problem};
use super::{cases, device_reference, forms};
use crate::Invalid;
use crate::numbers::activation::Activation;
use crate::numbers::dtype::DType;
use crate::ops::dice::Dice;
use crate::ops::family::{Case, Family};
use crate::ops::tensor::{Exactness, TensorDef, Tensors};
use crate::ops::workload::{DeviceFormula, Form, Precision, Scale, Work, Workload};

impl Workload for Problem {
    fn flags(&self) -> String {
        if self.alpha == 1.0 { self.to_string() } else { format!("{self} --alpha={}", self.alpha) }
    }

    fn json(&self) -> serde_json::Value {
        self.to_json()
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let exactness = match self.dtype {
            DType::I8 => Exactness::Always,
            _ if self.alpha == 1.0 => Exactness::Whole,
            _ => Exactness::Near,
        };
        let result = self.op.tensors()[2];
        let result = TensorDef::output(result, self.storage(result), self.accuracy(exactness));
        self.operands().into_iter().chain([result]).collect()
    }

    fn work(&self) -> Work {
        Work::Flops(self.flops())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        Tensors::from([(self.op.tensors()[2], self.result(inputs, precision))])
    }

    fn scale(&self, inputs: &Tensors, _: &str) -> Scale {
        let ([first, second, _], slope) = (self.op.tensors(), self.alpha.abs());
        Scale {
            uncancelled: slope * self.typical_result(&inputs[first], &inputs[second]),
            slope,
            ..Scale::default()
        }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        vec![self.graph()]
    }

    fn device_reference(&self) -> Option<DeviceFormula> {
        device_reference::formula(self)
    }

    fn forms(&self) -> Vec<Form> {
        forms::forms(self)
    }

    fn yardstick(&self) -> Option<Arc<dyn Workload>> {
        let flags =
            format!("--input 33,512,16,16 --filter 1024,512,3,3 --pad 1 --dtype {}", self.dtype);
        Some(Arc::new(Problem::parse(&flags).ok()?))
    }
}

impl Family for Problem {
    const NAME: &str = Problem::FAMILY;
    const USUAL: &str = "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc";

    type Flags = ProblemFlags;

    /// What is left out is an f16 channels-last fprop.
    fn from_flags(flags: ProblemFlags, base: Option<&Problem>) -> Result<Problem, Invalid> {
        flags.apply(base.unwrap_or(&Problem::new(&[], &[])))
    }

    fn neighbours(&self) -> Vec<Problem> {
        self.similar()
    }

    fn cases() -> Vec<Case> {
        cases::cases()
    }

    fn random(dice: &mut Dice) -> String {
        cases::random(dice)
    }

    fn examples() -> Vec<Arc<dyn Workload>> {
        let mut examples: Vec<Arc<dyn Workload>> = Vec::new();
        for (dtype, &op) in iproduct!(DType::OPERANDS, Op::ALL) {
            let flags =
                format!("--input 4,8,16,16 --filter 16,8,3,3 --pad 1 --dtype {dtype} --op {op}");
            let Ok(problem) = Problem::parse(&flags) else { continue };
            let steps = [Step::Scale, Step::Bias, Step::Activate(Activation::Swish), Step::Amax];
            let fusions = [
                Fused::residual_bias_relu(problem.clone(), 0.3, 0.5),
                Fused::of_steps(problem.clone(), &steps),
            ];
            examples.extend(fusions.into_iter().flatten().map(|fused| Arc::new(fused) as _));
            examples.extend(Network::new(problem.clone()).map(|network| Arc::new(network) as _));
            examples.push(Arc::new(problem));
        }
        examples
    }
}
