//! Compile candidate plans on several threads, tune among them, and reuse the work for later graphs.
//!
//! cuDNN's rule is one handle for each thread. Finalized descriptors, such as a graph and its
//! configs, may be shared. Try `--threads 1` to see the wait that the threads remove.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use common::harness::plan_table::short;
use common::output::{bytes, duration, timed};
use common::{Activation, ConvLesson, Fused, Harness, Step, output, say};
use cudnn::{
    Candidates, Graph, GraphBuilder, Heuristic, KernelCache, Lookup, PlanCache, Pointwise, Search,
};
use itertools::Itertools;
use rayon::prelude::*;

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
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run_on(
        |_: &Args, problem| {
            Ok(Fused::new(
                problem,
                vec![Step::Scale, Step::Bias, Step::Activate(Activation::Relu)],
            )?)
        },
        lesson,
    )
}

/// No precompiled engine has this epilogue, so each plan is compiled.
fn describe(fused: &Fused) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", fused.problem.x());
    let w = graph.tensor("w", fused.problem.w());
    let [scale, b] = ["scale", "b"].map(|name| graph.tensor(name, fused.per_channel().spec()));
    let t = graph.conv_fprop(x, w, fused.problem.conv());
    let t = graph.pointwise(Pointwise::Mul, &[t, scale]);
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    graph.output("y", y);
    graph
}

fn lesson(args: &Args, fused: &Fused, harness: &Harness) -> Result<()> {
    let (target, filter) = (harness.target(), harness.filter());
    // A profile cannot compile, so there the bare convolution goes through the same steps.
    let description =
        || if target.handle().is_some() { describe(fused) } else { fused.problem.graph() };
    let graph = description().build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;

    // Threads take configs by index, and build each on a handle of their own.
    let build = |index: usize| {
        filter.build_with(&configs[index], |config| config.build_on(&target.for_another_thread()?))
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(args.threads.into()).build()?;
    let indices = 0..configs.len().min(args.plans.into());
    let (candidates, wait) =
        timed(|| pool.install(|| indices.into_par_iter().map(build).collect()));
    let plans = harness.record(&graph, Candidates(candidates))?;

    let rows = plans.iter().map(|plan| {
        [short(plan.tag()), duration(plan.build_time()), bytes(plan.workspace_bytes())]
    });
    output::table(&["plan", ">build", ">workspace"], rows);
    let in_turn: Duration = plans.iter().map(|plan| plan.build_time()).sum();
    say!(
        "built    in {} on {} threads; the builds add up to {}",
        duration(wait),
        args.threads,
        duration(in_turn)
    );
    harness.detail(
        "build_us",
        serde_json::json!({"wait": wait.as_micros(), "sum": in_turn.as_micros()}),
    );

    // Timing is not parallel: plans that shared the GPU would slow each other down.
    let winner = harness.on_gpu(|gpu| {
        let winner = gpu.fastest(&plans)?;
        gpu.verify(&winner, || winner.execute(gpu.handle()))?;
        Ok(winner.plan().clone())
    })?;

    // The key covers every tensor and operation, so an equal graph described later has the same one.
    let mut cache = PlanCache::in_memory();
    cache.store(winner.as_ref().unwrap_or(&plans[0]), Search::Tuned, filter)?;
    ensure!(description().key() == graph.key(), "equal graphs have different keys");
    let Lookup::Hit(cached) = cache.lookup(&graph, Search::Tuned, filter) else {
        bail!("the winner was not stored")
    };
    say!("key      {} finds {}", graph.key(), short(cached.tag()));

    if target.handle().is_some() {
        serve_changing_shapes(fused, harness)?;
    }
    Ok(())
}

/// Another batch size is another key, but with a kernel cache it need not be another compilation.
fn serve_changing_shapes(fused: &Fused, harness: &Harness) -> Result<()> {
    let mut kernels = None;
    for batch in (0..3).map(|more| fused.problem.input[0] + more) {
        let resized = Fused {
            problem: fused.problem.with(|problem| problem.input[0] = batch)?,
            ..fused.clone()
        };
        harness.compare_with(
            &format!("kernel cache, batch {batch}"),
            resized.clone(),
            |harness| {
                let graph = describe(&resized).dynamic_shapes().build(harness.target())?;
                let kernels = match &mut kernels {
                    Some(kernels) => kernels,
                    None => kernels.insert(KernelCache::new(&graph)?),
                };
                let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
                let built = configs.iter().map(|config| {
                    harness.filter().build_with(config, |config| kernels.build(config))
                });
                let until_one_builds = built.take_while_inclusive(|built| built.plan.is_err());
                let plan = harness.record(&graph, until_one_builds.collect())?.remove(0);
                say!("kernels  batch {batch} builds in {}", duration(plan.build_time()));
                harness.on_gpu(|gpu| gpu.check_pack(&gpu.bind(&plan)?))
            },
        )?;
    }
    Ok(())
}
