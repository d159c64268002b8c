//! int8 in vectors of 32 channels, with the filter reordered for the IMMA tensor-core instruction.
//!
//! Turing and Ampere have fast kernels for this layout. Hopper does not, and runs plain int8 NHWC on
//! its tensor cores instead. So the lesson times both, and says which to use on this GPU.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::harness::int8;
use common::{ConvLesson, Harness, Layout, Problem, require, say};
use cudnn::{Graph, Heuristic};

/// Run an int8×32 convolution with a reordered filter, and time it against int8 NHWC.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_imma
  run_imma --device a100 --input 1,40,14,14 --filter 50,40,3,3")]
struct Args {
    /// Scales the int32 sums into int8's range
    #[arg(long, default_value_t = 1.0 / 256.0, allow_negative_numbers = true)]
    alpha: f64,
}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 4,60,14,14 --filter 60,60,3,3 --pad 1 --dtype i8 --layout nchw32",
        nvidia: Some(
            "--input 7,64,21,21 --filter 32,64,3,3 --dtype i8 --layout nchw32 --mode convolution",
        ),
    }
    .run_on(
        |args: &Args, problem| {
            require!(
                problem.layout == Layout::Nchw32,
                "--layout {}: this lesson is about nchw32",
                problem.layout
            );
            int8::scaled(problem, args.alpha)
        },
        lesson,
    )
}

fn lesson(_: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    int8::print_tensors(problem);

    // `reordered` is a promise about the filter's bytes. cuDNN cannot tell if it is broken.
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w().reordered());
    let y = graph.conv_fprop(x, w, problem.conv());
    let graph = graph.output("y", y).build(harness.target())?;

    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = harness.record(&graph, harness.filter().build_all(&configs))?;

    let vectors = harness.on_gpu(|gpu| {
        // A program reorders its weights once, when it loads them.
        let filter = gpu.buffer("w")?;
        filter.copy_from(&cudnn::reorder_int8x32_filter(gpu.handle(), &problem.w(), &filter)?)?;
        let winner = gpu.fastest(&plans)?;
        let micros = gpu.verify(&winner, || winner.execute(gpu.handle()))?;
        int8::print_saturation(gpu)?;
        Ok(micros)
    })?;

    // Tensor cores read 16 int8 channels at a time, so NHWC gets its channels padded too.
    let nhwc =
        problem.with(|problem| problem.layout = Layout::Nhwc)?.with_channels_padded_to(16)?;
    let channels_last =
        harness.compare_with("int8 nhwc", nhwc.clone(), |harness| harness.run_fastest(&nhwc))?;

    if let Some((vectors, channels_last)) = vectors.zip(channels_last.flatten()) {
        let (better, gain) = match vectors < channels_last {
            true => (Layout::Nchw32, channels_last / vectors),
            false => (Layout::Nhwc, vectors / channels_last),
        };
        say!(
            "time     nchw32 {vectors:.1} µs, nhwc {channels_last:.1} µs: on this GPU use {better}, which is {gain:.1}× as fast"
        );
        harness.detail("use_layout", better);
    }
    Ok(())
}
