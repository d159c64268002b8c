//! Write your own fusion: y = activation(conv(x, w)·scale + b), as one kernel that cuDNN compiles.
//!
//! No precompiled kernel can cover every epilogue, so building such a plan runs NVRTC for a moment.
//! With `--dtype i8` or `f8` the epilogue also converts to real values and back, at no extra pass.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{
    Activation, DType, Layout, Run, Sample, compare_unfused, duration, say, table,
};
use common::ops::conv::Problem;
use cudnn::{Buffers, DataType, Graph, GraphBuilder, Heuristic, Pointwise, Target, Tensor};
use itertools::{Itertools, iproduct};
use serde_json::json;

/// Fuse a scale, a bias and an activation onto a convolution.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_fused_epilogues --activation gelu
  run_fused_epilogues --dtype i8
  run_fused_epilogues --dtype f8 --activation swish
  run_fused_epilogues --matrix")]
struct Args {
    /// identity, relu, clamp (to -1..1), sigmoid, swish, gelu or hard-swish
    #[arg(long, default_value = "relu")]
    activation: Activation,
    /// Also show which types, layouts and activations have a plan on this GPU
    #[arg(long)]
    matrix: bool,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run(teach)
}

fn describe(problem: &Problem, activation: Activation) -> GraphBuilder {
    let (mut graph, rank) = (Graph::builder(), problem.input.len());
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w());
    let mut t = graph.conv_fprop(x, w, problem.conv());

    // An 8-bit tensor holds real values divided by a scale, and the epilogue works on the real values.
    // A scalar is passed by value when the plan runs, so changing it compiles nothing.
    let is_quantised = problem.dtype.bytes() == 1;
    if is_quantised {
        let factor = graph.scalar("dequantise", rank);
        t = graph.pointwise(Pointwise::Mul, &[t, factor]);
    }
    for (mode, name) in [(Pointwise::Mul, "scale"), (Pointwise::Add, "b")] {
        let operand = graph.tensor(name, problem.channels());
        t = graph.pointwise(mode, &[t, operand]);
    }
    t = activate(&mut graph, t, activation, rank);

    // The largest magnitude tells FP8 training which scale to use next time.
    if problem.dtype == DType::F8 {
        let amax = graph.amax(t);
        graph.output_as("amax", amax, DataType::F32);
    }
    if is_quantised {
        let factor = graph.scalar("requantise", rank);
        t = graph.pointwise(Pointwise::Mul, &[t, factor]);
    }
    graph.output("y", t);
    graph
}

fn activate(graph: &mut GraphBuilder, t: Tensor, activation: Activation, rank: usize) -> Tensor {
    match activation {
        Activation::Identity => t,
        Activation::Relu => graph.pointwise(Pointwise::Relu, &[t]),
        Activation::Clamp => graph.pointwise(Pointwise::Clamp { low: -1.0, high: 1.0 }, &[t]),
        Activation::Sigmoid => graph.pointwise(Pointwise::Sigmoid, &[t]),
        Activation::Swish => graph.pointwise(Pointwise::Swish, &[t]),
        Activation::Gelu => graph.pointwise(Pointwise::Gelu, &[t]),
        // cuDNN has no hard-swish, so it is put together: t·clamp(t + 3, 0, 6)/6.
        Activation::HardSwish => {
            let (three, sixth) = (graph.scalar("three", rank), graph.scalar("sixth", rank));
            let shifted = graph.pointwise(Pointwise::Add, &[t, three]);
            let gate = graph.pointwise(Pointwise::Clamp { low: 0.0, high: 6.0 }, &[shifted]);
            let gated = graph.pointwise(Pointwise::Mul, &[t, gate]);
            graph.pointwise(Pointwise::Mul, &[gated, sixth])
        }
    }
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    problem.require_fprop()?;
    let (dequantise, requantise) =
        if problem.dtype == DType::I8 { (1.0 / 64.0, 32.0) } else { (0.5, 16.0) };
    for (scalar, value) in [
        ("dequantise", dequantise),
        ("requantise", requantise),
        ("three", 3.0),
        ("sixth", 1.0 / 6.0),
    ] {
        run.set(scalar, value);
    }
    let fused = describe(problem, args.activation);
    let Some(target) = run.target([&fused]) else { return Ok(()) };
    if args.matrix {
        print_matrix(problem, run)?;
    }

    let graph = fused.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_first(&configs))?;
    if let Some(plan) = plans.first() {
        let how =
            if plan.notes().compiles_at_run_time() { "compiled" } else { "precompiled, and built" };
        say!("plan     {how} in {}, which a program pays once", duration(plan.build_time()));
    }

    let mut micros = None;
    if let Some(handle) = run.gpu() {
        // The inputs have a buffer for each tensor, and a number for each scalar.
        let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
        packs[0].execute(handle)?;
        micros = Some(run.expect(&packs)?);
    }
    compare_unfused(run, problem, &fused, micros)
}

/// On a GPU this compiles each cell, on all cores. On a device profile it takes cuDNN's word.
fn print_matrix(problem: &Problem, run: &Run) -> Result<()> {
    let filter = run.filter();
    let cell = |target: &Target, &(dtype, layout, activation): &(DType, Layout, Activation)| {
        let changed = problem.with(|p| (p.dtype, p.layout) = (dtype, layout))?;
        let configs = match describe(&changed, activation).build(target) {
            Err(error) if error.is_not_supported() => Vec::new(),
            graph => graph?.heuristics(&[Heuristic::A, Heuristic::Fallback])?,
        };
        let supported =
            if filter.build_first(&configs).first_accepted().is_some() { "yes" } else { "no" };
        anyhow::Ok((dtype, layout, activation, supported))
    };
    let types = DType::OPERANDS.into_iter().filter(|&dtype| dtype != DType::F64);
    let cases = iproduct!(types, [Layout::Nhwc, Layout::Nchw], Activation::ALL.iter().copied())
        .collect_vec();
    let cores = std::thread::available_parallelism()?.get();
    let cells: Vec<_> = run.device().on_threads(cores, &cases, cell)?.into_iter().try_collect()?;

    let names = Activation::ALL.iter().map(ToString::to_string).collect_vec();
    let headings =
        ["type", "layout"].into_iter().chain(names.iter().map(String::as_str)).collect_vec();
    let rows = cells.chunks(names.len()).map(|row| {
        [row[0].0.to_string(), row[0].1.to_string()]
            .into_iter()
            .chain(row.iter().map(|cell| cell.3.to_owned()))
    });
    table(&headings, rows);
    let as_json = |(dtype, layout, activation, supported): &_| json!({"dtype": dtype, "layout": layout, "activation": activation, "supported": supported});
    run.note("matrix", cells.iter().map(as_json).collect_vec());
    Ok(())
}
