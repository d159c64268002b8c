//! Pay for compilation once: save a built plan to a file, and run it from there in another process.
//!
//! cuDNN serialises a plan as JSON with its compiled kernel inside, and trusts whatever it is given
//! back. So the file adds a checksum and says where it was built, and both are tested first.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::output::duration;
use common::{Activation, ConvLesson, Fused, Harness, Step, say};
use cudnn::{Candidate, Candidates, Graph, Heuristic, Plan, Pointwise, SavedPlan};

/// Build a plan, save it, and execute it in a second process.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_serialized_plan
  run_serialized_plan --save-plan plan.json
  run_serialized_plan --load-plan plan.json")]
struct Args {
    /// Keep the saved plan in this file
    #[arg(long, value_name = "FILE")]
    save_plan: Option<PathBuf>,
    /// Only load this plan and execute it
    #[arg(long, value_name = "FILE", value_parser = |file: &str| SavedPlan::read(file.as_ref()))]
    load_plan: Option<SavedPlan>,
}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run_on(
        |_: &Args, problem| {
            Ok(Fused::new(problem, vec![Step::Bias, Step::Activate(Activation::Relu)])?)
        },
        lesson,
    )
}

fn lesson(args: &Args, fused: &Fused, harness: &Harness) -> Result<()> {
    // Both processes describe the graph, which is cheap. It says which buffers the plan needs.
    let mut graph = Graph::builder();
    let x = graph.tensor("x", fused.problem.x());
    let w = graph.tensor("w", fused.problem.w());
    let b = graph.tensor("b", fused.per_channel().spec());
    let t = graph.conv_fprop(x, w, fused.problem.conv());
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    let graph = graph.output("y", y).build(harness.target())?;

    let plan = match &args.load_plan {
        Some(saved) => load(saved, &graph, harness)?,
        None => build(&graph, harness)?,
    };
    harness.on_gpu(|gpu| {
        let pack = gpu.bind(&plan)?;
        gpu.verify(&pack, || pack.execute(gpu.handle()))
    })?;

    if args.load_plan.is_none() {
        let scratch = common::harness::scratch_folder()?;
        let file = args.save_plan.clone().unwrap_or_else(|| scratch.path().join("plan.json"));
        SavedPlan::of(&plan)?.write(&file)?;
        say!("saved    {}", common::output::bytes(file.metadata()?.len()));
        load_elsewhere(&file, &graph, harness)?;
    }
    Ok(())
}

fn build(graph: &Graph, harness: &Harness) -> Result<Plan> {
    // A compiled plan gains the most from being saved. A profile can only build precompiled ones.
    let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let can_compile = harness.target().handle().is_some();
    configs.sort_by_key(|config| config.notes().compiles_at_run_time() != can_compile);
    let plan = harness.record(graph, harness.filter().build_first(&configs))?.remove(0);
    let kind =
        if plan.notes().compiles_at_run_time() { "run-time compiled" } else { "precompiled" };
    say!("built    a {kind} plan in {}", duration(plan.build_time()));
    Ok(plan)
}

/// No heuristics and no compiler. A plan for another graph, GPU or cuDNN is refused here.
fn load(saved: &SavedPlan, graph: &Graph, harness: &Harness) -> Result<Plan> {
    let plan = saved.load(graph)?;
    say!("loaded   in {}", duration(plan.build_time()));
    let admitted = Candidate { plan: harness.filter().admit(plan.clone()), ..plan.into() };
    Ok(harness.record(graph, Candidates::from_iter([admitted]))?.remove(0))
}

fn load_elsewhere(file: &Path, graph: &Graph, harness: &Harness) -> Result<()> {
    if harness.target().handle().is_some_and(|handle| handle.gpu().info().exclusive) {
        harness.warn("the GPU is in exclusive mode, so the plan is loaded in this process");
        return harness
            .compare("loaded", |harness| {
                let plan = load(&SavedPlan::read(file)?, graph, harness)?;
                harness.on_gpu(|gpu| gpu.check_pack(&gpu.bind(&plan)?))
            })
            .map(drop);
    }
    let loaded =
        harness.compare_in_new_process("loaded", &["--load-plan".as_ref(), file.as_os_str()])?;
    let micros = loaded.plans.first().and_then(|row| row.build_us).unwrap_or_default();
    say!("loaded   in {:.1} ms by a second process", micros / 1e3);
    Ok(())
}
