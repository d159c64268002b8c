//! Autotune a fused graph under a memory budget: relu(conv(x, w) + 0.5·z + b), with at most 10 MiB
//! of workspace.
//!
//! Workspace is scratch memory that a plan asks for. Try `--max-workspace 0` and `--max-workspace 1GiB`
//! to see what it buys.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, bytes, say};
use common::ops::conv::Problem;
use cudnn::{Buffers, Candidate, Graph, GraphBuilder, Heuristic, Pointwise, Rejection, Sampling};
use itertools::Itertools;

const DEFAULT_LIMIT: u64 = 10 << 20;
const ALPHA2: f64 = 0.5;

/// Autotune a fused graph under a workspace limit, which is 10 MiB unless --max-workspace is given.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_conv_add_bias_activation_with_cudnn_find
  run_conv_add_bias_activation_with_cudnn_find --max-workspace 0 --all")]
struct Args {
    /// once, median-of-three, until-stable or race
    #[arg(long, default_value = "median-of-three")]
    sampling: Sampling,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,64,56,56 --filter 96,64,3,3 --pad 1 --dtype f16 --layout nchw",
        nvidia: Some(
            "--input 1,32,4,4 --filter 32,32,1,1 --dtype f16 --layout nhwc --mode convolution",
        ),
    }
    .run(teach)
}

fn describe(problem: &Problem) -> GraphBuilder {
    let mut graph = Graph::builder();
    let [x, w, z, b] =
        [("x", problem.x()), ("w", problem.w()), ("z", problem.y()), ("b", problem.channels())]
            .map(|(name, spec)| graph.tensor(name, spec));
    let t = graph.conv_fprop(x, w, problem.conv());
    let t = graph.pointwise(Pointwise::ScaledAdd { alpha: 1.0, alpha2: ALPHA2 }, &[t, z]);
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    graph.output("y", y);
    graph
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    problem.require_fprop()?;
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;

    // A plan says how much workspace it needs, and the filter drops those that need more.
    let limit = run.filter().workspace_limit().unwrap_or(DEFAULT_LIMIT);
    let filter = run.filter().clone().max_workspace(limit);
    let candidates = filter.build_all(&graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?);

    let excluded = candidates.0.iter().filter_map(|Candidate { tag, plan, .. }| match plan {
        Err(Rejection::Workspace { needed, .. }) => Some((tag.engine, *needed)),
        _ => None,
    });
    let excluded: Vec<_> = excluded.collect();
    say!(
        "limit    {} of workspace excludes {} of {} plans",
        bytes(limit),
        excluded.len(),
        candidates.0.len()
    );
    for (engine, needs) in excluded.into_iter().into_group_map().into_iter().sorted() {
        let least = bytes(needs.iter().copied().min().unwrap_or(0));
        say!("         {} of engine {engine}, which need at least {least}", needs.len());
    }
    let plans = run.verify(&graph, candidates)?;

    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    let fastest = &packs[run.winner(&cudnn::find(handle, &packs, args.sampling)?)?];
    fastest.execute(handle)?;
    run.expect([fastest])?;
    Ok(())
}
