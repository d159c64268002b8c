//! Faults planted in a right result, for every example of every family in the registry.

use std::cell::RefCell;
use std::sync::Arc;

use common::check::bounds::Shortcuts;
use common::check::checker::Checker;
use common::check::inputs::{self, Fill, Kind};
use common::check::trial::Trial;
use common::numbers::dtype::DType;
use common::ops::registry::FAMILIES;
use common::ops::tensor::{Draw, TensorDef, Tensors, rms};
use common::ops::workload::{Precision, Workload};
use rayon::prelude::*;

use crate::checker;

/// The widest bounds that any plan's notes can claim.
const EVERY_SHORTCUT: Shortcuts =
    Shortcuts { tensor_cores: true, transform: true, narrow_sums: true, roundings: 0 };

type Run<'a> = Box<dyn Fn(&Trial) -> Tensors + 'a>;

/// `plant` gives a faulty run for a tensor, if the fault applies to it.
fn assert_caught(plant: impl for<'a> Fn(&'a Checker, &'a TensorDef) -> Option<Run<'a>> + Sync) {
    let missed_in = |workload: Arc<dyn Workload>| {
        let checker = checker(workload.clone());
        let runs = checker.tensors.iter().filter_map(|each| Some((each, plant(&checker, each)?)));
        let outcomes = runs.map(|(tensor, run)| {
            let passed = checker.check_on_host(EVERY_SHORTCUT, run).unwrap().passed();
            passed.then(|| format!("{} of {}", tensor.name, workload.json()))
        });
        outcomes.collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = examples().into_par_iter().flat_map_iter(missed_in).collect();
    let missed: Vec<_> = outcomes.iter().flatten().map(String::as_str).collect();
    assert!(!outcomes.is_empty() && missed.is_empty(), "missed in:\n{}", missed.join("\n"));
}

fn examples() -> Vec<Arc<dyn Workload>> {
    assert!(FAMILIES.iter().all(|family| !(family.examples)().is_empty()));
    FAMILIES.iter().flat_map(|family| (family.examples)()).collect()
}

/// Something of each trial that the check runs when the result is right.
fn seen(checker: &Checker, of: impl Fn(&Trial) -> Tensors) -> Vec<Tensors> {
    let seen = RefCell::new(Vec::new());
    let run = |trial: &Trial| {
        seen.borrow_mut().push(of(trial));
        trial.compute(Precision::Reference)
    };
    checker.check_on_host(EVERY_SHORTCUT, run).unwrap();
    seen.into_inner()
}

/// A run that reads `change`d values of one input.
fn misreading<'a>(
    checker: &'a Checker,
    tensor: &'a TensorDef,
    change: impl Fn(&mut [f64]) + 'a,
) -> Option<Run<'a>> {
    let is_data = matches!(tensor.input.as_ref()?.usual, Draw::Normal(_));
    is_data.then_some(Box::new(move |trial| {
        let mut inputs = trial.inputs.clone();
        change(inputs.get_mut(tensor.name).unwrap());
        Trial::new(checker.workload.clone(), inputs).compute(Precision::Reference)
    }))
}

/// A run that writes `change`d values of one output.
fn miswriting<'a>(
    tensor: &'a TensorDef,
    change: impl Fn(&Trial, &mut [f64]) + 'a,
) -> Option<Run<'a>> {
    tensor.output.map(|_| -> Run {
        Box::new(move |trial| {
            let mut outputs = trial.compute(Precision::Reference);
            let values = outputs.get_mut(tensor.name).unwrap();
            change(trial, values);
            values.iter_mut().for_each(|value| *value = tensor.storage.dtype.round(*value));
            outputs
        })
    })
}

#[test]
fn a_right_result_passes_with_no_shortcut_declared() {
    examples().into_par_iter().for_each(|workload| {
        let run = |trial: &Trial| trial.compute(Precision::Working);
        let verdict = checker(workload.clone()).check_on_host(Shortcuts::default(), run).unwrap();
        let is_clean = verdict.passed() && verdict.imprecision.is_none();
        assert!(is_clean, "{}: {verdict:?}", workload.json());
    });
}

#[test]
fn a_dropped_term_is_caught() {
    assert_caught(|checker, tensor| {
        let (seen, count) =
            (seen(checker, |trial| trial.inputs.clone()), tensor.storage.elements());
        // Behind a ReLU or a saturation, an element may count for nothing.
        let changes_a_result = |at: usize| {
            let Some(run) = misreading(checker, tensor, move |values| values[at] = 0.0) else {
                return true;
            };
            let trials =
                seen.iter().map(|inputs| Trial::new(checker.workload.clone(), inputs.clone()));
            let results: Vec<_> =
                trials.map(|trial| (run(&trial), trial.compute(Precision::Reference))).collect();
            // Where values are rounded on the way, as softmax's weights are, it must outweigh that.
            let outweighs = |(faulty, right): &(Tensors, Tensors)| {
                checker.tensors.iter().filter_map(|output| Some((output.name, output.output?))).any(
                    |(name, accuracy)| {
                        let noise = 8.0 * accuracy.intermediate_error * rms(&right[name]);
                        faulty[name].iter().zip(&right[name]).any(|(a, b)| (a - b).abs() > noise)
                    },
                )
            };
            results.iter().all(outweighs)
        };
        let is_a_term = |at: usize| {
            let is_sizeable = |values: &Vec<f64>| values[at].abs() >= rms(values) / 2.0;
            seen.iter().all(|inputs| inputs.get(tensor.name).is_some_and(is_sizeable))
                && changes_a_result(at)
        };
        let at =
            (count / 2..count).chain(0..count).map(|at| at as usize).find(|&at| is_a_term(at))?;
        misreading(checker, tensor, move |values| values[at] = 0.0)
    });
}

#[test]
fn a_shifted_tap_is_caught() {
    assert_caught(|checker, tensor| {
        misreading(checker, tensor, |values| values.rotate_left(1))
            .filter(|_| tensor.storage.elements() > 1)
    });
}

#[test]
fn a_scale_of_two_percent_is_caught() {
    for sign in [-1.0, 1.0] {
        assert_caught(|_, tensor| {
            // FP8 rounds any smaller change away.
            let share = if tensor.storage.dtype == DType::F8 { 1.0 / 16.0 } else { 0.02 };
            let scale = move |value: &mut f64| *value *= 1.0 + sign * share;
            miswriting(tensor, move |_, values| values.iter_mut().for_each(scale))
        });
    }
}

#[test]
fn a_stale_output_is_caught() {
    assert_caught(|checker, tensor| {
        let inputs = inputs::generate(&*checker.workload, 99, Kind::Usual(Fill::Normal));
        let earlier = Trial::new(checker.workload.clone(), inputs).compute(Precision::Reference);
        miswriting(tensor, move |trial, values| {
            values.copy_from_slice(match tensor.updates {
                Some(old) => &trial.inputs[old],
                None => &earlier[tensor.name],
            })
        })
    });
}

#[test]
fn a_swapped_pair_is_caught() {
    assert_caught(|checker, tensor| {
        let seen = seen(checker, |trial| trial.compute(Precision::Reference));
        let seen: Vec<_> = seen.iter().map(|all| all.get(tensor.name)).collect::<Option<_>>()?;
        let differs = |&at: &usize| seen.iter().all(|y| (y[at] - y[0]).abs() > rms(y) / 2.0);
        let other = (1..seen[0].len()).find(differs)?;
        miswriting(tensor, move |_, values| values.swap(0, other))
    });
}

#[test]
fn one_nan_is_caught() {
    assert_caught(|_, tensor| {
        miswriting(tensor, |_, values| values[values.len() / 3] = f64::NAN)
            .filter(|_| tensor.storage.dtype.roundoff() > 0.0)
    });
}
