//! The check itself: what it must catch, what it must pass, and the formulas behind it.

mod attention;
mod examples;
mod fold;
mod gradients;
mod on_gpu;
mod planted;
mod strides;
mod verdicts;

#[allow(dead_code)]
#[path = "../../src/bin/run_paged_attention.rs"]
mod paged_attention;
#[allow(dead_code)]
#[path = "../../src/bin/run_training_step.rs"]
mod training_step;
#[allow(dead_code)]
#[path = "../../src/bin/run_transformer_block.rs"]
mod transformer_block;

use std::sync::Arc;

use common::ops::family::Family;
use verify::{Checker, Computation, Fill, Precision, Source, Tensors, Trial};

fn checker(computation: impl Into<Arc<Computation>>) -> Checker {
    Checker::new(computation, Source { seed: 1, fill: Fill::Normal, load: None })
}

/// The problem that these flags describe.
fn parsed<F: Family>(flags: &str) -> Computation {
    F::parse(flags).unwrap().computation().unwrap()
}

/// The outputs for these inputs, rounded only at the end.
fn right(computation: &Arc<Computation>, inputs: &Tensors) -> Tensors {
    Trial::new(computation.clone(), inputs.clone()).compute(Precision::Reference).unwrap()
}

fn values<'a>(tensors: &'a mut Tensors, name: &str) -> &'a mut Vec<f64> {
    Arc::make_mut(tensors.get_mut(name).unwrap())
}

fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}
