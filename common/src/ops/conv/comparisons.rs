//! Other ways to compute a lesson's result, checked and timed beside it.

use anyhow::Result;
use cudnn::{GraphBuilder, Heuristic, Sampling, TensorRole};
use itertools::Itertools;

use super::fused::Fused;
use super::problem::Problem;
use super::reference::convolve;
use crate::numbers::dtype::DType;
use crate::numbers::float;
use crate::ops::workload::Precision;
use crate::report::output;
use crate::run::lesson::Lesson;
use crate::say;

const MOST_HOST_FLOPS: f64 = 2e9;
const MOST_HOST_ELEMENTS: u64 = 1 << 22;

/// The operations of `graph` as separate plans. On a GPU, returns their µs together.
pub fn compare_unfused(
    lesson: &Lesson,
    fused: &Fused,
    graph: &GraphBuilder,
) -> Result<Option<f64>> {
    let dtype = fused.problem.dtype;
    let intermediate = if dtype.bytes() == 1 { DType::F32 } else { dtype };
    let apart = graph.split(intermediate.into());
    let kept = graph.tensors().iter().filter(|tensor| tensor.role == TensorRole::Virtual);
    let elements: u64 = kept.map(|tensor| tensor.spec.dims().iter().product::<u64>()).sum();
    say!(
        "unfused  this is {} plans, which write {} of virtual tensors and read it again",
        apart.len(),
        output::bytes(elements * intermediate.bytes() as u64)
    );
    lesson.compare_chain("unfused", fused, &apart)
}

/// The relative error that `problem`'s type costs on the CPU, or TF32 if `as_tf32`.
/// It is `None` where that would keep the CPU busy for long.
pub fn rounding_error(lesson: &Lesson, problem: &Problem, as_tf32: bool) -> Result<Option<f64>> {
    if problem.flops() > MOST_HOST_FLOPS
        || problem
            .op
            .tensors()
            .iter()
            .any(|name| problem.storage(name).elements() > MOST_HOST_ELEMENTS)
    {
        return Ok(None);
    }
    let (trial, [first, second, result]) = (lesson.checker.given()?, problem.op.tensors());
    let operand = |name| {
        let round = |&value: &f64| if as_tf32 { float::to_tf32(value) } else { value };
        trial.inputs[name].iter().map(round).collect_vec()
    };
    let sums = convolve(problem, &operand(first), &operand(second), Precision::Working);
    trial.error_of(result, sums.into_iter().map(|sum| problem.dtype.round(sum))).map(Some)
}

/// The fastest plan of another convolution. On a GPU, returns its µs.
pub fn compare_fastest(lesson: &Lesson, name: &str, problem: &Problem) -> Result<Option<f64>> {
    let micros = lesson.compare(name, problem, |lesson| {
        let graph = problem.graph().build(lesson.target())?;
        let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
        let plans = lesson.record(&graph, lesson.filter().build_all(&configs))?;
        let Some(bench) = lesson.bench()? else { return Ok(None) };
        let packs = bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle()))?;
        let ranking = cudnn::rank(bench.handle(), &packs, Sampling::Race)?;
        bench.time(&bench.winner(&packs, &ranking)?).map(Some)
    })?;
    Ok(micros.flatten())
}
