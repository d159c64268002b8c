//! Fuse four operations into one kernel: y = relu(alpha·conv(x, w) + alpha2·z + b).
//!
//! The three tensors between the operations are virtual: they never reach memory. The same
//! operations, run one by one, write and read each of them, and that is what fusion saves.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::{ConvLesson, Fused, Harness, say};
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
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f32 --layout nhwc",
        nvidia: Some(
            "--input 1,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nhwc --mode convolution",
        ),
    }
    .run_on(
        |args: &Args, problem| Ok(Fused::residual_bias_relu(problem, args.alpha, args.alpha2)?),
        lesson,
    )
}

fn lesson(&Args { alpha, alpha2 }: &Args, fused: &Fused, harness: &Harness) -> Result<()> {
    let problem = &fused.problem;
    let mut builder = Graph::builder();
    let x = builder.tensor("x", problem.x());
    let w = builder.tensor("w", problem.w());
    let z = builder.tensor("z", problem.y());
    // b is 1×K×1×1. A dimension of size 1 is broadcast.
    let b = builder.tensor("b", fused.per_channel().spec());

    // A result stays virtual, in f32, unless `output` gives it memory.
    let conv = builder.conv_fprop(x, w, problem.conv());
    let sum = builder.pointwise(Pointwise::ScaledAdd { alpha, alpha2 }, &[conv, z]);
    let biased = builder.pointwise(Pointwise::Add, &[sum, b]);
    let y = builder.pointwise(Pointwise::Relu, &[biased]);
    let graph = builder.output("y", y).build(harness.target())?;

    // From here on a fused graph is like any other: one list of configs, one plan, one launch.
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plan = harness.record(&graph, harness.filter().build_first(&configs))?.remove(0);

    let together = harness.on_gpu(|gpu| {
        let buffers = [
            (x, gpu.buffer("x")?),
            (w, gpu.buffer("w")?),
            (z, gpu.buffer("z")?),
            (b, gpu.buffer("b")?),
            (y, gpu.buffer("y")?),
        ];
        let pack = plan.bind(buffers, &gpu.workspace(plan.workspace_bytes())?)?;
        gpu.verify(&pack, || pack.execute(gpu.handle()))
    })?;

    // This builds one graph for each operation, and gives the virtual tensors memory.
    let apart = harness.compare_unfused(&builder, problem.dtype)?;
    if let Some((together, apart)) = together.zip(apart) {
        say!(
            "time     fused {together:.1} µs, unfused {apart:.1} µs: {:.2}× the speed",
            apart / together
        );
    }
    Ok(())
}
