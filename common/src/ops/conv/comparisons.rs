//! Other ways to compute a lesson's result, checked and timed beside it.

use anyhow::Result;
use cudnn::{GraphBuilder, Heuristic, Sampling};

use super::fused::Fused;
use super::problem::Problem;
use crate::numbers::dtype::DType;
use crate::run::lesson::Lesson;

/// The operations of `graph` as separate plans. On a GPU, returns their µs together.
pub fn compare_unfused(
    lesson: &Lesson,
    fused: &Fused,
    graph: &GraphBuilder,
) -> Result<Option<f64>> {
    let dtype = fused.problem.dtype;
    let intermediate = if dtype.bytes() == 1 { DType::F32 } else { dtype };
    lesson.compare_chain("unfused", fused, &graph.split(intermediate.into()))
}

/// The fastest plan of another convolution. On a GPU, returns its µs.
pub fn compare_fastest(lesson: &Lesson, name: &str, problem: &Problem) -> Result<Option<f64>> {
    let micros = lesson.compare(name, problem, |lesson| {
        let graph = problem.graph().build(lesson.target())?;
        let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
        let plans = lesson.record(&graph, lesson.filter().build_all(&configs))?;
        let Some(bench) = lesson.bench()? else { return Ok(None) };
        let packs = bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle()))?;
        let ranking = cudnn::find(bench.handle(), &packs, Sampling::Race)?;
        bench.time(&bench.winner(&packs, &ranking)?).map(Some)
    })?;
    Ok(micros.flatten())
}
