//! Rotary position embedding (RoPE), which tells attention where each token stands.
//!
//! cuDNN needs no operation for it: a matmul and three pointwise operations make it in one kernel.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample};
use common::ops::attention::Rope;
use cudnn::Pointwise::{Add, Mul};
use cudnn::{Buffers, Graph, Heuristic};

/// Turn each pair of a head's channels by an angle that grows with the token's position.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_rope
  run_rope --heads 32 --seq-len 4096 --head-dim 128")]
struct Args {}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn teach(_: &Args, problem: &Rope, run: &Run) -> Result<()> {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.heads());
    // A turn by some angle is x·cos + (x turned by a quarter)·sin. A quarter turn swaps the two
    // halves of a head and negates one. No pointwise operation moves values, but a matmul does.
    let quarter_turn = graph.tensor("quarter_turn", problem.quarter_turn());
    let turned = graph.matmul(x, quarter_turn);

    // The tables have a batch of 1, so every head of every sequence shares them.
    let [cos, sin] = ["cos", "sin"].map(|name| graph.tensor(name, problem.angles()));
    let parts = [graph.pointwise(Mul, &[turned, sin]), graph.pointwise(Mul, &[x, cos])];
    let y = graph.pointwise(Add, &parts);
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
