//! Trust the heuristics: take their first plan and run it, with no timing to choose it.
//!
//! That needs no data and no trial runs, so it suits shapes that are seen only a few times. The
//! lesson then runs the search that it skipped, to show what the shortcut saved and what it cost.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::output::{duration, timed};
use common::{ConvLesson, Harness, Problem, say};
use cudnn::{Heuristic, Sampling};

/// Run the heuristics' first plan untimed, and compare that with autotuning.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_cudnn_get
  run_from_cudnn_get --op wgrad --input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2")]
struct Args {}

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

fn lesson(_: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    let graph = problem.graph().build(harness.target())?;

    // The list comes best first. A program that only wants one plan calls `build_first`.
    let (configs, asking) = timed(|| graph.heuristics(&[Heuristic::A, Heuristic::Fallback]));
    let plans = harness.record(&graph, harness.filter().build_all(&configs?))?;
    let first = &plans[0];
    say!("get      chose {} in {}", first.tag(), duration(asking + first.build_time()));

    let got = harness.on_gpu(|gpu| {
        let pack = gpu.bind(first)?;
        gpu.verify(&pack, || pack.execute(gpu.handle()))
    })?;
    let Some(got) = got else { return Ok(()) };

    harness.compare("find", |harness| {
        harness.list(&plans.iter().cloned().collect());
        harness.on_gpu(|gpu| {
            // The first run of a plan also loads its kernels, which is much of a search's cost.
            let packs = gpu.bind_all(&plans)?;
            let (ranking, finding) =
                timed(|| cudnn::find(gpu.handle(), &packs, Sampling::MedianOfThree));
            let ranking = ranking?;
            gpu.check_all(packs.clone())?;
            gpu.record_times(&ranking);
            let winner = &packs[ranking[0].index];
            let found = gpu.verify(winner, || winner.execute(gpu.handle()))?;

            say!("find     chose {} after {} more", winner.plan().tag(), duration(finding));
            say!("time     {got:.1} µs a run with get, {found:.1} µs with find");
            if winner.plan().tag() != first.tag() && found < got {
                say!(
                    "         the search pays for itself after {:.0} runs",
                    finding.as_secs_f64() * 1e6 / (got - found)
                );
            } else {
                say!("         the search found nothing faster");
            }
            Ok(())
        })
    })?;
    Ok(())
}
