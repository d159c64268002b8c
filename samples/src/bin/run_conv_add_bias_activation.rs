//! Fuse four operations into one kernel: y = relu(alpha·conv(x, w) + alpha2·z + b).
//!
//! The three tensors between the operations are virtual: they never reach memory. The same
//! operations, run one by one, write and read each of them, and that is what fusion saves.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Lesson, Sample, say};
use common::ops::conv::{Fused, compare_unfused};
use cudnn::{Graph, GraphBuilder, Heuristic, Pointwise};

/// Fuse a convolution, a residual, a bias and a ReLU, and time that against the four apart.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_conv_add_bias_activation
  run_conv_add_bias_activation --alpha 0.25 --alpha2 1 --dtype f16")]
struct Args {
    /// The factor of the convolution
    #[arg(long, default_value_t = 1.0, allow_negative_numbers = true)]
    alpha: f64,
    /// The factor of z
    #[arg(long, default_value_t = 0.5, allow_negative_numbers = true)]
    alpha2: f64,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f32 --layout nhwc",
        nvidia: Some(
            "--input 1,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nhwc --mode convolution",
        ),
    }
    .run_on(
        |args: &Args, problem| Ok(Fused::residual_bias_relu(problem, args.alpha, args.alpha2)?),
        describe,
        teach,
    )
}

fn describe(fused: &Fused) -> GraphBuilder {
    let (problem, mut graph) = (&fused.problem, Graph::builder());
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w());
    let z = graph.tensor("z", problem.y());
    // b is 1×K×1×1. A dimension of size 1 is broadcast.
    let b = graph.tensor("b", fused.channels());

    // A result stays virtual, in f32, unless `output` gives it memory.
    let (alpha, alpha2) = (fused.value_of("alpha"), fused.value_of("alpha2"));
    let conv = graph.conv_fprop(x, w, problem.conv());
    let sum = graph.pointwise(Pointwise::ScaledAdd { alpha, alpha2 }, &[conv, z]);
    let biased = graph.pointwise(Pointwise::Add, &[sum, b]);
    let y = graph.pointwise(Pointwise::Relu, &[biased]);
    graph.output("y", y);
    graph
}

fn teach(_: &Args, fused: &Fused, lesson: &Lesson) -> Result<()> {
    // From here on a fused graph is like any other: one list of configs, one plan, one launch.
    let graph = describe(fused).build(lesson.target())?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = lesson.record(&graph, lesson.filter().build_first(&configs))?;

    let mut together = None;
    if let Some(bench) = lesson.bench()? {
        // Only the tensors with memory are bound. The virtual ones need none.
        let buffers = [
            ("x", bench.buffer("x")?),
            ("w", bench.buffer("w")?),
            ("z", bench.buffer("z")?),
            ("b", bench.buffer("b")?),
            ("y", bench.buffer("y")?),
        ];
        let pack = plans[0].bind(buffers, &bench.workspace(plans[0].workspace_bytes())?)?;
        let packs = bench.check([pack], |pack| pack.execute(bench.handle()))?;
        together = Some(bench.time(&packs[0])?);
    }

    // This builds one graph for each operation, and gives the virtual tensors memory.
    if let Some((together, apart)) = together.zip(compare_unfused(lesson, fused, &describe(fused))?)
    {
        say!(
            "time     fused {together:.1} µs, unfused {apart:.1} µs: {:.2}× the speed",
            apart / together
        );
    }
    Ok(())
}
