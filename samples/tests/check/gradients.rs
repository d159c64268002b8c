//! Each formula's gradients against finite differences of its own forward pass.

use std::sync::Arc;

use common::ops::attention::Attend;
use common::ops::causal::{BackToBack, Causal};
use common::ops::norm::Normalisation;
use common::ops::pooling::Pooled;
use common::ops::problem::by_name;
use verify::{Computation, Precision, Tensors, Trial};

use crate::{checker, examples, parsed, values};

/// Tests each (input, gradient) pair against central differences of `loss(inputs, outputs)`.
fn assert_gradients(
    computation: Computation,
    pairs: &[(&str, &str)],
    loss: impl Fn(&Tensors, &Trial) -> f64,
) {
    let computation = Arc::new(computation);
    let given = checker(computation.clone()).given().unwrap().clone();
    for (input, gradient) in pairs {
        for (index, expected) in given.expected(gradient).unwrap().iter().enumerate() {
            let [above, below] = [1e-6, -1e-6].map(|step| {
                let mut moved = given.inputs.clone();
                values(&mut moved, input)[index] += step;
                loss(&moved, &Trial::new(computation.clone(), moved.clone()))
            });
            let expected = defined(*expected);
            let slope = (above - below) / 2e-6;
            assert!(
                (slope - expected).abs() < 1e-6 * (1.0 + expected.abs()),
                "{}: {gradient}[{index}] is {expected}, against {slope}",
                computation.hints.label
            );
        }
    }
}

/// Padding has no value, and counts for nothing.
fn defined(value: f64) -> f64 {
    if value.is_nan() { 0.0 } else { value }
}

/// The loss whose gradient at `output` is the input `weights`.
fn weighted(output: &'static str, weights: &'static str) -> impl Fn(&Tensors, &Trial) -> f64 {
    move |inputs, trial| {
        trial
            .expected(output)
            .unwrap()
            .iter()
            .zip(inputs[weights].iter())
            .map(|(a, b)| defined(*a) * b)
            .sum()
    }
}

#[test]
fn of_the_training_step() {
    let network = examples::training("--input 2,2,5,4 --filter 3,2,2,2 --dtype f64").unwrap();
    let scale = network.hints.constants["loss_scale"];
    let loss = |_: &Tensors, trial: &Trial| {
        trial.expected("dy").unwrap().iter().map(|dy| dy * dy).sum::<f64>() / scale / 2.0
    };
    assert_gradients(network, &[("w1", "dw1"), ("w2", "dw2")], loss);
}

#[test]
fn of_causal_conv1d_and_the_back_to_back_block() {
    let sequence = "--batch 2 --dim 3 --seq-len 5 --dtype f32";
    for (width, activation) in [(3, "identity"), (4, "silu"), (7, "silu")] {
        let flags = format!("{sequence} --width {width} --activation {activation}");
        let pairs = [("x", "dx"), ("w", "dw"), ("b", "db")];
        assert_gradients(parsed::<Causal>(&flags), &pairs, weighted("y", "dy"));

        let flags = format!("{sequence} --proj-width 2 --mixer-width {width}");
        let pairs =
            [("x", "dx"), ("w_proj", "dw_proj"), ("w_mixer", "dw_mixer"), ("skip", "dskip")];
        assert_gradients(parsed::<BackToBack>(&flags), &pairs, weighted("y_gated", "dy"));
    }
}

#[test]
fn the_last_causal_tap_meets_the_present() {
    let flags = "--batch 1 --dim 1 --seq-len 3 --dtype f32 --width 2 --activation identity";
    let inputs = [
        ("x", vec![1.0, 2.0, 3.0]),
        ("w", vec![10.0, 1.0]),
        ("b", vec![0.5]),
        ("dy", vec![0.0; 3]),
    ];
    for precision in [Precision::Reference, Precision::Working] {
        let outputs =
            Trial::new(parsed::<Causal>(flags), by_name(inputs.clone())).compute(precision);
        assert_eq!(*outputs.unwrap()["y"], [1.5, 12.5, 23.5]);
    }
}

#[test]
fn of_the_norms() {
    for kind in ["layer", "rms", "batch", "instance", "adaptive"] {
        let norm = parsed::<Normalisation>(&format!("--kind {kind} --input 2,3,5 --dtype f32"));
        let pairs = [("x", "dx"), ("scale", "dscale"), ("bias", "dbias")];
        assert_gradients(norm, &pairs[..if kind == "rms" { 2 } else { 3 }], weighted("y", "dy"));
    }
}

#[test]
fn of_pooling() {
    for (kind, input) in itertools::iproduct!(["max", "avg"], ["1,2,5,6", "1,1,3,4,5"]) {
        let flags =
            format!("--kind {kind} --input {input} --window 3 --stride 2 --pad 1 --dtype f32");
        assert_gradients(parsed::<Pooled>(&flags), &[("x", "dx")], weighted("y", "dy"));
    }
}

#[test]
fn of_attention() {
    for options in [
        "--seq-len 3 --kv-len 5",
        "--seq-len 5 --kv-len 3 --mask bottom-right --window 2",
        "--lengths 4,0,2 --alibi",
        "--seq-len 4 --softcap 0.7 --value-dim 2 --bias-shape 2,1,1",
        "--lengths 3,1 --mask causal --sinks",
        "--seq-len 4 --dropout 0.4",
    ] {
        let flags = format!("--op backward --heads 2 --kv-heads 1 --head-dim 3 --bias {options}");
        let pairs = [("q", "dq"), ("k", "dk"), ("bias", "dbias"), ("v", "dv"), ("sinks", "dsinks")];
        // The host draws its dropout mask from v, which must then stay as it is.
        let count = if options.contains("dropout") {
            3
        } else {
            4 + usize::from(options.contains("sinks"))
        };
        assert_gradients(parsed::<Attend>(&flags), &pairs[..count], weighted("o", "do"));
    }
}
