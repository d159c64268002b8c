//! int8 in vectors of 32 channels, with the filter reordered for the IMMA tensor-core instruction.
//!
//! Turing and Ampere have fast kernels for this layout. Hopper does not, and runs plain int8 NHWC on
//! its tensor cores instead. So the lesson times both, and says which to use on this GPU.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Layout, Run, Sample, compare_fastest, int8, require, say};
use common::ops::conv::Problem;
use cudnn::{Buffers, Graph, GraphBuilder, Heuristic, Sampling};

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
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 4,60,14,14 --filter 60,60,3,3 --pad 1 --dtype i8 --layout nchw32",
        nvidia: Some(
            "--input 7,64,21,21 --filter 32,64,3,3 --dtype i8 --layout nchw32 --mode convolution",
        ),
    }
    .run_on(
        |args: &Args, problem: Problem| {
            require!(
                problem.layout == Layout::Nchw32,
                "--layout {}: this lesson is about nchw32",
                problem.layout
            );
            int8::scaled(problem, args.alpha)
        },
        teach,
    )
}

fn describe(problem: &Problem) -> GraphBuilder {
    // `reordered` is a promise about the filter's bytes. cuDNN cannot tell if it is broken.
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w().reordered());
    let y = graph.conv_fprop(x, w, problem.conv());
    graph.output("y", y);
    graph
}

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    int8::print_tensors(problem);
    let graph = graph.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_all(&configs))?;

    let mut vectors = None;
    if let Some(handle) = run.gpu() {
        // A program reorders its weights once, when it loads them.
        let w = cudnn::reorder_int8x32_filter(handle, &problem.w(), &run.input("w")?)?;
        let packs = Buffers::new([("x", run.input("x")?), ("w", w)]).bind(&plans)?;
        let fastest = &packs[run.winner(&cudnn::find(handle, &packs, Sampling::Race)?)?];
        fastest.execute(handle)?;
        vectors = Some(run.expect([fastest])?);
        int8::print_saturation(&run.read("y", fastest.buffer("y")?)?, run);
    }

    // Tensor cores read 16 int8 channels at a time, so NHWC gets its channels padded too.
    let nhwc =
        problem.with(|problem| problem.layout = Layout::Nhwc)?.with_channels_padded_to(16)?;
    if let Some((vectors, channels_last)) = vectors.zip(compare_fastest(run, "int8 nhwc", &nhwc)?) {
        let (better, gain) = match vectors < channels_last {
            true => (Layout::Nchw32, channels_last / vectors),
            false => (Layout::Nhwc, vectors / channels_last),
        };
        say!(
            "time     nchw32 {vectors:.1} µs, nhwc {channels_last:.1} µs: on this GPU use {better}, which is {gain:.1}× as fast"
        );
        run.note("use_layout", better);
    }
    Ok(())
}
