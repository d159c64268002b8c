//! A convolution, a bias and a leaky ReLU in one kernel. Copy this file to start a sample of your own.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Lesson, Sample};
use common::ops::conv::{Fused, Problem};
use cudnn::{Graph, GraphBuilder, Pointwise};

/// Fuse a bias and a leaky ReLU onto a convolution.
#[derive(Parser)]
#[command(after_help = "Examples:\n  my_lesson --dtype bf16")]
struct Args {}

const SLOPE: f64 = 0.125;

fn main() -> ExitCode {
    let default = "--input 8,32,28,28 --filter 64,32,3,3 --pad 1";
    Sample { name: env!("CARGO_BIN_NAME"), default, nvidia: None }.run_on(formula, describe, teach)
}

/// What the result must be: `t` is the convolution's, and `at` reads another tensor at that element.
fn formula(_: &Args, problem: Problem) -> Result<Fused> {
    let leaky = |value: f64| value.max(SLOPE * value);
    Ok(Fused::new(problem)?.per_channel("b").formula(move |t, at| leaky(t + at("b")))?)
}

/// The same for cuDNN. Tensors are matched with the formula's by name.
fn describe(fused: &Fused) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", fused.problem.x());
    let w = graph.tensor("w", fused.problem.w());
    let b = graph.tensor("b", fused.channels());
    let t = graph.conv_fprop(x, w, fused.problem.conv());
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::LeakyRelu { slope: SLOPE }, &[t]);
    graph.output("y", y);
    graph
}

fn teach(_: &Args, fused: &Fused, lesson: &Lesson) -> Result<()> {
    let plans = lesson.plan_chain(&[describe(fused)])?;
    let Some(bench) = lesson.bench()? else { return Ok(()) };
    let packs = bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle()))?;
    bench.time(&packs[0])?;
    Ok(())
}
