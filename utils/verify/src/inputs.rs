//! All the inputs of one trial: drawn from a seed, or read from files.

use std::path::Path;
use std::sync::Arc;

use cudnn::{Result, Step, TensorInfo};

use crate::accuracy::Precision;
use crate::computation::Computation;
use crate::draw::{Draw, Fill, Kind, Tensors};
use crate::formulas::{self, Operands};
use crate::summary::is_undefined;
use crate::tensor::TensorDef;
use crate::{evaluate, npy};

/// Values for each input, rounded to its type.
pub fn generate(computation: &Computation, seed: u64, kind: Kind) -> Result<Tensors> {
    let draw = |TensorDef { name, storage, input, .. }: &TensorDef| {
        Some((name.clone(), input.as_ref()?.values(name, storage, seed, kind).into()))
    };
    complete(
        computation,
        computation.tensors.iter().filter_map(draw).collect(),
        matches!(kind, Kind::Exact { .. }),
    )
}

/// The inputs in a folder, and a caution for each whose values did not fit its type.
pub fn load(computation: &Computation, folder: &Path) -> Result<(Tensors, Vec<String>)> {
    let (mut inputs, mut cautions) = (Tensors::new(), Vec::new());
    for TensorDef { name, storage, input, .. } in &computation.tensors {
        let Some(draws) = input else { continue };
        // Lengths and page tables stay the problem's own: cuDNN would follow wrong ones out of bounds.
        let (values, lost) = match draws.usual {
            Draw::Given(_) | Draw::Derived => {
                (draws.values(name, storage, 0, Kind::Usual(Fill::Normal)), 0)
            }
            _ => npy::read(&folder.join(format!("{name}.npy")), storage)?,
        };
        let (dtype, count) = (storage.dtype(), values.len());
        // Any bell-shaped data has a few values that are too small for a narrow type.
        let (how, harmless) = match dtype.roundoff() {
            0.0 => ("have fractions, and were rounded", 0),
            _ => ("are too small, and became zero", count / 100),
        };
        cautions.extend(
            (lost > harmless)
                .then(|| format!("{lost} of {count} values of {name} {how} in {dtype}")),
        );
        inputs.insert(name.clone(), values.into());
    }
    Ok((complete(computation, inputs, false)?, cautions))
}

/// Fills in the inputs that follow from others.
fn complete(computation: &Computation, mut inputs: Tensors, are_exact: bool) -> Result<Tensors> {
    let drawn = inputs.clone();
    for step in &computation.steps {
        for (tensor, values) in derived(computation, step, &inputs, are_exact)? {
            inputs.insert(tensor.name.clone(), values.into());
        }
    }
    computation
        .hints
        .adjust
        .iter()
        .try_for_each(|adjust| adjust(computation, &mut inputs, are_exact))?;
    for (name, values) in inputs
        .iter_mut()
        .filter(|(name, values)| !drawn.get(*name).is_some_and(|old| Arc::ptr_eq(old, values)))
    {
        let dtype = computation.tensor(name)?.storage.dtype();
        Arc::make_mut(values).iter_mut().for_each(|value| {
            *value = if is_undefined(*value) { 0.0 } else { dtype.round(*value) }
        });
    }
    Ok(inputs)
}

fn derived<'a>(
    computation: &Computation,
    step: &'a Step,
    inputs: &Tensors,
    are_exact: bool,
) -> Result<Vec<(&'a TensorInfo, Vec<f64>)>> {
    let (formula, input_at) = (formulas::of(step), |port: usize| step.inputs.get(port)?.as_ref());
    let is_computed =
        |port: usize| input_at(port).is_some_and(|input| !inputs.contains_key(&input.name));
    if (0..step.inputs.len()).any(|port| formula.is_saved(port) && is_computed(port)) {
        return Ok(Vec::new());
    }
    let value = |port: usize| {
        let (input, tensor) = (input_at(port)?, computation.tensor(&input_at(port)?.name).ok()?);
        Some(evaluate::logical(&tensor.storage, inputs.get(&input.name)?).seen_as(&input.spec))
    };
    let operands = || Operands {
        values: (0..step.inputs.len()).map(value).collect(),
        precision: Precision::Reference,
        are_exact,
        random: None,
    };
    Ok(formula
        .derive(&operands)?
        .into_iter()
        .filter_map(|(port, values)| Some((input_at(port)?, values)))
        .collect())
}
