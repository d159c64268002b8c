//! Compile candidate plans on several threads, tune among them, and reuse the work for later graphs.
//!
//! cuDNN's rule is one handle for each thread. Finalized descriptors, such as a graph and its
//! configs, may be shared. Try `--threads 1` to see the wait that the threads remove.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use common::lesson::{Run, Sample, bytes, duration, say, short, table, timed};
use common::ops::conv::Problem;
use cudnn::{
    Buffers, Candidates, Graph, GraphBuilder, Heuristic, KernelCache, Lookup, PlanCache, Pointwise,
    Sampling, Search,
};

/// Build plans in parallel, tune, and cache by graph key and across shapes.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_parallel_autotune
  run_parallel_autotune --threads 1
  run_parallel_autotune --plans 16 --threads 16")]
struct Args {
    /// Threads that build plans
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: u16,
    /// How many of the heuristics' configs to build
    #[arg(long, default_value_t = 4, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    plans: u16,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run(teach)
}

/// No precompiled engine has this epilogue, so each plan is compiled.
fn describe(problem: &Problem) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w());
    let [scale, b] = ["scale", "b"].map(|name| graph.tensor(name, problem.channels()));
    let t = graph.conv_fprop(x, w, problem.conv());
    let t = graph.pointwise(Pointwise::Mul, &[t, scale]);
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    graph.output("y", y);
    graph
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    problem.require_fprop()?;
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let (graph, filter) = (graph.build(target)?, run.filter());
    let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    configs.truncate(args.plans.into());

    // Each thread gets a target with a handle of its own, and takes configs until none is left.
    let (candidates, wait) = timed(|| {
        target.on_threads(args.threads.into(), &configs, |own, config| {
            filter.build_with(config, |config| config.build_on(own))
        })
    });
    let plans = run.verify(&graph, Candidates(candidates?))?;
    let Some(handle) = run.gpu() else {
        say!("threads  on a GPU, {} of them would compile these plans side by side", args.threads);
        say!("key      {} is what a cache would keep the winner under", graph.key());
        return Ok(());
    };

    let rows = plans.iter().map(|plan| {
        [short(plan.tag()), duration(plan.build_time()), bytes(plan.workspace_bytes())]
    });
    table(&["plan", ">build", ">workspace"], rows);
    let one_by_one: Duration = plans.iter().map(|plan| plan.build_time()).sum();
    say!(
        "built    in {} on {} threads; the builds add up to {}",
        duration(wait),
        args.threads,
        duration(one_by_one)
    );
    run.note(
        "build_us",
        serde_json::json!({"wait": wait.as_micros(), "sum": one_by_one.as_micros()}),
    );

    // Timing is not parallel: plans that shared the GPU would slow each other down.
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    let fastest = &packs[run.winner(&cudnn::find(handle, &packs, Sampling::Race)?)?];
    fastest.execute(handle)?;
    run.expect([fastest])?;

    // The key covers every tensor and operation, so an equal graph described later has the same one.
    let mut cache = PlanCache::in_memory();
    cache.store(fastest.plan(), Search::Tuned, filter)?;
    ensure!(describe(problem).key() == graph.key(), "equal graphs have different keys");
    if let Lookup::Hit(cached) = cache.lookup(&graph, Search::Tuned, filter) {
        say!("key      {} finds {}", graph.key(), short(cached.tag()));
    }

    serve_changing_shapes(problem, run)
}

/// Another batch size is another key, but with a kernel cache it need not be another compilation.
fn serve_changing_shapes(problem: &Problem, run: &Run) -> Result<()> {
    let mut kernels = None;
    for batch in (0..3).map(|more| problem.input[0] + more) {
        let resized = problem.with(|problem| problem.input[0] = batch)?;
        run.compare(&format!("kernel cache, batch {batch}"), &resized, |run| {
            let mut graph = describe(&resized);
            let Some(target) = run.target([&graph]) else { return Ok(()) };
            let graph = graph.dynamic_shapes().build(target)?;
            let kernels = match &mut kernels {
                Some(kernels) => kernels,
                None => kernels.insert(KernelCache::new(&graph)?),
            };
            let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
            let built = run.filter().build_first_with(&configs, |config| kernels.build(config));
            let plans = run.verify(&graph, built)?;
            say!("kernels  batch {batch} builds in {}", duration(plans[0].build_time()));
            Ok(())
        })?;
    }
    Ok(())
}
