//! Autotune: time every plan on the real data and run the fastest, whatever the heuristics thought.
//!
//! One lucky timing should not be remembered for good, so this cache wants two wins before it stores.

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use common::harness::plan_table::short;
use common::{Bench, ConvLesson, Harness, Problem, output, say};
use cudnn::{Heuristic, Lookup, Plan, PlanCache, Sampling, Search, Stored, Timed};

/// Time every plan, and run the one that wins.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_cudnn_find
  run_from_cudnn_find --sampling until-stable --wins 3 --op wgrad")]
struct Args {
    /// once, median-of-three or until-stable
    #[arg(long, default_value = "median-of-three")]
    sampling: Sampling,
    /// How often a plan must win before the cache stores it
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=20))]
    wins: u32,
}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(lesson)
}

fn lesson(args: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    let graph = problem.graph().build(harness.target())?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = harness.record(&graph, harness.filter().build_all(&configs))?;

    let tuned = harness.on_gpu(|gpu| {
        // `find` looks at no result, so a fast and wrong plan must be kept out beforehand.
        let packs = gpu.check_all(gpu.bind_all(&plans)?)?;

        let mut cache = PlanCache::in_memory().after_wins(args.wins);
        let search = Search::Heuristic(Heuristic::A);
        let ranking = loop {
            let ranking = cudnn::find(gpu.handle(), &packs, args.sampling)?;
            let Some(Timed { plan: winner, .. }) = ranking.first() else {
                bail!("find timed no plan")
            };
            match cache.store(winner, search, harness.filter())? {
                Stored::AfterMoreWins(more) => {
                    say!("find     {} wins, and needs {more} more to be stored", winner.tag())
                }
                Stored::Yes => {
                    say!("find     {} wins, and is stored", winner.tag());
                    break ranking;
                }
            }
        };
        print_ranking(&ranking, &plans, gpu, harness);

        // What runs is what the cache hands back, as it would be in a later call.
        let Lookup::Hit(plan) = cache.lookup(&graph, search, harness.filter()) else {
            bail!("the winner was not stored")
        };
        let pack = gpu.bind(&plan)?;
        gpu.verify(&pack, || pack.execute(gpu.handle()))
    })?;
    if tuned.is_none() {
        say!("find     needs a GPU to time plans; the first in heuristic order stands in");
    }
    Ok(())
}

fn print_ranking(ranking: &[Timed], offered: &[Plan], gpu: &Bench, harness: &Harness) {
    gpu.record_times(ranking);
    harness.detail("winner", ranking[0].plan.tag());
    let rows = ranking.iter().zip(1..).take(if harness.flags().all { usize::MAX } else { 6 }).map(
        |(timed, measured)| {
            let heuristic =
                1 + offered.iter().take_while(|plan| plan.tag() != timed.plan.tag()).count();
            [
                measured.to_string(),
                heuristic.to_string(),
                short(timed.plan.tag()),
                format!("{:.1}", timed.micros),
                timed.samples.to_string(),
            ]
        },
    );
    output::table(&[">measured rank", ">heuristic rank", "plan", ">µs", ">samples"], rows);
}
