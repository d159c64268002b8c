//! One set of inputs, with the outputs that they should give.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudnn::Result;

use crate::accuracy::Precision;
use crate::computation::Computation;
use crate::draw::Tensors;
use crate::evaluate::{self, Evaluation, Intermediates, Values};
use crate::summary::{Summary, is_undefined};
use crate::tensor::TensorDef;

/// One set of inputs for a computation.
pub struct Trial {
    /// They are already rounded to their types.
    pub inputs: Tensors,
    /// Tells trials apart, for whoever keeps something for each.
    pub(crate) id: u64,
    pub(crate) is_exact: bool,
    pub(crate) computation: Arc<Computation>,
    reference: OnceCell<Rc<Values>>,
}

impl Trial {
    /// A trial of these inputs.
    pub fn new(computation: impl Into<Arc<Computation>>, inputs: Tensors) -> Trial {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, computation) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), computation.into());
        Trial { inputs, id, is_exact: false, computation, reference: OnceCell::new() }
    }

    pub(crate) fn exact(self) -> Trial {
        Trial { is_exact: true, ..self }
    }

    /// Every output as the host computes it, rounded to its type. What is undefined is 0.
    pub fn compute(&self, precision: Precision) -> Result<Tensors> {
        let round = |(name, value): (String, crate::value::Value)| {
            let mut values = evaluate::rounded(
                value.on_host()?,
                self.computation.tensor(&name)?.storage.dtype(),
            );
            values.iter_mut().filter(|value| is_undefined(**value)).for_each(|value| *value = 0.0);
            Ok((name, values.into()))
        };
        self.evaluate(precision, Intermediates::Rounded)?.into_iter().map(round).collect()
    }

    /// The right values of one output, with nothing rounded on the way. The first call computes all.
    pub fn expected(&self, output: &str) -> Result<Arc<Vec<f64>>> {
        let reference = self.reference()?;
        let value = reference
            .get(output)
            .ok_or_else(|| cudnn::Error::Invalid(format!("{output} is no output")))?;
        value.on_host().cloned()
    }

    /// The relative L2 error of these values, against [`Self::expected`].
    pub fn error_of(&self, output: &str, values: &[f64]) -> Result<f64> {
        Ok(relative_error(values, &self.expected(output)?))
    }

    pub(crate) fn reference(&self) -> Result<Rc<Values>> {
        if let Some(reference) = self.reference.get() {
            return Ok(reference.clone());
        }
        let reference = self.evaluate(Precision::Reference, Intermediates::Unrounded)?;
        Ok(self.reference.get_or_init(|| reference.into()).clone())
    }

    pub(crate) fn evaluate(
        &self,
        precision: Precision,
        intermediates: Intermediates,
    ) -> Result<Values> {
        let input = |TensorDef { name, storage, .. }: &TensorDef| {
            let values =
                self.inputs.get(name).filter(|values| values.len() as u64 == storage.elements());
            let wrong =
                || cudnn::Error::Invalid(format!("{name} needs {} values", storage.elements()));
            Ok(evaluate::logical(storage, values.ok_or_else(wrong)?))
        };
        Evaluation {
            computation: &self.computation,
            input: &input,
            are_exact: self.is_exact,
            precision,
            intermediates,
            kernels: None,
        }
        .run()
    }
}

pub(crate) fn relative_error(values: &[f64], expected: &[f64]) -> f64 {
    let errors = values
        .iter()
        .zip(expected)
        .filter(|(_, right)| !is_undefined(**right))
        .map(|(got, right)| (got - right).powi(2));
    errors.sum::<f64>().sqrt() / Summary::of(expected, 0.0).norm
}
