//! One set of inputs, with the outputs that they should give.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;

use super::bounds::{Bounds, Magnitude};
use super::verdict::Differences;
use crate::ops::tensor::{TensorDef, Tensors, rms};
use crate::ops::workload::{Precision, Scale, Workload};
use crate::require;

pub struct Trial {
    /// Tells trials apart, for whoever keeps something for each.
    pub id: u64,
    pub inputs: Tensors,
    workload: Arc<dyn Workload>,
    expected: OnceCell<BTreeMap<&'static str, (Vec<f64>, Magnitude)>>,
    scales: RefCell<BTreeMap<&'static str, Scale>>,
}

/// What one run of a trial left behind, beside the reference for it.
pub trait Results {
    /// The trial that the reference is for.
    fn trial(&self) -> &Trial;

    fn magnitude(&self, output: &TensorDef) -> Result<Magnitude>;

    fn differences(&self, output: &TensorDef, bounds: Bounds) -> Result<Differences>;

    /// Whether a run that did nothing useful would be outside these bounds.
    fn could_fail(&self, output: &TensorDef, bounds: Bounds) -> Result<bool> {
        Ok(bounds.rule_out_zeros(self.magnitude(output)?, output.storage.dtype))
    }
}

impl Trial {
    /// `inputs` must already be rounded to their types.
    pub fn new(workload: Arc<dyn Workload>, inputs: Tensors) -> Rc<Trial> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Rc::new(Trial {
            id,
            inputs,
            workload,
            expected: OnceCell::new(),
            scales: RefCell::default(),
        })
    }

    /// The right values of one output, unrounded. The first call computes them all.
    pub fn expected(&self, output: &str) -> Result<&(Vec<f64>, Magnitude)> {
        let all = self.expected.get_or_init(|| {
            let outputs = self.workload.compute(&self.inputs, Precision::Reference);
            let with_magnitude = |(name, values): (_, Vec<f64>)| {
                let magnitude = magnitude(&values);
                (name, (values, magnitude))
            };
            outputs.into_iter().map(with_magnitude).collect()
        });
        all.get(output).ok_or_else(|| anyhow::anyhow!("the reference does not compute {output}"))
    }

    /// The relative L2 error of these values for one output.
    pub fn error_of(&self, output: &str, values: impl IntoIterator<Item = f64>) -> Result<f64> {
        let (expected, size) = self.expected(output)?;
        let errors: Vec<f64> =
            values.into_iter().zip(expected).map(|(got, right)| got - right).collect();
        Ok(rms(&errors) / size.rms)
    }

    /// Every output as the host computes it, rounded to its type.
    pub fn compute(&self, precision: Precision) -> Tensors {
        let mut outputs = self.workload.compute(&self.inputs, precision);
        for tensor in self.workload.tensors() {
            let values = outputs.get_mut(tensor.name).into_iter().flatten();
            values.for_each(|value| *value = tensor.storage.dtype.round(*value));
        }
        outputs
    }

    pub fn scale(&self, output: &'static str) -> Scale {
        let mut scales = self.scales.borrow_mut();
        *scales.entry(output).or_insert_with(|| self.workload.scale(&self.inputs, output))
    }
}

/// An infinity is compared like any other element, and must not widen the others' bounds.
fn magnitude(values: &[f64]) -> Magnitude {
    let finite = || values.iter().filter(|value| value.is_finite());
    let peak = finite().fold(f64::MIN_POSITIVE, |peak, value| value.abs().max(peak));
    let mean = finite().map(|value| (value / peak).powi(2)).sum::<f64>() / values.len() as f64;
    Magnitude { rms: peak * mean.sqrt(), peak }
}

/// Outputs on the host, against the host's reference.
pub struct HostResults {
    trial: Rc<Trial>,
    actual: Tensors,
}

impl HostResults {
    /// `actual` has the outputs to check, and the workload's intermediates.
    pub fn new(trial: &Rc<Trial>, actual: Tensors) -> HostResults {
        let trial = match trial.workload.intermediates() {
            [] => trial.clone(),
            stored => {
                let mut inputs = trial.inputs.clone();
                inputs.extend(stored.iter().map(|&name| (name, actual[name].clone())));
                Trial::new(trial.workload.clone(), inputs)
            }
        };
        HostResults { trial, actual }
    }

    fn between(&self, values: &[f64], output: &TensorDef, bounds: Bounds) -> Result<Differences> {
        let (expected, _) = self.trial.expected(output.name)?;
        Ok(Differences::between(values, expected, output.storage.dtype, bounds))
    }
}

impl Results for HostResults {
    fn trial(&self) -> &Trial {
        &self.trial
    }

    fn magnitude(&self, output: &TensorDef) -> Result<Magnitude> {
        Ok(self.trial.expected(output.name)?.1)
    }

    fn differences(&self, output: &TensorDef, bounds: Bounds) -> Result<Differences> {
        let found = self.between(&self.actual[output.name], output, bounds)?;
        // A NaN that a run stored is its own fault. Any other is the formula's.
        let is_undefined = found.first.iter().any(|element| element.expected.is_nan());
        require!(
            !is_undefined || !self.trial.workload.intermediates().is_empty(),
            "the formula gives NaN in {} on these inputs, so it cannot be checked",
            output.name
        );
        Ok(found)
    }

    fn could_fail(&self, output: &TensorDef, bounds: Bounds) -> Result<bool> {
        Ok(match output.updates {
            Some(old) => !self
                .between(&self.trial.inputs[old], output, bounds)?
                .judge(output, bounds)
                .passed(),
            None => bounds.rule_out_zeros(self.magnitude(output)?, output.storage.dtype),
        })
    }
}
