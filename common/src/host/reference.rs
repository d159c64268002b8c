//! A workload's inputs with the outputs that they should give.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::check::{Differences, Expectation, Shortcuts, Verdict};
use super::workload::{Precision, Role, TensorDef, Tensors, Workload};

/// Inputs, and their f64 results, which are computed at the first check.
pub struct Reference {
    workload: Arc<dyn Workload>,
    tensors: Vec<TensorDef>,
    inputs: Tensors,
    outputs: OnceLock<BTreeMap<&'static str, (Vec<f64>, Expectation)>>,
}

impl Reference {
    /// `inputs` must already be rounded to their types.
    pub fn new(workload: Arc<dyn Workload>, inputs: Tensors) -> Self {
        Reference { tensors: workload.tensors(), workload, inputs, outputs: OnceLock::new() }
    }

    pub fn workload(&self) -> &dyn Workload {
        &*self.workload
    }

    pub fn tensors(&self) -> &[TensorDef] {
        &self.tensors
    }

    pub fn inputs(&self) -> &Tensors {
        &self.inputs
    }

    /// The reference that takes the same branches as a run did: see [`Workload::branches_on`].
    pub fn following<E>(
        &self,
        read: impl FnOnce(&str) -> Result<Vec<f64>, E>,
    ) -> Result<Option<Reference>, E> {
        let Some(name) = self.workload.branches_on() else { return Ok(None) };
        let mut inputs = self.inputs.clone();
        inputs.insert(name, read(name)?);
        Ok(Some(Reference::new(self.workload.clone(), inputs)))
    }

    /// The right values of one output, unrounded.
    pub fn expected(&self, output: &str) -> &[f64] {
        &self.outputs()[output].0
    }

    /// Every output as the host computes it, rounded to its type.
    pub fn compute(&self, precision: Precision) -> Tensors {
        let mut outputs = self.workload.compute(&self.inputs, precision);
        for tensor in &self.tensors {
            let values = outputs.get_mut(tensor.name).into_iter().flatten();
            values.for_each(|value| *value = tensor.storage.dtype.round(*value));
        }
        outputs
    }

    /// Checks one output's values, given in logical order.
    pub fn judge(&self, output: &TensorDef, actual: &[f64], shortcuts: Shortcuts) -> Verdict {
        let (expected, expectation) = &self.outputs()[output.name];
        let bounds = expectation.bounds(output.storage.dtype, shortcuts);
        let differences = Differences::between(actual, expected, output.storage.dtype, bounds);
        differences.judge(output.name, &output.storage, bounds)
    }

    /// What bounds an output, from the size and peak of its reference.
    pub fn expectation(&self, output: &TensorDef, rms: f64, peak: f64) -> Option<Expectation> {
        let Role::Output(accuracy) = output.role else { return None };
        let is_small_integer =
            |value: &f64| value.abs() <= 2.0 && *value == f64::from(*value as i8);
        Some(Expectation {
            accuracy,
            operands: self.tensors[0].storage.dtype,
            integer_inputs: self.inputs.values().flatten().all(is_small_integer),
            size: rms.max(self.workload.uncancelled_size(&self.inputs, output.name)),
            peak,
        })
    }

    fn outputs(&self) -> &BTreeMap<&'static str, (Vec<f64>, Expectation)> {
        self.outputs.get_or_init(|| {
            let mut outputs = self.workload.compute(&self.inputs, Precision::Reference);
            let with_expectation = |tensor: &TensorDef| {
                let values = outputs.remove(tensor.name)?;
                let peak = values.iter().fold(0.0, |peak, value| value.abs().max(peak));
                let expectation = self.expectation(tensor, super::workload::rms(&values), peak)?;
                Some((tensor.name, (values, expectation)))
            };
            self.tensors.iter().filter_map(with_expectation).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::data::{Fill, generate};
    use crate::host::dtype::DType;
    use crate::host::problem::{Mode, Problem};

    const EVERY_SHORTCUT: Shortcuts = Shortcuts {
        tensor_cores: true,
        transform: true,
        narrow_sums: true,
        slices: None,
        roundings: 1,
    };

    fn reference(dtype: DType, mode: Mode, fill: Fill) -> Reference {
        let problem = Problem { dtype, mode, ..Problem::new(&[1, 2, 130, 130], &[64, 2, 3, 3]) };
        let problem = problem.checked().unwrap();
        let inputs = generate(&problem.tensors(), 1, fill);
        Reference::new(Arc::new(problem), inputs)
    }

    fn fault_after(
        dtype: DType,
        shortcuts: Shortcuts,
        damage: impl Fn(&mut [f64]),
    ) -> Option<String> {
        let reference = reference(dtype, Mode::Correlation, Fill::Normal);
        let mut y = reference.compute(Precision::Working).remove("y").unwrap();
        damage(&mut y);
        reference.judge(&reference.tensors[2], &y, shortcuts).fault
    }

    #[test]
    fn a_right_result_passes_in_every_type() {
        for &dtype in DType::ALL {
            assert_eq!(fault_after(dtype, Shortcuts::default(), |_| ()), None, "{dtype}");
        }
    }

    #[test]
    fn one_wrong_element_in_a_million_fails_and_is_located() {
        for &dtype in DType::ALL {
            let fault =
                fault_after(dtype, Shortcuts::default(), |y| y[128 * 128 + 5] += 1.0).unwrap();
            assert!(
                fault.starts_with("1 of 1048576 elements") && fault.contains("y[0,1,0,5]"),
                "{fault}"
            );
        }
        assert!(fault_after(DType::F16, EVERY_SHORTCUT, |y| y[7] += 1.0).is_some());
    }

    #[test]
    fn nan_and_infinity_fail() {
        for value in [f64::NAN, f64::INFINITY] {
            assert!(fault_after(DType::Bf16, EVERY_SHORTCUT, |y| y[9] = value).is_some());
        }
    }

    #[test]
    fn a_small_error_everywhere_fails_the_l2_bound() {
        let tf32 = Shortcuts { tensor_cores: true, ..Shortcuts::default() };
        let fault = fault_after(DType::F32, tf32, |y| y.iter_mut().for_each(|y| *y *= 1.002));
        assert!(fault.unwrap().contains("relative L2 error of y is 2.0e-3"));
    }

    #[test]
    fn tf32_passes_only_where_a_note_declares_it() {
        let to_tf32 = |y: &mut [f64]| y.iter_mut().for_each(|y| *y = DType::F16.round(*y));
        assert!(fault_after(DType::F32, Shortcuts::default(), to_tf32).is_some());
        assert!(fault_after(DType::F32, EVERY_SHORTCUT, to_tf32).is_none());
    }

    #[test]
    fn an_unflipped_filter_fails() {
        let unflipped =
            reference(DType::Bf16, Mode::Correlation, Fill::Normal).compute(Precision::Working);
        let flipped = reference(DType::Bf16, Mode::Convolution, Fill::Normal);
        assert!(!flipped.judge(&flipped.tensors[2], &unflipped["y"], EVERY_SHORTCUT).passed());
    }

    #[test]
    fn integer_inputs_allow_no_error_at_all() {
        let reference = reference(DType::F32, Mode::Correlation, Fill::Integers);
        let mut y = reference.expected("y").to_vec();
        assert_eq!(
            reference.judge(&reference.tensors[2], &y, Shortcuts::default()),
            Verdict::default()
        );
        y[0] += 1e-9;
        assert!(!reference.judge(&reference.tensors[2], &y, Shortcuts::default()).passed());
    }
}
