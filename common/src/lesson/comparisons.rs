//! Other ways to compute a lesson's result, checked and timed beside it.

use std::sync::Arc;

use anyhow::Result;
use cudnn::{DataType, GraphBuilder, Heuristic, Sampling, TensorRole};
use verify::{Precision, Trial};

use crate::numbers::float;
use crate::ops::conv::Problem;
use crate::ops::problem::by_name;
use crate::report::output;
use crate::run::Run;
use crate::say;

const MOST_HOST_FLOPS: f64 = 2e9;
const MOST_HOST_ELEMENTS: u64 = 1 << 22;

/// Runs the operations of `graph` as separate plans, and sets that against the µs that they took fused.
pub fn compare_unfused(
    run: &Run,
    problem: &Problem,
    graph: &GraphBuilder,
    fused: Option<f64>,
) -> Result<()> {
    let intermediate =
        if problem.dtype.bytes() == 1 { DataType::F32 } else { problem.dtype.into() };
    let apart = graph.split(intermediate);
    let kept = graph.tensors().iter().filter(|tensor| tensor.role == TensorRole::Virtual);
    let elements: u64 = kept.map(|tensor| tensor.spec.elements()).sum();
    say!(
        "unfused  this is {} plans, which write {} of virtual tensors and read it again",
        apart.len(),
        output::bytes(elements * intermediate.bytes())
    );
    run.compare_unfused(&apart, fused)
}

/// The relative error that `problem`'s type costs on the CPU, or TF32 if `as_tf32`.
/// It is `None` where that would keep the CPU busy for long.
pub fn rounding_error(run: &Run, problem: &Problem, as_tf32: bool) -> Result<Option<f64>> {
    let names = problem.op.tensors();
    if problem.flops() > MOST_HOST_FLOPS
        || names.iter().any(|name| problem.spec(name).elements() > MOST_HOST_ELEMENTS)
    {
        return Ok(None);
    }
    let checker = run.checker()?;
    let mut inputs = checker.given()?.inputs.clone();
    for values in inputs.values_mut().filter(|_| as_tf32) {
        Arc::make_mut(values).iter_mut().for_each(|value| *value = float::to_tf32(*value));
    }
    let computed = Trial::new(checker.computation.clone(), inputs).compute(Precision::Working)?;
    Ok(Some(checker.given()?.error_of(names[2], &computed[names[2]])?))
}

/// How many elements of the result the first element of the first operand takes part in.
pub fn reach_of_first_element(run: &Run, problem: &Problem) -> Result<usize> {
    let ([first, second, result], checker) = (problem.op.tensors(), run.checker()?);
    let [mut lone, ones] = [(first, 0.0), (second, 1.0)]
        .map(|(name, value)| vec![value; problem.sizes(name).0.iter().product::<u64>() as usize]);
    lone[0] = 1.0;
    let reached = Trial::new(checker.computation.clone(), by_name([(first, lone), (second, ones)]))
        .expected(result)?;
    Ok(reached.iter().filter(|&&sum| sum != 0.0).count())
}

/// The fastest plan of another convolution. On a GPU, returns its µs.
pub fn compare_fastest(run: &Run, name: &str, problem: &Problem) -> Result<Option<f64>> {
    let micros = run.compare(name, problem, |run| {
        let graph = problem.graph().build(run.device())?;
        let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
        let plans = run.verify(&graph, run.filter().build_all(&configs))?;
        let fastest = run
            .gpu()
            .map(|_| run.time(&[run.fastest(&run.bind_all(&plans, &[])?, Sampling::Race)?]));
        fastest.transpose()
    })?;
    Ok(micros.flatten())
}
