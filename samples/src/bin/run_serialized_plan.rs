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
use common::lesson::{Activation, Lesson, Sample, Stop, bytes, duration, say, scratch_folder};
use common::ops::conv::{Fused, Step};
use cudnn::{Candidate, Candidates, Graph, GraphBuilder, Heuristic, Plan, Pointwise, SavedPlan};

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
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run_on(
        |_: &Args, problem| {
            Ok(Fused::of_steps(problem, &[Step::Bias, Step::Activate(Activation::Relu)])?)
        },
        describe,
        teach,
    )
}

/// Both processes describe the graph, which is cheap. It says which buffers the plan needs.
fn describe(fused: &Fused) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", fused.problem.x());
    let w = graph.tensor("w", fused.problem.w());
    let b = graph.tensor("b", fused.channels());
    let t = graph.conv_fprop(x, w, fused.problem.conv());
    let t = graph.pointwise(Pointwise::Add, &[t, b]);
    let y = graph.pointwise(Pointwise::Relu, &[t]);
    graph.output("y", y);
    graph
}

fn teach(args: &Args, fused: &Fused, lesson: &Lesson) -> Result<()> {
    let graph = lesson.filter().build_graph(&describe(fused), lesson.target())?;
    let plan = match &args.load_plan {
        Some(saved) => load(saved, &graph, lesson)?,
        None => build(&graph, lesson)?,
    };
    execute(&plan, lesson)?;

    if args.load_plan.is_none() {
        let scratch = scratch_folder()?;
        let file = args.save_plan.clone().unwrap_or_else(|| scratch.path().join("plan.json"));
        SavedPlan::of(&plan)?.write(&file)?;
        say!("saved    {}", bytes(file.metadata()?.len()));
        load_elsewhere(&file, &plan, fused, lesson)?;
    }
    Ok(())
}

fn build(graph: &Graph, lesson: &Lesson) -> Result<Plan> {
    // A compiled plan gains the most from being saved. A profile can only build precompiled ones.
    let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let can_compile = lesson.target().handle().is_some();
    configs.sort_by_key(|config| config.notes().compiles_at_run_time() != can_compile);
    let plan = lesson.record(graph, lesson.filter().build_first(&configs))?.pop();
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
fn load(saved: &SavedPlan, graph: &Graph, lesson: &Lesson) -> Result<Plan> {
    // SAFETY: the file holds code. This program wrote it, or its user vouches for it by naming it.
    let plan = unsafe { saved.load(graph) }?;
    say!("loaded   {}", how_quickly(&plan, plan.build_time()));
    let admitted = Candidate { plan: lesson.filter().admit(plan.clone()), ..plan.into() };
    Ok(lesson.record(graph, Candidates::from_iter([admitted]))?.remove(0))
}

fn execute(plan: &Plan, lesson: &Lesson) -> Result<()> {
    let Some(bench) = lesson.bench()? else { return Ok(()) };
    let packs = bench.bind_all(std::slice::from_ref(plan))?;
    let packs = bench.check(packs, |pack| pack.execute(bench.handle()))?;
    bench.time(&packs[0]).map(drop)
}

fn load_elsewhere(file: &Path, plan: &Plan, fused: &Fused, lesson: &Lesson) -> Result<()> {
    if lesson.target().handle().is_some_and(|handle| handle.gpu().info().exclusive) {
        lesson.warn("the GPU is in exclusive mode, so the plan is loaded in this process");
        let here = |lesson: &Lesson| {
            execute(&load(&SavedPlan::read(file)?, plan.graph(), lesson)?, lesson)
        };
        return lesson.compare("loaded", fused, here).map(drop);
    }
    let loaded =
        lesson.compare_in_new_process("loaded", &["--load-plan".as_ref(), file.as_os_str()])?;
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
