//! From a graph to a running kernel: ask cuDNN's heuristics for plans, time them, keep the winner.
//!
//! Run it twice: the second run finds the winner in the plan cache and builds and times no other.
//! Try `--layout nchw`: the workspace grows, because cuDNN transposes around a channels-last kernel.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use common::lesson::{Lesson, Sample, duration, plan_cache_file, say, timed};
use common::ops::conv::{Op, Problem};
use cudnn::{
    Candidates, EngineConfig, Graph, Heuristic, Lookup, Miss, Plan, PlanCache, Sampling, Search,
};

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
    Sample {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(teach)
}

fn teach(args: &Args, problem: &Problem, lesson: &Lesson) -> Result<()> {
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
    let graph = graph.output(result, c).build(lesson.target())?;

    // Heuristics propose engine configs, best first, without running any. The fallback list is broad.
    let (configs, asking) = timed(|| graph.heuristics(&[args.heuristic, Heuristic::Fallback]));
    let configs = configs?;
    say!("asked    for configs, and got {} in {}", configs.len(), duration(asking));

    // Choosing among them is the slow part, so a program does it once and remembers the winner.
    let plan = remembered(args, &graph, lesson, || fastest_plan(&graph, &configs, lesson))?;

    // Memory comes last: a variant pack ties each tensor to a buffer. A profile ends here.
    let (Some(plan), Some(bench)) = (plan, lesson.bench()?) else { return Ok(()) };
    let buffers =
        [(a, bench.buffer(first)?), (b, bench.buffer(second)?), (c, bench.buffer(result)?)];
    let pack = plan.bind(buffers, &bench.workspace(plan.workspace_bytes())?)?;

    // `execute` only queues the kernels. The check waits for them, and compares with the reference.
    let packs = bench.check([pack], |pack| pack.execute(bench.handle()))?;
    bench.time(&packs[0])?;
    Ok(())
}

fn fastest_plan(graph: &Graph, configs: &[EngineConfig], lesson: &Lesson) -> Result<Option<Plan>> {
    // Building a config gives a plan, with its kernels and its workspace size. Some fail to build.
    let (candidates, building) = timed(|| lesson.filter().build_all(configs));
    let plans = lesson.record(graph, candidates)?;
    say!("built    {} plans in {}", plans.len(), duration(building));

    // The heuristics' order is a guess, so measure. A profile cannot, and takes the first plan.
    let Some(bench) = lesson.bench()? else { return Ok(plans.first().cloned()) };
    let packs = bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle()))?;
    let ranking = cudnn::find(bench.handle(), &packs, Sampling::Race)?;
    Ok(Some(bench.winner(&packs, &ranking)?.plan().clone()))
}

/// The cache keeps a winner under the graph, the filters, the GPU's model and cuDNN's version.
fn remembered(
    args: &Args,
    graph: &Graph,
    lesson: &Lesson,
    choose: impl FnOnce() -> Result<Option<Plan>>,
) -> Result<Option<Plan>> {
    let file = args.cache.clone().or_else(plan_cache_file).filter(|_| !args.no_cache);
    let mut cache = file.map_or_else(PlanCache::in_memory, PlanCache::at);
    let (search, filter) = (Search::Heuristic(args.heuristic), lesson.filter());

    let (found, mut first_cost) = timed(|| cache.lookup(graph, search, filter));
    let is_hit = matches!(found, Lookup::Hit(_));
    lesson.note_cache(is_hit);
    if let Lookup::Miss(why) = found {
        ensure!(!args.expect_in_cache, "--expect-in-cache, but the look-up missed: {why}");
        if !matches!(why, Miss::Absent) {
            lesson.warn(&why);
        }
        let (winner, choosing) = timed(choose);
        let Some(winner) = winner? else { return Ok(None) };
        first_cost += choosing;
        match cache.store(&winner, search, filter) {
            Err(error) if !matches!(why, Miss::Unreadable(_)) => lesson.warn(error),
            _ => {}
        }
    }

    // This is what each later call in a real program pays.
    let (found, second_cost) = timed(|| cache.lookup(graph, search, filter));
    let Lookup::Hit(plan) = found else { bail!("the cache lost the plan that it was given") };
    let first = if is_hit { "hit" } else { "miss" };
    say!(
        "cache    first look-up: {first}, {}; second: hit, {}",
        duration(first_cost),
        duration(second_cost)
    );
    if is_hit {
        say!(
            "         An earlier run chose this plan, so the table has no other. --no-cache lists all."
        );
    }
    lesson.detail("lookup_us", [first_cost, second_cost].map(|cost| cost.as_secs_f64() * 1e6));
    Ok(lesson.record(graph, Candidates::from_iter([plan]))?.pop())
}
