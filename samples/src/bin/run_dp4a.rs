//! int8 in vectors of four channels, the layout of the DP4A instruction: `[N][C/4][H][W][4]`.
//!
//! Products are summed in int32, then scaled by alpha, rounded to even and saturated, so the result
//! is exact. The default has 30 channels, to show how a count that is no multiple of 4 is padded.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, int8, require};
use common::ops::conv::Problem;
use cudnn::{Buffers, DataType, Graph, GraphBuilder, Heuristic, Layout, Sampling, TensorSpec};

/// Autotune an int8×4 convolution, and check it bit for bit.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_dp4a
  run_dp4a --input 1,3,32,32 --filter 10,3,5,5 --alpha 0.01")]
struct Args {
    /// Scales the int32 sums into int8's range
    #[arg(long, default_value_t = 1.0 / 256.0, allow_negative_numbers = true)]
    alpha: f64,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 4,30,28,28 --filter 62,30,3,3 --pad 1 --dtype i8 --layout nchw4",
        nvidia: Some(
            "--input 4,64,224,224 --filter 64,64,3,3 --dtype i8 --layout nchw4 --mode convolution",
        ),
    }
    .run_on(
        |args: &Args, problem: Problem| {
            require!(
                problem.layout.lanes() == 4,
                "--layout {}: this lesson is about nchw4",
                problem.layout
            );
            int8::scaled(problem, args.alpha)
        },
        teach,
    )
}

fn describe(problem: &Problem) -> GraphBuilder {
    // Vectors must be full, so C and K are rounded up and the extra channels hold zeros. cuDNN is
    // then told INT8 with a vector count of 4, and dimension 1 and the strides count vectors.
    let vectors =
        |name| TensorSpec::new(DataType::I8, problem.spec(name).dims(), Layout::Vectors(4));
    let mut graph = Graph::builder();
    let x = graph.tensor("x", vectors("x"));
    let w = graph.tensor("w", vectors("w"));
    let y = graph.conv_fprop(x, w, problem.conv().alpha(problem.alpha));
    graph.output("y", y);
    graph
}

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    int8::print_tensors(problem);
    let graph = graph.build(target)?;
    let filter =
        run.filter().clone().max_workspace(run.filter().workspace_limit().unwrap_or(1 << 30));
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, filter.build_all(&configs))?;

    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    let fastest = &packs[run.winner(&cudnn::find(handle, &packs, Sampling::MedianOfThree)?)?];
    fastest.execute(handle)?;
    run.expect([fastest])?;
    int8::print_saturation(&run.read("y", fastest.buffer("y")?)?, run);
    Ok(())
}
