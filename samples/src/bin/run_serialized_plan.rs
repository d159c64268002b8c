//! Pay for compilation once: save a built plan to a file, and run it from there in another process.
//!
//! cuDNN serialises a plan as JSON with its compiled kernel inside, and trusts whatever it is given
//! back. So the file adds a checksum and says where it was built, and both are tested first.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use clap::builder::{PathBufValueParser, TypedValueParser};
use common::lesson::{Run, Sample, Stop, bytes, duration, say, scratch_folder};
use common::ops::conv::Problem;
use cudnn::{
    Buffers, Candidate, Candidates, Graph, GraphBuilder, Heuristic, Plan, Pointwise, SavedPlan,
};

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
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(|file| SavedPlan::read(&file)))]
    load_plan: Option<SavedPlan>,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run(teach)
}

/// Both processes describe the graph, which is cheap. It says which buffers the plan needs.
fn describe(problem: &Problem) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.x());
    let w = graph.tensor("w", problem.w());
    let b = graph.tensor("b", problem.channels());
    let t = graph.conv_fprop(x, w, problem.conv());
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    graph.output("y", y);
    graph
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    problem.require_fprop()?;
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = run.filter().build_graph(&graph, target)?;
    let plan = match &args.load_plan {
        Some(saved) => load(saved, &graph, run)?,
        None => build(&graph, run)?,
    };
    execute(&plan, run)?;

    if args.load_plan.is_none() {
        let scratch = scratch_folder()?;
        let file = args.save_plan.clone().unwrap_or_else(|| scratch.path().join("plan.json"));
        SavedPlan::of(&plan)?.write(&file)?;
        say!("saved    {}", bytes(file.metadata()?.len()));
        load_elsewhere(&file, &plan, problem, run)?;
    }
    Ok(())
}

fn build(graph: &Graph, run: &Run) -> Result<Plan> {
    // A compiled plan gains the most from being saved. A device profile can only build precompiled ones.
    let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let can_compile = run.gpu().is_some();
    configs.sort_by_key(|config| config.notes().compiles_at_run_time() != can_compile);
    let plan = run.verify(graph, run.filter().build_first(&configs))?.pop();
    let plan = plan
        .ok_or_else(|| Stop::Skipped("only a GPU can build a plan of this graph to save".into()))?;
    match plan.notes().compiles_at_run_time() {
        true => say!("built    and compiled in {}", duration(plan.build_time())),
        false => {
            say!("built    a precompiled plan, so saving it keeps the choice and gains no time")
        }
    }
    Ok(plan)
}

/// No heuristics and no compiler. A plan for another graph, GPU or cuDNN is refused here.
#[expect(unsafe_code)]
fn load(saved: &SavedPlan, graph: &Graph, run: &Run) -> Result<Plan> {
    // SAFETY: the file holds code. This program wrote it, or its user vouches for it by naming it.
    let plan = unsafe { saved.load(graph) }?;
    say!("loaded   {}", how_quickly(&plan, plan.build_time()));
    let admitted = Candidate { plan: run.filter().admit(plan.clone()), ..plan.into() };
    Ok(run.verify(graph, Candidates::from_iter([admitted]))?.remove(0))
}

fn execute(plan: &Plan, run: &Run) -> Result<()> {
    let Some(handle) = run.gpu() else { return Ok(()) };
    let plans = [plan.clone()];
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    run.expect(&packs).map(drop)
}

fn load_elsewhere(file: &Path, plan: &Plan, problem: &Problem, run: &Run) -> Result<()> {
    if run.gpu().is_some_and(|handle| handle.gpu().info().exclusive) {
        run.warn("the GPU is in exclusive mode, so the plan is loaded in this process");
        let here = |run: &Run| execute(&load(&SavedPlan::read(file)?, plan.graph(), run)?, run);
        return run.compare("loaded", problem, here).map(drop);
    }
    let loaded =
        run.compare_in_new_process("loaded", &["--load-plan".as_ref(), file.as_os_str()])?;
    let micros = loaded.plans.first().and_then(|row| row.build_us).unwrap_or_default();
    say!(
        "loaded   by a second process, {}",
        how_quickly(plan, Duration::from_secs_f64(micros / 1e6))
    );
    Ok(())
}

/// A new process's first plan also waits for cuDNN to start, which only compiling outweighs.
fn how_quickly(plan: &Plan, time: Duration) -> String {
    match plan.notes().compiles_at_run_time() {
        true => format!("in {}, with no compiler", duration(time)),
        false => "with no heuristics".into(),
    }
}
