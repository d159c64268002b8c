//! Faults planted in a right result, for every example.

use std::cell::RefCell;
use std::sync::Arc;

use cudnn::DataType;
use rayon::prelude::*;
use verify::{Checker, Computation, Draw, Precision, Shortcuts, Source, TensorDef, Tensors, Trial};

use crate::{checker, examples, right, rms, values};

/// The widest bounds that any plan's notes can claim.
const EVERY_SHORTCUT: Shortcuts =
    Shortcuts { tensor_cores: true, transform: true, narrow_sums: true, roundings: 0 };

type Run<'a> = Box<dyn Fn(&Trial) -> Tensors + 'a>;

/// `plant` gives a faulty run for a tensor, if the fault applies to it.
fn assert_caught(plant: impl for<'a> Fn(&'a Checker, &'a TensorDef) -> Option<Run<'a>> + Sync) {
    let missed_in = |computation: Arc<Computation>| {
        let checker = checker(computation.clone());
        let runs =
            computation.tensors.iter().filter_map(|each| Some((each, plant(&checker, each)?)));
        let outcomes = runs.map(|(tensor, run)| {
            let verdict = checker.check_on_host(EVERY_SHORTCUT, |trial| Ok(run(trial)));
            let passed = verdict.unwrap().passed();
            passed.then(|| format!("{} of {}", tensor.name, computation.hints.label))
        });
        outcomes.collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = examples::all().into_par_iter().flat_map_iter(missed_in).collect();
    let missed: Vec<_> = outcomes.iter().flatten().map(String::as_str).collect();
    assert!(!outcomes.is_empty() && missed.is_empty(), "missed in:\n{}", missed.join("\n"));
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
        change(values(&mut inputs, &tensor.name));
        right(&checker.computation, &inputs)
    }))
}

/// A run that writes `change`d values of one output.
fn miswriting<'a>(
    tensor: &'a TensorDef,
    change: impl Fn(&Trial, &mut [f64]) + 'a,
) -> Option<Run<'a>> {
    tensor.output.map(|_| -> Run {
        Box::new(move |trial| {
            let mut outputs = trial.compute(Precision::Reference).unwrap();
            let values = values(&mut outputs, &tensor.name);
            change(trial, values);
            values.iter_mut().for_each(|value| *value = tensor.storage.dtype().round(*value));
            outputs
        })
    })
}

#[test]
fn a_right_result_passes_with_no_shortcut_declared() {
    examples::all().into_par_iter().for_each(|computation| {
        let run = |trial: &Trial| trial.compute(Precision::Working);
        let verdict =
            checker(computation.clone()).check_on_host(Shortcuts::default(), run).unwrap();
        let is_clean = verdict.passed() && verdict.imprecision.is_none();
        assert!(is_clean, "{}: {verdict:?}", computation.hints.label);
    });
}

#[test]
fn a_dropped_term_is_caught() {
    assert_caught(|checker, tensor| {
        // The host draws its dropout mask from v, so another v may drop that very term.
        if tensor.name == "v" && checker.computation.tensor("kept").is_ok() {
            return None;
        }
        let (seen, count) =
            (seen(checker, |trial| trial.inputs.clone()), tensor.storage.elements());
        // Behind a ReLU or a saturation, an element may count for nothing.
        let changes_a_result = |at: usize| {
            let Some(run) = misreading(checker, tensor, move |values| values[at] = 0.0) else {
                return true;
            };
            let trials =
                seen.iter().map(|inputs| Trial::new(checker.computation.clone(), inputs.clone()));
            let results: Vec<_> = trials
                .map(|trial| (run(&trial), trial.compute(Precision::Reference).unwrap()))
                .collect();
            // Where values are rounded on the way, as softmax's weights are, it must outweigh that.
            let outweighs = |(faulty, right): &(Tensors, Tensors)| {
                checker
                    .computation
                    .tensors
                    .iter()
                    .filter_map(|output| Some((&output.name, output.output?)))
                    .any(|(name, accuracy)| {
                        let noise = 8.0 * accuracy.intermediate_error * rms(&right[name]);
                        faulty[name]
                            .iter()
                            .zip(right[name].iter())
                            .any(|(a, b)| (a - b).abs() > noise)
                    })
            };
            results.iter().all(outweighs)
        };
        let is_a_term = |at: usize| {
            let is_sizeable = |values: &Arc<Vec<f64>>| values[at].abs() >= rms(values) / 2.0;
            seen.iter().all(|inputs| inputs.get(&tensor.name).is_some_and(is_sizeable))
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
            let share = if tensor.storage.dtype() == DataType::F8E4M3 { 1.0 / 16.0 } else { 0.02 };
            let scale = move |value: &mut f64| *value *= 1.0 + sign * share;
            miswriting(tensor, move |_, values| values.iter_mut().for_each(scale))
        });
    }
}

#[test]
fn a_stale_output_is_caught() {
    assert_caught(|checker, tensor| {
        let other =
            Checker::new(checker.computation.clone(), Source { seed: 99, ..Source::default() });
        let earlier = other.given().unwrap().compute(Precision::Reference).unwrap();
        miswriting(tensor, move |trial, values| {
            values.copy_from_slice(match &tensor.updates {
                Some(old) => &trial.inputs[old],
                None => &earlier[&tensor.name],
            })
        })
    });
}

#[test]
fn a_swapped_pair_is_caught() {
    assert_caught(|checker, tensor| {
        let seen = seen(checker, |trial| trial.compute(Precision::Reference).unwrap());
        let seen: Vec<_> = seen.iter().map(|all| all.get(&tensor.name)).collect::<Option<_>>()?;
        let differs = |&at: &usize| seen.iter().all(|y| (y[at] - y[0]).abs() > rms(y) / 2.0);
        let other = (1..seen[0].len()).find(differs)?;
        miswriting(tensor, move |_, values| values.swap(0, other))
    });
}

#[test]
fn one_nan_is_caught() {
    assert_caught(|_, tensor| {
        miswriting(tensor, |_, values| {
            // Padding holds zeros, and is not compared.
            let third = values.len() / 3;
            let at = (third..values.len()).chain(0..third).find(|&at| values[at] != 0.0);
            values[at.unwrap_or(third)] = f64::NAN;
        })
        .filter(|_| tensor.storage.dtype().roundoff() > 0.0)
    });
}
