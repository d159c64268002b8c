//! From a graph to a running kernel: ask cuDNN's heuristics for plans, time them, keep the winner.
//!
//! Run it twice: the second run finds the winner in the plan cache and builds and times no other.
//! Try `--layout nchw`: the workspace grows, because cuDNN transposes around a channels-last kernel.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use common::lesson::{Run, Sample, duration, plan_cache_file, say, timed};
use common::ops::conv::{Op, Problem};
use cudnn::{
    Candidates, Graph, Handle, Heuristic, Lookup, Miss, Plan, PlanCache, Sampling, Search,
    VariantPack,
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
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(teach)
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    // A graph says what to compute. It names no kernel and holds no memory.
    let mut graph = Graph::builder();
    let [first, second, result] = problem.op.tensors();
    let a = graph.tensor(first, problem.spec(first));
    let b = graph.tensor(second, problem.spec(second));
    let c = match problem.op {
        Op::Fprop => graph.conv_fprop(a, b, problem.conv()),
        Op::Dgrad => graph.conv_dgrad(a, b, problem.conv(), problem.x().dims()),
        Op::Wgrad => graph.conv_wgrad(a, b, problem.conv(), problem.w().dims()),
    };
    graph.output(result, c);

    // A target is a GPU, or a profile of one. With neither, the CPU computes the graph instead.
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;

    // Heuristics propose engine configs, best first, without running any. The fallback list is broad.
    let (configs, asking) = timed(|| graph.heuristics(&[args.heuristic, Heuristic::Fallback]));
    let configs = configs?;
    say!("asked    for configs, and got {} in {}", configs.len(), duration(asking));

    // Binding ties each tensor of a plan to a buffer, and gives a variant pack that can be executed.
    let bind = |plans: &[Plan], handle: &Handle| -> Result<Vec<VariantPack>> {
        let output = handle.gpu().alloc(graph.bytes(c)?)?;
        let buffers = [(a, run.input(first)?), (b, run.input(second)?), (c, output)];
        // The workspace is a plan's scratch memory. Plans that run in turn can share one.
        let largest = plans.iter().map(Plan::workspace_bytes).max().unwrap_or(0);
        let workspace = handle.gpu().alloc(largest as usize)?;
        plans.iter().map(|plan| Ok(plan.bind(buffers.clone(), &workspace)?)).collect()
    };

    // Choosing a plan is the slow part, so a program does it once and remembers the winner.
    let plan = remembered(args, &graph, run, || {
        // Building a config gives a plan, with its kernels. Some configs fail to build.
        let (candidates, building) = timed(|| run.filter().build_all(&configs));
        say!("built    {} plans in {}", candidates.plans().len(), duration(building));
        // `verify` checks each plan against the graph, which it evaluates in f64.
        let plans = run.verify(&graph, candidates)?;

        // The heuristics' order is a guess, so measure. A profile cannot, and takes the first plan.
        let Some(handle) = run.gpu() else { return Ok(plans.first().cloned()) };
        let ranking = cudnn::find(handle, &bind(&plans, handle)?, Sampling::Race)?;
        Ok(Some(plans[run.winner(&ranking)?].clone()))
    })?;

    // `execute` only queues the kernels. `expect` waits for them, and compares their result.
    let (Some(plan), Some(handle)) = (plan, run.gpu()) else { return Ok(()) };
    let packs = bind(&[plan], handle)?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}

/// The cache keeps a winner under the graph, the filters, the GPU's model and cuDNN's version.
fn remembered(
    args: &Args,
    graph: &Graph,
    run: &Run,
    choose: impl FnOnce() -> Result<Option<Plan>>,
) -> Result<Option<Plan>> {
    let file = args.cache.clone().or_else(plan_cache_file).filter(|_| !args.no_cache);
    let mut cache = file.map_or_else(PlanCache::in_memory, PlanCache::at);
    let (search, filter) = (Search::Heuristic(args.heuristic), run.filter());

    let (found, mut first_cost) = timed(|| cache.lookup(graph, search, filter));
    let is_hit = matches!(found, Lookup::Hit(_));
    run.note_cache(is_hit);
    if let Lookup::Miss(why) = found {
        ensure!(!args.expect_in_cache, "--expect-in-cache, but the look-up missed: {why}");
        if !matches!(why, Miss::Absent) {
            run.warn(&why);
        }
        let (winner, choosing) = timed(choose);
        let Some(winner) = winner? else { return Ok(None) };
        first_cost += choosing;
        match cache.store(&winner, search, filter) {
            Err(error) if !matches!(why, Miss::Unreadable(_)) => run.warn(error),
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
    run.note("lookup_us", [first_cost, second_cost].map(|cost| cost.as_secs_f64() * 1e6));
    Ok(run.verify(graph, Candidates::from_iter([plan]))?.pop())
}
