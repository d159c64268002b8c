//! The caller, not cuDNN, picks the engine config: by a rule of its own, by tag, or from a file.
//!
//! Try `--save-config c.json` on one profile and `--config c.json` on another: the same numbers may
//! name another kernel there, or none, so the file says where it was made.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use clap::builder::{PathBufValueParser, TypedValueParser};
use common::lesson::{Run, Sample, Stop, require, say, short};
use common::ops::conv::Problem;
use cudnn::{
    Buffers, Candidate, Candidates, EngineConfig, Graph, Heuristic, NumericalNote, Plan, PlanTag,
    Rejection, SavedConfig,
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
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(|file| SavedConfig::read(&file)))]
    config: Option<SavedConfig>,
    /// Write the config that was used
    #[arg(long, value_name = "FILE")]
    save_config: Option<PathBuf>,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--op dgrad --input 4,32,16,16 --filter 32,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some("--op dgrad --input 1,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution"),
    }
    .run(teach)
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = problem.graph();
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;

    if let Some(difference) = args.config.as_ref().and_then(|saved| saved.difference(&graph)) {
        run.warn(format!("the config may be slow here, or not build: {difference}"));
    }
    let plans = match args.plan.as_ref().or(args.config.as_ref().map(|saved| &saved.tag)) {
        Some(tag) => by_tag(&graph, tag, run)?,
        None => run.record(&graph, by_predicate(&graph, run)?)?,
    };
    if let Some(handle) = run.gpu() {
        let packs = Buffers::new(run.inputs(&plans)?).bind(&plans[..1])?;
        packs[0].execute(handle)?;
        run.expect(&packs)?;
    }

    // The file holds only a tag and its origin. The plan is built again wherever it is read.
    if let Some(file) = &args.save_config {
        let unbuilt =
            || Stop::Skipped("this plan is compiled, so saving its config needs a GPU".into());
        SavedConfig::of(plans.first().ok_or_else(unbuilt)?).write(file)?;
        say!("saved    {}", file.display());
    }
    Ok(())
}

/// The caller's own rule. It sees each config's engine, knobs and notes before anything is built.
fn is_reproducible(config: &EngineConfig) -> bool {
    !config.notes().has(NumericalNote::NONDETERMINISTIC)
}

fn by_predicate(graph: &Graph, run: &Run) -> Result<Candidates> {
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let refused =
        configs.iter().filter(|config| !is_reproducible(config)).map(|config| short(config.tag()));
    say!("refused  as NONDETERMINISTIC: [{}]", refused.format(", "));
    let judge = |config: &EngineConfig| match is_reproducible(config) {
        true => run.filter().build(config),
        false => Candidate::new(
            config,
            Err(Rejection::Filtered("the caller wants the same bits on every run".into())),
        ),
    };
    Ok(configs.iter().map(judge).collect())
}

fn by_tag(graph: &Graph, tag: &PlanTag, run: &Run) -> Result<Vec<Plan>> {
    require!(
        tag.has_operations(graph.tag()),
        "{tag} is not a plan for {}: check --op",
        graph.tag()
    );
    let built =
        graph.config(tag).map(|config| Candidates::from_iter([run.filter().build(&config)]));
    let plans = built.map_err(Into::into).and_then(|candidates| run.record(graph, candidates));
    plans.or_else(|why| {
        let offered =
            run.filter().build_all(&graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?);
        let offered = offered.plans().iter().take(3).map(Plan::tag).join(", ");
        Err(Stop::Skipped(format!("{tag} gives no plan here ({why}). These do: {offered}")).into())
    })
}
