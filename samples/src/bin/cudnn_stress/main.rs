//! Puts one problem under strain. The smoke test is built from it, and reproduces with it.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use common::check::timing;
use common::lesson::{Bench, Lesson, nvrtc, say};
use common::ops::registry::{self, Entry, FAMILIES};
use common::report::status::Outcome;
use common::run::entry::{self, Request};
use common::run::{bench, flags};
use cudnn::{GraphBuilder, Heuristic, NumericalNote, Plan, VariantPack};
use gpu::Timing;
use itertools::Itertools;

/// A drop in speed beyond this share is reported.
const SLOWDOWN: f64 = 0.1;

/// Check every plan of one problem, or run its first plan under sustained load.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_stress --op wgrad --dtype bf16
  cudnn_stress --family causal --width 7
  cudnn_stress --input 32,256,28,28 --filter 256,256,3,3 --pad 1 --soak 10m")]
struct Args {
    /// The family of operation, which decides the problem's flags
    #[arg(long, value_parser = registry::family, default_value = FAMILIES[0].name)]
    family: &'static Entry,
    /// The problem that the other flags change
    #[arg(long, value_name = "NAME", value_parser = ["default"], ignore_case = true, hide = true)]
    preset: Option<String>,
    /// Check and time only the first plan
    #[arg(long)]
    first: bool,
    /// Run the first plan for this long, such as 90s or 10m, checking every result
    #[arg(long, value_name = "TIME", value_parser = flags::duration)]
    soak: Option<Duration>,
}

/// The packs of a workload's graphs, in the order that they run.
type Chain = Vec<VariantPack>;

fn main() -> ExitCode {
    let family = named_family().unwrap_or(&FAMILIES[0]);
    entry::run::<Args>(env!("CARGO_BIN_NAME"), (family.flags)(Args::command()), |matches| {
        let (args, (workload, neighbours)) =
            (Args::from_arg_matches(matches)?, (family.read)(matches)?);
        let graphs = workload.graphs();
        Ok(Request {
            workload,
            body: Box::new(move |lesson| match args.first || args.soak.is_some() {
                true => run_first(&graphs, args.soak, lesson),
                false => sweep(&graphs, lesson),
            }),
            neighbours: Box::new(
                neighbours.into_iter().map(|other| (other.clone(), other.graphs())),
            ),
        })
    })
}

/// The parser needs the family's flags, so `--family` is read ahead of it.
fn named_family() -> Option<&'static Entry> {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect_vec();
    let words = words.iter().flat_map(|word| word.splitn(2, '='));
    let (_, name) = words.tuple_windows().filter(|(flag, _)| *flag == "--family").last()?;
    registry::family(name).ok()
}

fn execute(chain: &Chain, bench: &Bench) -> cudnn::Result<()> {
    chain.iter().try_for_each(|pack| pack.execute(bench.handle()))
}

fn run_first(graphs: &[GraphBuilder], soak_for: Option<Duration>, lesson: &Lesson) -> Result<()> {
    let plans = lesson.plan_chain(graphs)?;
    let Some(bench) = lesson.bench()? else { return Ok(()) };
    // Comparing on the host would leave the GPU idle most of the time.
    let can_check_there = lesson.checker.workload.device_reference().is_some();
    if let (Some(_), true, Ok(nvrtc)) = (soak_for, can_check_there, nvrtc(lesson.target().cudnn()))
    {
        bench.rig.use_device_reference(&nvrtc)?;
    }
    let chains = bench.check([bench.bind_all(&plans)?], |chain| execute(chain, &bench))?;
    bench.time(&chains[0])?;
    soak_for.map_or(Ok(()), |length| soak(length, &chains[0], &bench, lesson))
}

/// Checks each plan of each graph, with the first plans of any other graphs around it.
fn sweep(graphs: &[GraphBuilder], lesson: &Lesson) -> Result<()> {
    let mut plans: Vec<Vec<Plan>> = Vec::new();
    for graph in graphs {
        let graph = graph.build(lesson.target())?;
        let configs = graph.heuristics(&Heuristic::ALL)?;
        let built = lesson.filter().build_on_threads(&configs, rayon::current_num_threads())?;
        plans.push(lesson.record(&graph, built)?);
    }
    let Some(bench) = lesson.bench()? else { return Ok(()) };
    let choices: Vec<Vec<VariantPack>> =
        plans.iter().map(|plans| bench.bind_all(plans)).try_collect()?;
    let firsts: Chain = choices.iter().filter_map(|packs| packs.first().cloned()).collect();
    let mut chains = Vec::new();
    for (step, packs) in choices.iter().enumerate().filter(|_| firsts.len() == graphs.len()) {
        for pack in &packs[usize::from(step > 0)..] {
            chains
                .push([&firsts[..step], std::slice::from_ref(pack), &firsts[step + 1..]].concat());
        }
    }

    let chains = bench.check(chains, |chain| execute(chain, &bench))?;
    let may_vary = |pack: &VariantPack| {
        lesson.checker.workload.may_vary()
            || pack.plan().notes().has(NumericalNote::NONDETERMINISTIC)
    };
    for chain in chains.iter().filter(|chain| !chain.iter().any(may_vary)) {
        let run = || execute(chain, &bench);
        if !bench.rig.repeats(&bench.rig.job(chain, &run)?.names(), 3, &run)? {
            let reason = "it has no NONDETERMINISTIC note, and its bits differ between runs";
            for pack in chain {
                bench
                    .sheet
                    .row(pack.plan(), |row| row.conclude(Outcome::Incorrect, Some(reason.into())));
            }
        }
    }
    let is_sound = |pack: &VariantPack| !bench.sheet.row(pack.plan(), |row| row.outcome.is_fault());
    let sound = chains.iter().find(|chain| chain.iter().all(is_sound));
    sound.map_or(Ok(()), |chain| bench.time(chain).map(drop))
}

fn soak(length: Duration, chain: &Chain, bench: &Bench, lesson: &Lesson) -> Result<()> {
    let (started, run) = (Instant::now(), || execute(chain, bench));
    let job = bench.rig.job(chain, &run)?;
    let (mut checked, mut wrong, mut times) = (0u64, 0u64, Vec::new());
    // The speed is taken twenty times, evenly spaced, each right after a stretch of load.
    for stretch in 1..=20 {
        while started.elapsed() < length.mul_f64(f64::from(stretch) / 20.0) {
            checked += 1;
            wrong += u64::from(bench::check_job(bench, chain, &job)? != Some(true));
        }
        times.push(timing::side_by_side(bench.rig.gpu(), [&run])?[0].micros);
    }
    let quarters: Vec<f64> =
        times.chunks(5).filter_map(|quarter| Some(Timing::of(quarter.to_vec())?.micros)).collect();
    let (first, worst) = (quarters[0], quarters.iter().copied().fold(0.0, f64::max));
    say!(
        "soak     {checked} results checked, {wrong} wrong; {first:.1} µs at first, {worst:.1} µs at the slowest"
    );
    lesson
        .detail("soak", serde_json::json!({"checked": checked, "wrong": wrong, "time_us": times}));
    if wrong > 0 {
        bench.sheet.fail(format!("{wrong} of {checked} results were wrong"));
    }
    if worst > first * (1.0 + SLOWDOWN) {
        lesson.warn(format!("under load the time rose from {first:.1} to {worst:.1} µs: check the cooling and the power limit"));
    }
    Ok(())
}
