//! Evaluating a computation step by step.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cudnn::{DataType, Layout, Result, TensorInfo, TensorRole, TensorSpec};
use rayon::prelude::*;

use crate::accuracy::{Precision, Scale};
use crate::computation::Computation;
use crate::device::Kernels;
use crate::formulas::{self, Operands};
use crate::storage::Storage;
use crate::summary::is_undefined;
use crate::tensor::TensorDef;
use crate::value::Value;

/// Values by name, in the shape of each tensor's storage.
pub type Values = BTreeMap<String, Value>;

/// What a step reads where an earlier graph wrote.
#[derive(Clone, Copy)]
pub enum Intermediates<'a> {
    /// The evaluation's own result.
    Unrounded,
    /// The same, rounded to its type.
    Rounded,
    /// What a run stored.
    Stored(&'a dyn Fn(&TensorDef) -> Result<Value>),
}

pub struct Evaluation<'a> {
    pub computation: &'a Computation,
    pub input: &'a dyn Fn(&TensorDef) -> Result<Value>,
    pub are_exact: bool,
    pub precision: Precision,
    pub intermediates: Intermediates<'a>,
    /// With these, each step that has a kernel runs on the GPU.
    pub kernels: Option<&'a Kernels>,
}

/// Logical values as the tensor that the graphs know.
pub fn logical(storage: &Storage, values: &Arc<Vec<f64>>) -> Value {
    Value::new(&storage.spec, Some(storage.pad(values)), None)
}

/// Logical values, for comparing.
pub fn to_compare(storage: &Storage, values: Arc<Vec<f64>>) -> Value {
    let cropped = || TensorSpec::new(storage.dtype(), &storage.dims, Layout::ChannelsFirst);
    Value::new(
        &if storage.is_plain() { storage.spec.clone() } else { cropped() },
        Some(values),
        None,
    )
}

pub fn rounded(values: &[f64], dtype: DataType) -> Vec<f64> {
    values
        .par_iter()
        .with_min_len(1 << 14)
        .map(|&value| if is_undefined(value) { value } else { dtype.round(value) })
        .collect()
}

impl Evaluation<'_> {
    /// Every output, not yet rounded to its type.
    pub fn run(&self) -> Result<Values> {
        let (computation, mut known) = (self.computation, HashMap::<&str, Value>::new());
        for (index, step) in computation.steps.iter().enumerate() {
            let formula = formulas::of(step);
            let read = |(port, input): (usize, &Option<TensorInfo>)| {
                input
                    .as_ref()
                    .map(|input| self.read(input, known.get(&*input.name), formula.is_saved(port)))
                    .transpose()
            };
            let random = match (formula.random_result(), self.intermediates) {
                (Some(mask), Intermediates::Stored(stored)) => {
                    Some(stored(computation.tensor(&mask.name)?)?.seen_as(&mask.spec))
                }
                _ => None,
            };
            let values = step.inputs.iter().enumerate().map(read).collect::<Result<_>>()?;
            let at =
                Operands { values, precision: self.precision, are_exact: self.are_exact, random };

            let scales = if self.precision == Precision::Reference {
                formula.scales(&at)?
            } else {
                Vec::new()
            };
            let on_gpu =
                self.kernels.filter(|_| !step.outputs.iter().any(|result| self.rounds(result)));
            let on_gpu =
                on_gpu.map(|kernels| formula.compute_on_gpu(&at, kernels)).transpose()?.flatten();
            let results: Vec<Value> = match on_gpu.zip(self.kernels) {
                Some((views, kernels)) => step
                    .outputs
                    .iter()
                    .zip(views)
                    .map(|(result, view)| {
                        Value::new(&result.spec, None, Some((kernels.clone(), view)))
                    })
                    .collect(),
                None => step
                    .outputs
                    .iter()
                    .zip(formula.compute(&at)?)
                    .map(|(result, values)| self.keep(result, values))
                    .collect(),
            };
            for (place, (result, mut value)) in step.outputs.iter().zip(results).enumerate() {
                value.scale = scales.get(place).copied().unwrap_or_default();
                known.insert(&result.name, value);
            }
            known.retain(|name, _| {
                computation.is_read_after(index, name) || computation.tensor(name).is_ok()
            });
        }
        let output = |TensorDef { name, storage, .. }: &TensorDef| {
            let value =
                known.remove(&**name).expect("a step computes each output").seen_as(&storage.spec);
            if storage.is_plain() {
                return Ok((name.clone(), value));
            }
            let mut cropped =
                to_compare(storage, storage.existing(storage.crop(value.on_host()?.clone())));
            cropped.scale = value.scale;
            Ok((name.clone(), cropped))
        };
        computation.tensors.iter().filter(|tensor| tensor.output.is_some()).map(output).collect()
    }

    /// Whether a virtual tensor gets its type's values. A narrow integer has no others to mean.
    fn rounds(&self, TensorInfo { spec, role, .. }: &TensorInfo) -> bool {
        let is_quantised = matches!(spec.dtype(), DataType::I8 | DataType::U8);
        *role == TensorRole::Virtual
            && spec.dtype().holds_numbers()
            && (is_quantised || self.precision == Precision::Working)
    }

    fn keep(&self, result: &TensorInfo, values: Vec<f64>) -> Value {
        let values =
            if self.rounds(result) { rounded(&values, result.spec.dtype()) } else { values };
        Value::new(&result.spec, Some(values.into()), None)
    }

    /// `computed` is what an earlier step gave under this tensor's name.
    fn read(&self, input: &TensorInfo, computed: Option<&Value>, is_saved: bool) -> Result<Value> {
        let (spec, tensor) = (&input.spec, || self.computation.tensor(&input.name));
        let constant =
            input.constant().or(self.computation.hints.constants.get(&input.name).copied());
        let value = match (computed, self.intermediates) {
            (Some(value), _) if is_saved || input.role != TensorRole::Input => {
                return Ok(value.seen_as(spec));
            }
            (Some(_), Intermediates::Stored(stored)) => stored(tensor()?)?,
            (Some(value), Intermediates::Unrounded) => value.clone(),
            (Some(value), Intermediates::Rounded) => {
                Value::new(&value.spec, Some(rounded(value.on_host()?, spec.dtype()).into()), None)
            }
            (None, _) => match constant {
                Some(number) => Value::new(
                    spec,
                    Some(vec![spec.dtype().round(number); spec.elements() as usize].into()),
                    None,
                ),
                None => (self.input)(tensor()?)?,
            },
        };
        let mut value = value.seen_as(spec);
        value.scale = Scale::default();
        Ok(value)
    }
}
