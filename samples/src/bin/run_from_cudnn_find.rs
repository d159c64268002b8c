//! Autotune: time every plan on the real data and run the fastest, whatever the heuristics thought.
//!
//! One lucky timing should not be remembered for good, so this cache wants two wins before it stores.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, say, short, table};
use common::ops::conv::Problem;
use cudnn::{Buffers, Graph, Heuristic, Lookup, Plan, PlanCache, Sampling, Search, Stored, Timed};

/// Time every plan, and run the one that wins.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_cudnn_find
  run_from_cudnn_find --sampling until-stable --wins 3 --op wgrad")]
struct Args {
    /// once, median-of-three, until-stable or race
    #[arg(long, default_value = "median-of-three")]
    sampling: Sampling,
    /// How often a plan must win before the cache stores it
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=20))]
    wins: u32,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(teach)
}

fn teach(args: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = problem.graph();
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    // `find` leaves out a plan that the other engines outvote. A reference is surer still.
    let plans = run.verify(&graph, run.filter().build_all(&configs))?;
    let Some(handle) = run.gpu() else { return print_guesses(&graph) };
    let mut buffers = Buffers::new(run.inputs(&plans)?);
    let packs = buffers.bind(&plans)?;

    let mut cache = PlanCache::in_memory().after_wins(args.wins);
    let search = Search::Heuristic(Heuristic::A);
    let ranking = loop {
        let ranking = cudnn::find(handle, &packs, args.sampling)?;
        let winner = &plans[run.winner(&ranking)?];
        match cache.store(winner, search, run.filter())? {
            // A win does not count while another process is using the GPU.
            _ if winner.was_timed_on_a_busy_gpu() => break ranking,
            Stored::AfterMoreWins(more) => {
                say!("find     {} wins, and needs {more} more to be stored", winner.tag())
            }
            Stored::Yes => {
                say!("find     {} wins, and is stored", winner.tag());
                break ranking;
            }
        }
    };
    print_ranking(&ranking, &plans, run);

    // What runs is what the cache hands back, as it would be in a later call.
    let plan = match cache.lookup(&graph, search, run.filter()) {
        Lookup::Hit(plan) => plan,
        Lookup::Miss(_) => ranking[0].plan.clone(),
    };
    drop(packs);
    let packs = buffers.bind(&[plan])?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}

fn print_ranking(ranking: &[Timed], offered: &[Plan], run: &Run) {
    run.note("winner", ranking[0].plan.tag());
    let rows = ranking.iter().zip(1..).take(if run.flags.all { usize::MAX } else { 6 }).map(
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
    table(&[">measured rank", ">heuristic rank", "plan", ">µs", ">samples"], rows);
}

/// A device profile cannot time, but it can show why one would: cuDNN's two heuristics often disagree.
fn print_guesses(graph: &Graph) -> Result<()> {
    let (by_a, by_b) = (graph.heuristics(&[Heuristic::A])?, graph.heuristics(&[Heuristic::B])?);
    let rows = by_a.iter().zip(1..=6).map(|(config, place)| {
        let other = by_b.iter().position(|other| other.tag() == config.tag());
        [
            place.to_string(),
            other.map_or("-".into(), |at| (at + 1).to_string()),
            short(config.tag()),
        ]
    });
    table(&[">heuristic A's rank", ">heuristic B's rank", "plan"], rows);
    say!(
        "find     cannot time plans on a device profile. Both ranks are guesses, and A's first stands in."
    );
    Ok(())
}
