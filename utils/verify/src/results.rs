//! What one run of a trial left behind, beside the reference for it.

use std::cell::RefCell;
use std::rc::Rc;

use cudnn::Result;

use crate::accuracy::Precision;
use crate::bounds::{Bounds, Expectation};
use crate::device::Kernels;
use crate::draw::Tensors;
use crate::evaluate::{self, Intermediates, Values};
use crate::tensor::TensorDef;
use crate::trial::Trial;
use crate::value::Value;
use crate::verdict::Differences;

/// Clones share what has been compared.
#[derive(Clone)]
pub struct Results {
    pub trial: Rc<Trial>,
    pub expected: Rc<Values>,
    pub actual: Values,
    /// With these, they are compared on the GPU.
    pub kernels: Option<Kernels>,
    /// Memory that the run wrongly wrote, or left.
    pub stray: Option<String>,
    compared: Rc<RefCell<Vec<(String, Bounds, Differences)>>>,
}

fn named<'a, T>(all: &'a std::collections::BTreeMap<String, T>, name: &str) -> Result<&'a T> {
    all.get(name).ok_or_else(|| cudnn::Error::Invalid(format!("the run gave no {name}")))
}

impl Results {
    pub fn new(
        trial: &Rc<Trial>,
        expected: Rc<Values>,
        actual: Values,
        kernels: Option<Kernels>,
    ) -> Results {
        let (trial, compared) = (trial.clone(), Rc::default());
        Results { trial, expected, actual, kernels, stray: None, compared }
    }

    /// `actual` has the outputs to check, and the computation's intermediates.
    pub fn on_host(trial: &Rc<Trial>, actual: Tensors) -> Result<Results> {
        let mut values = Values::new();
        for (name, numbers) in &actual {
            let storage = &trial.computation.tensor(name)?.storage;
            require!(
                numbers.len() as u64 == storage.elements(),
                "{name} needs {} values",
                storage.elements()
            );
            values.insert(name.clone(), evaluate::to_compare(storage, numbers.clone()));
        }
        let stored = |tensor: &TensorDef| {
            Ok(evaluate::logical(&tensor.storage, named(&actual, &tensor.name)?))
        };
        let expected = match trial.computation.intermediates.is_empty() {
            true => trial.reference()?,
            false => trial.evaluate(Precision::Reference, Intermediates::Stored(&stored))?.into(),
        };
        Ok(Results::new(trial, expected, values, None))
    }

    pub fn expected(&self, output: &TensorDef) -> Result<&Value> {
        named(&self.expected, &output.name)
    }

    pub fn expectation(&self, output: &TensorDef) -> Result<Expectation> {
        let (expected, no_output) = (self.expected(output)?, || {
            cudnn::Error::Invalid(format!("{} is no output", output.name))
        });
        let (summary, accuracy) = (expected.summary()?, output.output.ok_or_else(no_output)?);
        Ok(Expectation {
            dtype: output.storage.dtype(),
            accuracy,
            scale: expected.scale,
            rms: summary.rms(),
            peak: summary.peak(),
        })
    }

    pub fn differences(&self, output: &TensorDef, bounds: Bounds) -> Result<Differences> {
        let mut compared = self.compared.borrow_mut();
        let known = compared.iter().find(|(name, its, _)| *name == output.name && *its == bounds);
        if let Some((.., found)) = known {
            return Ok(found.clone());
        }
        let (actual, expected) = (named(&self.actual, &output.name)?, self.expected(output)?);
        let found = match &self.kernels {
            Some(kernels) => {
                kernels.compare(actual.on_gpu(kernels)?, expected.on_gpu(kernels)?, bounds)?
            }
            None => Differences::between(
                actual.on_host()?,
                expected.on_host()?,
                output.storage.dtype(),
                bounds,
            ),
        };
        // A NaN that a run stored is its own fault. Any other is the formula's.
        let is_undefined = found.first.iter().any(|element| element.expected.is_nan());
        require!(
            !is_undefined || !self.trial.computation.intermediates.is_empty(),
            "the formula gives NaN in {} on these inputs, so it cannot be checked",
            output.name
        );
        compared.push((output.name.clone(), bounds, found.clone()));
        Ok(found)
    }

    /// Whether a run that did nothing useful would be outside these bounds.
    pub fn could_fail(&self, output: &TensorDef, bounds: Bounds) -> Result<bool> {
        let (expected, dtype) = (self.expected(output)?, output.storage.dtype());
        Ok(match &output.updates {
            Some(old) => {
                !Differences::between(&self.trial.inputs[old], expected.on_host()?, dtype, bounds)
                    .judge(output, bounds)
                    .passed()
            }
            None => bounds.rule_out_zeros(expected.summary()?.peak(), dtype),
        })
    }
}
