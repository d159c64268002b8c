//! From a graph to a running kernel: ask cuDNN's heuristics for plans, time them, keep the winner.
//!
//! Run it twice: the second run finds the winner in the plan cache and skips the search.
//! Try `--layout nchw`: the workspace grows, because cuDNN transposes around a channels-last kernel.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use common::output::{duration, timed};
use common::{ConvLesson, Harness, Op, Problem, say};
use cudnn::{Candidates, Graph, Heuristic, Lookup, Miss, Plan, PlanCache, Search};

/// Ask cuDNN's heuristics for plans, check and time them, and cache the winner.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_heuristics
  run_from_heuristics --op wgrad --dtype f32 --heuristic b --no-cache
  run_from_heuristics --input 1,16,64,64 --filter 32,4,3,3 --pad 1 --device a100")]
struct Args {
    /// a, b or fallback
    #[arg(long, default_value = "a", value_name = "MODE")]
    heuristic: Heuristic,
    /// The plan cache [default: plans.json in the user's cache folder]
    #[arg(long, value_name = "FILE")]
    cache: Option<PathBuf>,
    /// Read and write no cache file
    #[arg(long, conflicts_with_all = ["cache", "expect_in_cache"])]
    no_cache: bool,
    /// Fail if the first look-up misses
    #[arg(long)]
    expect_in_cache: bool,
}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(lesson)
}

fn lesson(args: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    // A graph says what to compute. It names no kernel and holds no memory.
    let mut graph = Graph::builder();
    let [first, second, result] = problem.op.tensors();
    let a = graph.tensor(first, problem.storage(first).spec());
    let b = graph.tensor(second, problem.storage(second).spec());
    let c = match problem.op {
        Op::Fprop => graph.conv_fprop(a, b, problem.conv()),
        Op::Dgrad => graph.conv_dgrad(a, b, problem.conv(), problem.x().dims()),
        Op::Wgrad => graph.conv_wgrad(a, b, problem.conv(), problem.w().dims()),
    };
    let graph = graph.output(result, c).build(harness.target())?;

    // A search is slow, so its winner is kept under the graph, the filters, the GPU and cuDNN's version.
    let file =
        args.cache.clone().or_else(common::harness::plan_cache_file).filter(|_| !args.no_cache);
    let mut cache = file.map_or_else(PlanCache::in_memory, PlanCache::at);
    let (search, filter) = (Search::Heuristic(args.heuristic), harness.filter());

    let (found, mut first_cost) = timed(|| cache.lookup(&graph, search, filter));
    let outcome = if matches!(found, Lookup::Hit(_)) { "hit" } else { "miss" };
    harness.update(|report| report.cache = Some(outcome.into()));
    if let Lookup::Miss(why) = found {
        ensure!(!args.expect_in_cache, "--expect-in-cache, but the look-up missed: {why}");
        if !matches!(why, Miss::Absent) {
            harness.warn(&why);
        }
        let (winner, search_cost) = timed(|| search_for_plan(&graph, args.heuristic, harness));
        first_cost += search_cost;
        match cache.store(&winner?, search, filter) {
            Err(error) if !matches!(why, Miss::Unreadable(_)) => harness.warn(error),
            _ => {}
        }
    }

    // This is what each later call in a real program pays.
    let (found, second_cost) = timed(|| cache.lookup(&graph, search, filter));
    let Lookup::Hit(plan) = found else { bail!("the cache lost the plan that it was given") };
    harness.record(&graph, Candidates::from_iter([plan.clone()]))?;
    harness.choose(&plan);
    say!(
        "cache    first look-up: {outcome}, {}; second: hit, {}",
        duration(first_cost),
        duration(second_cost)
    );
    harness.detail("lookup_us", [first_cost, second_cost].map(|cost| cost.as_secs_f64() * 1e6));

    // Memory comes last: a variant pack ties each tensor to a buffer.
    harness.on_gpu(|gpu| {
        let workspace = gpu.workspace(plan.workspace_bytes())?;
        let buffers = [(a, gpu.buffer(first)?), (b, gpu.buffer(second)?), (c, gpu.buffer(result)?)];
        let pack = plan.bind(buffers, &workspace)?;
        // `execute` only queues the kernels. The check waits for them.
        gpu.verify(&pack, || pack.execute(gpu.handle()))
    })?;
    Ok(())
}

fn search_for_plan(graph: &Graph, mode: Heuristic, harness: &Harness) -> Result<Plan> {
    // Heuristics rank engine configs without running any. The fallback list is slow but broad.
    let (configs, asking) = timed(|| graph.heuristics(&[mode, Heuristic::Fallback]));
    let configs = configs?;

    // Building a config gives a plan, with its kernels and its workspace size. Some fail to build.
    let (candidates, building) = timed(|| harness.filter().build_all(&configs));
    let plans = harness.record(graph, candidates)?;
    say!(
        "search   {} configs in {}; {} plans built in {}",
        configs.len(),
        duration(asking),
        plans.len(),
        duration(building)
    );

    // The ranking is a guess, so measure. A profile cannot, and takes the first plan.
    let fastest = harness.on_gpu(|gpu| Ok(gpu.fastest(&plans)?.plan().clone()))?;
    Ok(fastest.unwrap_or_else(|| plans[0].clone()))
}
