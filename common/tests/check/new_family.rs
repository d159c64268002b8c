//! A workload with each kind of tensor that the interface offers beyond a convolution's.

use std::sync::Arc;

use common::check::bounds::Shortcuts;
use common::check::trial::Trial;
use common::numbers::dims::{Layout, Storage};
use common::numbers::dtype::DType;
use common::ops::tensor::{Accuracy, Draw, Exactness, TensorDef, Tensors};
use common::ops::workload::{Precision, Scale, Work, Workload};

use crate::checker;

/// Moves each row's running deviation towards that of its first `lengths` elements.
struct RunningDeviation;

fn means(inputs: &Tensors, of: impl Fn(usize, f64) -> f64) -> Vec<f64> {
    let rows = inputs["x"].chunks(8).zip(&inputs["lengths"]).enumerate();
    rows.map(|(row, (x, &n))| x[..n as usize].iter().map(|&x| of(row, x)).sum::<f64>() / n)
        .collect()
}

impl Workload for RunningDeviation {
    fn flags(&self) -> String {
        String::new()
    }

    fn json(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let rows = |dtype, length| Storage::new(dtype, Layout::Nchw, &[3, length]);
        let accuracy = Accuracy::new(8, DType::F32, Exactness::Never);
        vec![
            TensorDef::input("x", rows(DType::F32, 8), Draw::Normal(1.0), None),
            TensorDef::input("lengths", rows(DType::I32, 1), Draw::Given(vec![8.0, 3.0]), None),
            TensorDef::input("mean", rows(DType::F32, 1), Draw::Derived, None),
            TensorDef::input("running", rows(DType::F32, 1), Draw::Positive(1.0), None)
                .updated(accuracy),
            TensorDef::output("variance", rows(DType::F32, 1), accuracy),
        ]
    }

    fn work(&self) -> Work {
        Work::Bytes(96.0)
    }

    fn derive(&self, inputs: &mut Tensors, _: bool) {
        inputs.insert("mean", means(inputs, |_, x| x));
    }

    fn compute(&self, inputs: &Tensors, _: Precision) -> Tensors {
        let variance = means(inputs, |row, x| (x - inputs["mean"][row]).powi(2));
        let moved = inputs["running"].iter().zip(&variance);
        let running = moved.map(|(old, new)| (0.9 * old * old + 0.1 * new).sqrt()).collect();
        [("running", running), ("variance", variance)].into()
    }

    fn scale(&self, _: &Tensors, _: &str) -> Scale {
        Scale::default()
    }
}

#[test]
fn inputs_are_drawn_as_declared_and_an_update_in_place_is_checked() {
    let checker = checker(Arc::new(RunningDeviation));
    let inputs = &checker.given().unwrap().inputs;
    assert_eq!(inputs["lengths"], [8.0, 3.0, 8.0]);
    assert!(inputs["running"].iter().all(|value| (0.5..1.5).contains(value)));
    assert_eq!(inputs["mean"][1], DType::F32.round(inputs["x"][8..11].iter().sum::<f64>() / 3.0));

    let right = |trial: &Trial| trial.compute(Precision::Reference);
    assert!(checker.check_on_host(Shortcuts::default(), right).unwrap().passed());
    let not_updated = |trial: &Trial| {
        let mut outputs = right(trial);
        outputs.insert("running", trial.inputs["running"].clone());
        outputs
    };
    assert!(!checker.check_on_host(Shortcuts::default(), not_updated).unwrap().passed());
}
