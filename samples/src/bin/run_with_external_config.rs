//! The caller, not cuDNN, picks the engine config: by a rule of its own, by tag, or from a file.
//!
//! Try `--save-config c.json` on one profile and `--config c.json` on another: the same numbers may
//! name another kernel there, or none, so the file says where it was made.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use common::harness::stop::Stop;
use common::{ConvLesson, Harness, Problem, require, say};
use cudnn::{
    Candidate, Candidates, EngineConfig, Graph, Heuristic, NumericalNote, PlanTag, Rejection,
    SavedConfig,
};
use itertools::Itertools;

/// Run the engine config that the caller picks.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_with_external_config --save-config config.json
  run_with_external_config --config config.json
  run_with_external_config --plan ConvBwdData_eng1")]
struct Args {
    /// The config to run, as a plan's tag
    #[arg(long, value_name = "TAG", conflicts_with = "config")]
    plan: Option<PlanTag>,
    /// The config to run, from a file
    #[arg(long, value_name = "FILE", value_parser = |file: &str| SavedConfig::read(file.as_ref()))]
    config: Option<SavedConfig>,
    /// Write the config that was used
    #[arg(long, value_name = "FILE")]
    save_config: Option<PathBuf>,
}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--op dgrad --input 4,32,16,16 --filter 32,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some("--op dgrad --input 1,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution"),
    }
    .run(lesson)
}

fn lesson(args: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    let graph = problem.graph().build(harness.target())?;

    if let Some(difference) = args.config.as_ref().and_then(|saved| saved.difference(&graph)) {
        harness.warn(format!("the config may be slow here, or not build: {difference}"));
    }
    let candidates = match args.plan.as_ref().or(args.config.as_ref().map(|saved| &saved.tag)) {
        Some(tag) => by_tag(&graph, tag, harness)?,
        None => by_predicate(&graph, harness)?,
    };
    let plan = harness.record(&graph, candidates)?.remove(0);

    harness.on_gpu(|gpu| {
        let pack = gpu.bind(&plan)?;
        gpu.verify(&pack, || pack.execute(gpu.handle()))
    })?;

    // The file holds only a tag and its origin. The plan is built again wherever it is read.
    if let Some(file) = &args.save_config {
        SavedConfig::of(&plan).write(file)?;
        say!("saved    {}", file.display());
    }
    Ok(())
}

/// The caller's own rule. It sees each config's engine, knobs and notes before anything is built.
fn is_reproducible(config: &EngineConfig) -> bool {
    !config.notes().has(NumericalNote::NONDETERMINISTIC)
}

fn by_predicate(graph: &Graph, harness: &Harness) -> Result<Candidates> {
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let judge = |config: &EngineConfig| match is_reproducible(config) {
        true => harness.filter().build(config),
        false => Candidate::new(
            config,
            Err(Rejection::Filtered("the caller wants the same bits on every run".into())),
        ),
    };
    Ok(configs.iter().map(judge).collect())
}

fn by_tag(graph: &Graph, tag: &PlanTag, harness: &Harness) -> Result<Candidates> {
    require!(
        tag.has_operations(graph.tag()),
        "{tag} is not a plan for {}: check --op",
        graph.tag()
    );
    let why = match graph.config(tag).map(|config| harness.filter().build(&config)) {
        Ok(candidate) => {
            let candidates = Candidates::from_iter([candidate.clone()]);
            harness.list(&candidates);
            match candidate.plan {
                Ok(_) => return Ok(candidates),
                Err(why) => why.to_string(),
            }
        }
        Err(why) => why.to_string(),
    };
    let offered = harness
        .filter()
        .build_all(&graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?)
        .plans();
    let offered = offered.iter().take(3).map(cudnn::Plan::tag).join(", ");
    bail!(Stop::Skipped(format!("{tag} gives no plan here ({why}). These do: {offered}")))
}
