//! Results that are easy to judge wrongly, in either direction.

use common::ops::attention::Attend;
use common::ops::conv::Problem;
use common::ops::family::Family;
use common::ops::norm::Normalisation;
use common::ops::problem::by_name;
use cudnn::{DataType, Pointwise};
use tools::problems::{Dice, FAMILIES};
use verify::{Computation, Precision, Shortcuts, Tensors, Trial, Verdict};

use crate::{checker, examples, parsed, right, rms, values};

const SMALL: &str = "--input 2,8,9,9 --filter 4,8,3,3";
const LONG_WGRAD: &str = "--input 32,4,56,56 --filter 4,4,3,3 --pad 1 --op wgrad --dtype bf16";
const NARROW: Shortcuts =
    Shortcuts { tensor_cores: true, transform: false, narrow_sums: true, roundings: 0 };

fn conv(flags: &str) -> Computation {
    parsed::<Problem>(flags)
}

/// Checks a run that computes rightly from changed inputs, and then changes its outputs.
fn verdict(
    computation: Computation,
    shortcuts: Shortcuts,
    before: impl Fn(&mut Tensors),
    after: impl Fn(&Trial, &mut Tensors),
) -> Verdict {
    let checker = checker(computation);
    let run = |trial: &Trial| {
        let mut inputs = trial.inputs.clone();
        before(&mut inputs);
        let mut outputs = right(&checker.computation, &inputs);
        after(trial, &mut outputs);
        Ok(outputs)
    };
    checker.check_on_host(shortcuts, run).unwrap()
}

fn each<'a>(tensors: &'a mut Tensors, name: &str) -> std::slice::IterMut<'a, f64> {
    values(tensors, name).iter_mut()
}

#[test]
fn one_wrong_element_is_located() {
    let wrong = |_: &Trial, outputs: &mut Tensors| *each(outputs, "y").nth(50).unwrap() += 9.0;
    let fault = verdict(conv(SMALL), Shortcuts::default(), |_| (), wrong).fault.unwrap();
    assert!(fault.starts_with("1 of 392 elements of y are wrong\n  y[0,1,0,1] is "), "{fault}");
}

#[test]
fn a_bf16_training_step_must_update_its_weights() {
    let network = examples::training("--input 8,32,28,28 --filter 32,32,3,3 --pad 1 --dtype bf16");
    let keep = |trial: &Trial, outputs: &mut Tensors| {
        outputs.insert("w1_next".into(), trial.inputs["w1"].clone());
    };
    assert!(verdict(network.unwrap(), NARROW, |_| (), keep).fault.unwrap().contains("w1_next"));
}

#[test]
fn a_long_bf16_wgrad_may_neither_shrink_nor_drop_two_rows() {
    let shrink = |_: &Trial, outputs: &mut Tensors| each(outputs, "w").for_each(|dw| *dw *= 0.85);
    assert!(!verdict(conv(LONG_WGRAD), NARROW, |_| (), shrink).passed());
    let drop_rows = |inputs: &mut Tensors| {
        let last_image = each(inputs, "y").skip(31 * 4 * 56 * 56).enumerate();
        last_image.filter(|(at, _)| at / 56 % 56 >= 54).for_each(|(_, dy)| *dy = 0.0);
    };
    assert!(!verdict(conv(LONG_WGRAD), NARROW, drop_rows, |_, _| ()).passed());
}

#[test]
fn undeclared_narrow_sums_are_right_and_imprecise() {
    let problem = conv("--input 64,2,16,16 --filter 2,2,3,3 --op wgrad --dtype f16");
    let checker = checker(problem);
    let image = conv("--input 1,2,16,16 --filter 2,2,3,3 --op wgrad --dtype f16");
    let image_by_image = |trial: &Trial| {
        let mut dw = vec![0.0; 36];
        for (x, dy) in trial.inputs["x"].chunks(512).zip(trial.inputs["y"].chunks(392)) {
            let inputs = by_name([("x", x.to_vec()), ("y", dy.to_vec())]);
            let part = Trial::new(image.clone(), inputs).expected("w")?;
            dw.iter_mut()
                .zip(part.iter())
                .for_each(|(sum, part)| *sum = DataType::F16.round(*sum + part));
        }
        Ok(by_name([("w", dw)]))
    };
    let undeclared = checker.check_on_host(Shortcuts::default(), image_by_image).unwrap();
    assert!(undeclared.passed() && undeclared.imprecision.is_some(), "{undeclared:?}");
    let declared = checker.check_on_host(NARROW, image_by_image).unwrap();
    assert!(declared.passed() && declared.imprecision.is_none(), "{declared:?}");
}

#[test]
fn tf32_passes_only_where_it_is_declared() {
    let to_tf32 = |inputs: &mut Tensors| {
        for name in ["x", "w"] {
            each(inputs, name).for_each(|value| *value = DataType::F16.round(*value))
        }
    };
    let check = |tensor_cores| {
        let shortcuts = Shortcuts { tensor_cores, ..Shortcuts::default() };
        verdict(conv(&format!("{SMALL} --dtype f32")), shortcuts, to_tf32, |_, _| ()).passed()
    };
    assert!(check(true) && !check(false));
}

#[test]
fn a_filter_that_was_not_flipped_fails() {
    let flip = |inputs: &mut Tensors| values(inputs, "w").chunks_mut(9).for_each(<[f64]>::reverse);
    let problem = conv(&format!("{SMALL} --mode convolution"));
    assert!(!verdict(problem, NARROW, flip, |_, _| ()).passed());
}

#[test]
fn an_infinity_in_the_reference_leaves_the_rest_checked() {
    let problem = Problem::parse(SMALL).unwrap();
    let overflowing = || {
        examples::fused(&problem, |g, sum| {
            let z = g.tensor("z", problem.y());
            let [limit, infinity] =
                [2.0, f64::INFINITY].map(|value| g.constant(value, 4, DataType::F32));
            let is_over = g.pointwise(Pointwise::Greater, &[z, limit]);
            let is_over = g.with_type(is_over, DataType::Bool);
            let larger = g.pointwise(Pointwise::Add, &[sum, infinity]);
            g.pointwise(Pointwise::Select, &[larger, sum, is_over])
        })
    };
    assert!(verdict(overflowing(), Shortcuts::default(), |_| (), |_, _| ()).passed());
    let spoil = |_: &Trial, outputs: &mut Tensors| {
        if outputs["y"].iter().any(|y| y.is_infinite()) {
            *each(outputs, "y").find(|y| y.is_finite()).unwrap() += 1.0;
        }
    };
    assert!(!verdict(overflowing(), Shortcuts::default(), |_| (), spoil).passed());
}

#[test]
fn a_check_that_could_not_fail_is_an_error() {
    let zero = examples::fused(&Problem::parse(SMALL).unwrap(), |g, sum| {
        let zero = g.constant(0.0, 4, DataType::F32);
        g.pointwise(Pointwise::Mul, &[sum, zero])
    });
    let run = |trial: &Trial| trial.compute(Precision::Reference);
    let error = checker(zero).check_on_host(Shortcuts::default(), run).unwrap_err();
    assert!(error.to_string().starts_with("no check of y could fail"), "{error}");
}

#[test]
fn a_mask_that_is_off_by_one_fails() {
    for (right, wrong) in [
        ("--seq-len 512 --window 300", "--seq-len 512 --window 301"),
        ("--seq-len 512 --window 300", "--seq-len 512 --window 299"),
        (
            "--seq-len 300 --kv-len 301 --mask bottom-right",
            "--seq-len 300 --kv-len 301 --mask causal",
        ),
        (
            "--seq-len 300 --kv-len 512 --lengths 400,500",
            "--seq-len 300 --kv-len 512 --lengths 400,501",
        ),
    ] {
        let [right, wrong] =
            [right, wrong].map(|flags| parsed::<Attend>(&format!("--heads 4 {flags}")));
        let run = |trial: &Trial| {
            let mut inputs = trial.inputs.clone();
            let lengths = checker(wrong.clone()).given()?.inputs.clone().into_iter();
            inputs.extend(lengths.filter(|(name, _)| name.ends_with("lengths")));
            Trial::new(wrong.clone(), inputs).compute(Precision::Working)
        };
        assert!(
            !checker(right).check_on_host(NARROW, run).unwrap().passed(),
            "{}",
            wrong.hints.label
        );
    }
}

#[test]
fn a_problem_is_made_again_by_its_flags() {
    for (family, number) in itertools::iproduct!(FAMILIES, 0..20) {
        let flags = (family.random)(&mut Dice::new(1, number));
        let Ok((problem, _)) = (family.parse)(&flags) else { continue };
        assert_eq!((family.parse)(&problem.flags()).unwrap().0.json(), problem.json());
    }
}

/// With sharp scores and two keys, dq cancels to 1e-10 of its terms, and a sound GPU gives half of that.
#[test]
fn a_gradient_that_cancels_to_nothing_has_no_scale_to_keep() {
    let halved_below = |limit: f64| {
        let flags = "--batch 1 --heads 1 --seq-len 23 --kv-len 2 --head-dim 8 --op backward";
        let halve = |_: &Trial, outputs: &mut Tensors| {
            each(outputs, "dq").filter(|value| value.abs() < limit).for_each(|value| *value /= 2.0)
        };
        verdict(parsed::<Attend>(flags), Shortcuts::default(), |_| (), halve).passed()
    };
    assert!(halved_below(1e-8) && !halved_below(f64::INFINITY));
}

#[test]
fn the_inputs_that_showed_a_fault_are_kept_for_the_dump() {
    let is_whole = |trial: &Trial| trial.inputs["x"].iter().all(|value| value.fract() == 0.0);
    let checker = checker(conv(SMALL));
    let witness = |is_wrong_on: &dyn Fn(&Trial) -> bool| {
        let run = |trial: &Trial| {
            let mut outputs = trial.compute(Precision::Reference)?;
            each(&mut outputs, "y").filter(|_| is_wrong_on(trial)).for_each(|value| *value += 9.0);
            Ok(outputs)
        };
        checker.check_on_host(Shortcuts::default(), run).unwrap();
        checker.witness().map(|trial| is_whole(&trial))
    };
    assert_eq!(witness(&is_whole), Some(true));
    assert_eq!(witness(&|_| true), Some(false));
    assert_eq!(witness(&|_| false), None);
}

/// A sound GPU's Winograd engine for 5×5 filters, which has no note, is this far off in f32.
#[test]
fn a_large_winograd_tile_is_imprecise_and_excuses_nothing_else() {
    let off_by = |share: f64, taps: u64| {
        let flags = format!(
            "--op wgrad --input 8,16,32,32 --filter 16,1,{taps},{taps} --pad 6 --dtype f32"
        );
        let blur = |_: &Trial, outputs: &mut Tensors| {
            let step = share * rms(&outputs["w"]);
            each(outputs, "w").zip([step, -step].iter().cycle()).for_each(|(dw, by)| *dw += by);
        };
        verdict(conv(&flags), Shortcuts::default(), |_| (), blur)
    };
    assert!(off_by(7e-4, 5).passed() && off_by(7e-4, 5).imprecision.is_some());
    assert!(!off_by(7e-3, 5).passed() && !off_by(7e-4, 3).passed());
}

/// With one key to a query dk is zero, and a sound GPU leaves the rounding of its terms there.
#[test]
fn a_gradient_that_a_mask_makes_zero_is_wrong_only_beyond_its_rounding() {
    for (flags, rounding) in [
        ("--seq-len 256 --kv-len 1", 1e-6),
        ("--seq-len 1 --kv-len 11 --head-dim 8 --window 1", 1.1e-2),
    ] {
        let flags =
            format!("--batch 1 --heads 1 --mask bottom-right --dtype bf16 --op backward {flags}");
        let off_by = |error: f64| {
            let run = |trial: &Trial| {
                let mut outputs = trial.compute(Precision::Reference)?;
                *each(&mut outputs, "dk").last().unwrap() += error;
                Ok(outputs)
            };
            checker(parsed::<Attend>(&flags)).check_on_host(Shortcuts::default(), run)
        };
        assert!(off_by(rounding).unwrap_err().to_string().starts_with("no check of d"), "{flags}");
        assert!(!off_by(0.2).unwrap().passed(), "{flags}");
    }
}

#[test]
fn queries_that_see_no_key_do_not_widen_a_bound() {
    let flags = "--batch 1 --heads 1 --seq-len 4096 --kv-len 60 --mask bottom-right --op backward";
    let blur = |trial: &Trial, outputs: &mut Tensors| {
        let is_usual = trial.inputs["v"].iter().any(|value| value.fract() != 0.0);
        each(outputs, "dv").filter(|_| is_usual).for_each(|dv| *dv *= 1.1);
    };
    assert!(!verdict(parsed::<Attend>(flags), Shortcuts::default(), |_| (), blur).passed());
}

/// A sound GPU left this in one element of a dq that is zero. It is the rounding of o, times a large key.
#[test]
fn rounding_that_is_left_alone_may_have_a_long_tail() {
    let flags = "--batch 2 --heads 3 --kv-heads 1 --seq-len 160 --head-dim 8 --mask bottom-right \
        --window 1 --dropout 0.25 --dtype f16 --op backward";
    let off_by = |error: f64| {
        let run = |trial: &Trial| {
            let mut outputs = trial.compute(Precision::Working)?;
            let is_usual = trial.inputs["v"].iter().any(|value| value.fract() != 0.0);
            each(&mut outputs, "dq").take(is_usual.into()).for_each(|dq| *dq = error);
            Ok(outputs)
        };
        checker(parsed::<Attend>(flags)).check_on_host(Shortcuts::default(), run)
    };
    assert!(off_by(8.3e-3).unwrap_err().to_string().starts_with("no check of d"));
    assert!(!off_by(3e-2).unwrap().passed());
}

/// Two samples that lie close together have a large inv_std, and nearly all of their dx cancels.
#[test]
fn a_norm_of_few_samples_may_lose_what_its_terms_round_away() {
    let norm =
        |input| parsed::<Normalisation>(&format!("--kind batch --input {input} --dtype f32"));
    for input in ["1,24,2", "1,32,4,1", "1,4096,2", "3,500,1"] {
        let is_passed = |share: f64| {
            let checker = checker(norm(input));
            let run = |trial: &Trial| {
                let mut outputs = trial.compute(Precision::Working)?;
                let (inv_std, scale) = (outputs["inv_std"].clone(), &trial.inputs["scale"]);
                let pixels = input.split(',').nth(2).unwrap().parse::<usize>().unwrap();
                for (at, (dx, dy)) in
                    each(&mut outputs, "dx").zip(trial.inputs["dy"].iter()).enumerate()
                {
                    let channel = at / pixels % scale.len();
                    *dx += share * inv_std[channel] * dy * scale[channel];
                }
                Ok(outputs)
            };
            checker.check_on_host(Shortcuts::default(), run).unwrap().passed()
        };
        assert!(is_passed(9e-6) && !is_passed(5e-5), "{input}");
    }
}
