//! Skip the heuristics: list every engine that accepts a graph, pick one by index and set its knobs.
//!
//! An engine is a family of kernels, and its knobs choose among them. Indices and knobs change
//! between GPUs and cuDNN versions, so a program must ask for them and never assume them.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use common::lesson::{Invalid, Run, Sample, Stop, engine_table, require, say};
use common::ops::conv::Problem;
use cudnn::{Buffers, Engine, EngineConfig, Graph, KnobType, PlanTag};
use itertools::Itertools;

/// List the engines that accept a graph, and run one with the knobs you choose.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_global_index
  run_from_global_index --engine 0
  run_from_global_index --op fprop --dtype f16 --layout nhwc --knob TILE_SIZE=4")]
struct Args {
    /// The engine's global index [default: the first that builds]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    engine: Option<u32>,
    /// A knob to set, as TILE_SIZE=4 or k2=4. It may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = PlanTag::parse_knob)]
    knob: Vec<(KnobType, i64)>,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--op wgrad --input 4,32,16,16 --filter 32,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some("--op wgrad --input 1,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution"),
    }
    .run(teach)
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = problem.graph();
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;

    // Every index below the count names an engine, and most of them refuse any given graph.
    let engines = graph.engines()?;
    say!("engines  {} of {} accept this graph", engines.len(), graph.engine_count()?);
    run.note("engines", engine_table(&engines, run.flags.all || args.engine.is_some()));

    // An engine with values for its knobs is a config. Knobs left out keep cuDNN's default.
    let configs: Vec<EngineConfig> = match (args.engine, args.knob.is_empty()) {
        (Some(index), _) => {
            let engine = engine_by_index(&graph, index, &engines)?;
            match engine.config(args.knob.clone()) {
                Err(why) if why.is_refusal() => bail!(refusal(why, &engine)),
                config => vec![config?],
            }
        }
        (None, false) => {
            engines.iter().flat_map(|engine| engine.config(args.knob.clone())).collect()
        }
        (None, true) => {
            let unchanged = engines.iter().flat_map(|engine| engine.config([]));
            engines.iter().flat_map(with_one_knob_changed).chain(unchanged).collect()
        }
    };
    let knobs = args.knob.iter().map(|(knob, value)| format!("{knob}={value}")).join(" and ");
    require!(args.knob.is_empty() || !configs.is_empty(), "no engine in the table allows {knobs}");

    // A value inside a knob's range can still be refused for this graph, so building is the test.
    let candidates = run.filter().build_first(&configs);
    let named = engines.iter().find(|engine| Some(engine.index()) == args.engine);
    let why_not = candidates.0.first().and_then(|candidate| candidate.plan.clone().err());
    let plans = match (run.verify(&graph, candidates), named.zip(why_not)) {
        (Err(_), Some((engine, why))) => bail!(refusal(why, engine)),
        (plans, _) => plans?,
    };

    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans[..1])?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}

/// Each knob in turn, one step above its least value.
fn with_one_knob_changed(engine: &Engine) -> impl Iterator<Item = EngineConfig> {
    engine.knobs().iter().flat_map(|knob| engine.config([(knob.kind, knob.min + knob.step)]))
}

fn engine_by_index(graph: &Graph, index: u32, engines: &[Engine]) -> Result<Engine> {
    let allowed = engines.iter().map(Engine::index).join(", ");
    match graph.engine(index) {
        Ok(engine) => Ok(engine),
        Err(cudnn::Error::Invalid(why)) => {
            bail!(Invalid(format!("{why}. These accept it: {allowed}")))
        }
        Err(why) => bail!(Stop::Skipped(format!(
            "engine {index} refuses this graph ({why}). These accept it: {allowed}"
        ))),
    }
}

fn refusal(why: impl std::fmt::Display, engine: &Engine) -> Stop {
    let (index, knobs) = (engine.index(), engine.knobs().iter().join(", "));
    Stop::Skipped(format!(
        "engine {index} gives no plan ({why}). Try another, or other values from: {knobs}"
    ))
}
