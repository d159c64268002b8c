//! Autotune a fused graph under a memory budget: relu(conv(x, w) + 0.5·z + b), with at most 10 MiB
//! of workspace.
//!
//! Workspace is scratch memory that a plan asks for. Try `--max-workspace 0` and `--max-workspace 1GiB`
//! to see what it buys.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use common::harness::plan_table::short;
use common::output::{bytes, table};
use common::{ConvLesson, Fused, Harness, say};
use cudnn::{Candidate, Graph, Heuristic, Pointwise, Rejection, Sampling};

const DEFAULT_LIMIT: u64 = 10 << 20;
const ALPHA2: f64 = 0.5;

/// Autotune a fused graph under a workspace limit, which is 10 MiB unless --max-workspace is given.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_conv_add_bias_activation_with_cudnn_find
  run_conv_add_bias_activation_with_cudnn_find --max-workspace 0 --all")]
struct Args {
    /// once, median-of-three or until-stable
    #[arg(long, default_value = "median-of-three")]
    sampling: Sampling,
}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,64,56,56 --filter 96,64,3,3 --pad 1 --dtype f16 --layout nchw",
        nvidia: Some(
            "--input 1,32,4,4 --filter 32,32,1,1 --dtype f16 --layout nhwc --mode convolution",
        ),
    }
    .run_on(|_, problem| Ok(Fused::residual_bias_relu(problem, 1.0, ALPHA2)?), lesson)
}

fn lesson(args: &Args, fused: &Fused, harness: &Harness) -> Result<()> {
    let problem = &fused.problem;
    let mut graph = Graph::builder();
    let [x, w, z, b] = [
        ("x", problem.x()),
        ("w", problem.w()),
        ("z", problem.y()),
        ("b", fused.per_channel().spec()),
    ]
    .map(|(name, spec)| graph.tensor(name, spec));
    let t = graph.conv_fprop(x, w, problem.conv());
    let t = graph.pointwise(Pointwise::ScaledAdd { alpha: 1.0, alpha2: ALPHA2 }, &[t, z]);
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    let graph = graph.output("y", y).build(harness.target())?;

    // A config does not know its workspace. Only the built plan does, so the limit applies last.
    let limit = harness.filter().workspace_limit().unwrap_or(DEFAULT_LIMIT);
    let filter = harness.filter().clone().max_workspace(limit);
    let candidates = filter.build_all(&graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?);

    let excluded = candidates.0.iter().filter_map(|Candidate { tag, plan, .. }| match plan {
        Err(Rejection::Workspace { needed, .. }) => Some([short(tag), bytes(*needed)]),
        _ => None,
    });
    let excluded: Vec<_> = excluded.collect();
    say!(
        "limit    {} of workspace excludes {} of {} plans",
        bytes(limit),
        excluded.len(),
        candidates.0.len()
    );
    if !excluded.is_empty() {
        table(&["excluded", ">needs"], excluded);
    }
    let plans = harness.record(&graph, candidates)?;

    harness.on_gpu(|gpu| {
        let packs = gpu.check_all(gpu.bind_all(&plans)?)?;
        let ranking = cudnn::find(gpu.handle(), &packs, args.sampling)?;
        gpu.record_times(&ranking);
        let winner = &packs[ranking.first().context("find timed no plan")?.index];
        gpu.verify(winner, || winner.execute(gpu.handle()))
    })?;
    Ok(())
}
