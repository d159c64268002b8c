//! Compile candidate plans on several threads, tune among them, and reuse the work for later graphs.
//!
//! cuDNN's rule is one handle for each thread. Finalized descriptors, such as a graph and its
//! configs, may be shared. Try `--threads 1` to see the wait that the threads remove.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use common::lesson::{Activation, Lesson, Sample, bytes, duration, say, short, table, timed};
use common::ops::conv::{Fused, Step};
use cudnn::{
    Candidates, Graph, GraphBuilder, Heuristic, KernelCache, Lookup, PlanCache, Pointwise,
    Sampling, Search,
};
use itertools::Itertools;

const STEPS: [Step; 3] = [Step::Scale, Step::Bias, Step::Activate(Activation::Relu)];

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
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run_on(|_: &Args, problem| Ok(Fused::of_steps(problem, &STEPS)?), describe, teach)
}

/// No precompiled engine has this epilogue, so each plan is compiled.
fn describe(fused: &Fused) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", fused.problem.x());
    let w = graph.tensor("w", fused.problem.w());
    let [scale, b] = ["scale", "b"].map(|name| graph.tensor(name, fused.channels()));
    let t = graph.conv_fprop(x, w, fused.problem.conv());
    let t = graph.pointwise(Pointwise::Mul, &[t, scale]);
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    graph.output("y", y);
    graph
}

fn teach(args: &Args, fused: &Fused, lesson: &Lesson) -> Result<()> {
    let (target, filter) = (lesson.target(), lesson.filter());
    let graph = describe(fused).build(target)?;
    let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    configs.truncate(args.plans.into());

    // Each thread gets a target with a handle of its own, and takes configs until none is left.
    let (candidates, wait) = timed(|| {
        target.on_threads(args.threads.into(), &configs, |own, config| {
            filter.build_with(config, |config| config.build_on(own))
        })
    });
    let plans = lesson.record(&graph, Candidates(candidates?))?;
    let Some(bench) = lesson.bench()? else {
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
    lesson.detail(
        "build_us",
        serde_json::json!({"wait": wait.as_micros(), "sum": one_by_one.as_micros()}),
    );

    // Timing is not parallel: plans that shared the GPU would slow each other down.
    let packs = bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle()))?;
    let winner = bench.winner(&packs, &cudnn::find(bench.handle(), &packs, Sampling::Race)?)?;
    bench.time(&winner)?;

    // The key covers every tensor and operation, so an equal graph described later has the same one.
    let mut cache = PlanCache::in_memory();
    cache.store(winner.plan(), Search::Tuned, filter)?;
    ensure!(describe(fused).key() == graph.key(), "equal graphs have different keys");
    let Lookup::Hit(cached) = cache.lookup(&graph, Search::Tuned, filter) else {
        bail!("the winner was not stored")
    };
    say!("key      {} finds {}", graph.key(), short(cached.tag()));

    serve_changing_shapes(fused, lesson)
}

/// Another batch size is another key, but with a kernel cache it need not be another compilation.
fn serve_changing_shapes(fused: &Fused, lesson: &Lesson) -> Result<()> {
    let mut kernels = None;
    for batch in (0..3).map(|more| fused.problem.input[0] + more) {
        let resized =
            Fused::of_steps(fused.problem.with(|problem| problem.input[0] = batch)?, &STEPS)?;
        lesson.compare(&format!("kernel cache, batch {batch}"), &resized, |lesson| {
            let graph = describe(&resized).dynamic_shapes().build(lesson.target())?;
            let kernels = match &mut kernels {
                Some(kernels) => kernels,
                None => kernels.insert(KernelCache::new(&graph)?),
            };
            let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
            let built = configs
                .iter()
                .map(|config| lesson.filter().build_with(config, |config| kernels.build(config)));
            let plans = lesson.record(
                &graph,
                built.take_while_inclusive(|built| built.plan.is_err()).collect(),
            )?;
            let Some(bench) = lesson.bench()? else { return Ok(()) };
            say!("kernels  batch {batch} builds in {}", duration(plans[0].build_time()));
            bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle())).map(drop)
        })?;
    }
    Ok(())
}
