//! Trust the heuristics: take their first plan and run it, with no timing to choose it.
//!
//! That needs no data and no trial runs, so it suits shapes that are seen only a few times. The
//! lesson then runs the search that it skipped, to show what the shortcut saved and what it cost.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Lesson, Sample, duration, say, timed};
use common::ops::conv::Problem;
use cudnn::{Heuristic, Sampling};

/// Run the heuristics' first plan untimed, and compare that with autotuning.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_cudnn_get
  run_from_cudnn_get --op wgrad --input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2")]
struct Args {}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f32 --layout nchw",
        nvidia: Some(
            "--input 8,32,4,4 --filter 32,32,1,1 --dtype f32 --layout nchw --mode convolution",
        ),
    }
    .run(teach)
}

fn teach(_: &Args, problem: &Problem, lesson: &Lesson) -> Result<()> {
    let graph = problem.graph().build(lesson.target())?;

    // The list comes best first. A program that only wants one plan calls `build_first`.
    let (configs, asking) = timed(|| graph.heuristics(&[Heuristic::A, Heuristic::Fallback]));
    let plans = lesson.record(&graph, lesson.filter().build_all(&configs?))?;
    let Some(first) = plans.first() else { return Ok(()) };
    say!("get      chose {} in {}", first.tag(), duration(asking + first.build_time()));

    let Some(bench) = lesson.bench()? else { return Ok(()) };
    let packs = bench.check(bench.bind_all(&plans[..1])?, |pack| pack.execute(bench.handle()))?;
    let got = bench.time(&packs[0])?;

    lesson.compare("find", problem, |lesson| {
        lesson.record(&graph, plans.iter().cloned().collect())?;
        let Some(bench) = lesson.bench()? else { return Ok(()) };
        // The first run of a plan also loads its kernels, which is much of a search's cost.
        let packs = bench.bind_all(&plans)?;
        let (ranking, finding) =
            timed(|| cudnn::find(bench.handle(), &packs, Sampling::MedianOfThree));
        let winner = bench.winner(&packs, &ranking?)?;
        bench.check(packs, |pack| pack.execute(bench.handle()))?;
        let found = bench.time(&winner)?;

        say!("find     chose {} after {} more", winner.plan().tag(), duration(finding));
        say!("time     {got:.1} µs a run with get, {found:.1} µs with find");
        if winner.plan().tag() != first.tag() && found < got {
            let runs = finding.as_secs_f64() * 1e6 / (got - found);
            say!("         the search pays for itself after {runs:.0} runs");
        } else {
            say!("         the search found nothing faster");
        }
        Ok(())
    })?;
    Ok(())
}
