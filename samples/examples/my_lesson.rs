//! A convolution, a bias and a leaky ReLU in one kernel. Copy this file to start a sample of your own.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample};
use common::ops::conv::Problem;
use cudnn::{Buffers, Graph, Heuristic, Pointwise};

/// Fuse a bias and a leaky ReLU onto a convolution.
#[derive(Parser)]
#[command(after_help = "Examples:\n  my_lesson --dtype bf16")]
struct Args {}

fn main() -> ExitCode {
    let default = "--input 8,32,28,28 --filter 64,32,3,3 --pad 1";
    Sample { name: env!("CARGO_CRATE_NAME"), default, nvidia: None }.run(teach)
}

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    // Change the graph as you like. It is its own reference, so nothing else needs to change.
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w());
    let b = graph.tensor("b", problem.channels());
    let t = graph.conv_fprop(x, w, problem.conv());
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::LeakyRelu { slope: 0.125 }, &[t]);
    graph.output("y", y);

    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_first(&configs))?;

    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}
