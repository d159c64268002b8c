//! Fuse four operations into one kernel: y = relu(alpha·conv(x, w) + alpha2·z + b).
//!
//! The three tensors between the operations are virtual: they never reach memory. The same
//! operations, run one by one, write and read each of them, and that is what fusion saves.
//! As in every lesson, `run` and `problem` are the harness: see docs/course/your-own-program.md.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, compare_unfused, require};
use common::ops::conv::Problem;
use cudnn::{Graph, Heuristic, Pointwise};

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
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f32 --layout nhwc",
        nvidia: Some(
            "--input 1,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nhwc --mode convolution",
        ),
    }
    .run(teach)
}

fn teach(&Args { alpha, alpha2 }: &Args, problem: &Problem, run: &Run) -> Result<()> {
    problem.require_fprop()?;
    for (flag, value) in [("alpha", alpha), ("alpha2", alpha2)] {
        require!((value as f32).is_finite(), "--{flag} {value} must be a finite f32");
    }

    let mut fused = Graph::builder();
    let x = fused.tensor("x", problem.x());
    let w = fused.tensor("w", problem.w());
    let z = fused.tensor("z", problem.y());
    // b has one value for each of y's K channels, as 1×K×1×1. A dimension of size 1 is broadcast.
    let b = fused.tensor("b", problem.channels());

    // A result stays virtual, in f32, unless `output` gives it memory.
    let conv = fused.conv_fprop(x, w, problem.conv());
    let sum = fused.pointwise(Pointwise::ScaledAdd { alpha, alpha2 }, &[conv, z]);
    let biased = fused.pointwise(Pointwise::Add, &[sum, b]);
    let y = fused.pointwise(Pointwise::Relu, &[biased]);
    fused.output("y", y);

    // From here on a fused graph is like any other: one list of configs, one plan, one launch.
    let Some(target) = run.target([&fused]) else { return Ok(()) };
    let graph = fused.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    // `build_first` stops at the first config that gives a plan.
    let plans = run.verify(&graph, run.filter().build_first(&configs))?;

    let mut micros = None;
    if let Some(handle) = run.gpu() {
        // Only the tensors with memory are bound. The virtual ones need none.
        let buffers = [
            (x, run.input("x")?),
            (w, run.input("w")?),
            (z, run.input("z")?),
            (b, run.input("b")?),
            (y, handle.gpu().alloc(graph.bytes(y)?)?),
        ];
        let workspace = handle.gpu().alloc(plans[0].workspace_bytes() as usize)?;
        let pack = plans[0].bind(buffers, &workspace)?;
        pack.execute(handle)?;
        // `expect` checks y, and then times the pack.
        micros = Some(run.expect([&pack])?);
    }

    // This splits the graph into one for each operation, gives the virtual tensors memory, and times that.
    compare_unfused(run, problem, &fused, micros)
}
