//! From a graph to a running kernel: ask cuDNN's heuristics for plans, time them, keep the winner.
//!
//! Run it twice: the second run finds the winner in the plan cache and builds and times no other.
//! Try `--layout nchw`: the workspace grows, because cuDNN transposes around a channels-last kernel.
//!
//! Calls on `run` and `problem` are this suite's harness, and all others are the `cudnn` crate's.
//! docs/course/your-own-program.md says what takes the harness's place in a program of your own.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use common::lesson::{Run, Sample, duration, plan_cache_file, say, timed};
use common::ops::conv::{Op, Problem};
use cudnn::{
    Candidates, Graph, Handle, Heuristic, Lookup, Miss, Plan, PlanCache, PlanFilter, Sampling,
    Search, VariantPack,
};

/// Ask cuDNN's heuristics for plans, check and time them, and cache the winner.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_heuristics
  run_from_heuristics --op wgrad --dtype f32 --heuristic b --no-cache
  run_from_heuristics --input 1,16,64,64 --filter 32,4,3,3 --pad 1 --device a100")]
struct Args {
    /// a (quick), b (slower, and meant to rank better) or fallback (broad, and unranked)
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
        // `--preset nvidia` takes this problem, which NVIDIA's sample has.
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(teach)
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    // A graph says what to compute. It names no kernel and holds no memory.
    // A tensor has a name and a spec, which is its type, sizes and strides.
    let mut graph = Graph::builder();
    let [first, second, result] = problem.op.tensors();
    let a = graph.tensor(first, problem.spec(first));
    let b = graph.tensor(second, problem.spec(second));
    let c = match problem.op {
        // The forward pass gives y from the image x and the filter w.
        Op::Fprop => graph.conv_fprop(a, b, problem.conv()),
        // Training also needs the gradient of x, from that of y and from w,
        Op::Dgrad => graph.conv_dgrad(a, b, problem.conv(), problem.x().dims()),
        // and the gradient of w, from x and from that of y.
        Op::Wgrad => graph.conv_wgrad(a, b, problem.conv(), problem.w().dims()),
    };
    graph.output(result, c);

    // A target is a GPU, or a device profile: a saved description of a GPU, which cuDNN can plan
    // for though nothing can run. With neither, the lesson ends here and the CPU evaluates the graph.
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;

    // Choosing a plan is the slow part, so a program does it once and remembers the winner.
    let plan = remembered(args, &graph, run, || choose(args, problem, &graph, run))?;

    // `execute` only queues the kernels. `expect` waits for them, and checks their result.
    let (Some(plan), Some(handle)) = (plan, run.gpu()) else { return Ok(()) };
    let packs = bind(&[plan], problem, handle, run)?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}

fn choose(args: &Args, problem: &Problem, graph: &Graph, run: &Run) -> Result<Option<Plan>> {
    // Heuristics propose engine configs, best first, without running any.
    let (configs, asking) = timed(|| graph.heuristics(&[args.heuristic, Heuristic::Fallback]));
    let configs = configs?;
    say!("asked    for configs, and got {} in {}", configs.len(), duration(asking));

    // Building a config gives a plan, with its kernels. A `PlanFilter` leaves out unwanted ones.
    let filter: &PlanFilter = run.filter();
    let (candidates, building) = timed(|| filter.build_all(&configs));
    say!("built    {} plans in {}", candidates.plans().len(), duration(building));
    // This is `candidates.plans()`, less any whose result differs from the graph's in f64.
    let plans = run.verify(graph, candidates)?;

    // The heuristics' order is a guess, so measure. Without a GPU, take the first plan.
    // `Race` times every plan briefly, and the best few for longer.
    let Some(handle) = run.gpu() else { return Ok(plans.first().cloned()) };
    let ranking = cudnn::find(handle, &bind(&plans, problem, handle, run)?, Sampling::Race)?;
    Ok(Some(plans[run.winner(&ranking)?].clone()))
}

/// Ties each tensor of a plan to a buffer, which gives a variant pack that can be executed.
fn bind(plans: &[Plan], problem: &Problem, handle: &Handle, run: &Run) -> Result<Vec<VariantPack>> {
    let [first, second, result] = problem.op.tensors();
    let output = handle.gpu().alloc(problem.spec(result).bytes() as usize)?;
    let buffers = [(first, run.input(first)?), (second, run.input(second)?), (result, output)];
    // The workspace is a plan's scratch memory. Plans that run in turn can share one.
    let largest = plans.iter().map(Plan::workspace_bytes).max().unwrap_or(0);
    let workspace = handle.gpu().alloc(largest as usize)?;
    plans.iter().map(|plan| Ok(plan.bind(buffers.clone(), &workspace)?)).collect()
}

/// The cache keeps a winner under the graph, the `PlanFilter`, the GPU's model and cuDNN's version.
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
        if winner.was_timed_on_a_busy_gpu() {
            // The cache would refuse it, since another plan may be the fastest on a quiet GPU.
            return Ok(Some(winner));
        }
        // A file that cannot be written costs only a warning. One that cannot be read has had its own.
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
