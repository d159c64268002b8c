//! Trust the heuristics: take their first plan and run it, with no timing to choose it.
//!
//! That needs no data and no trial runs, so it suits shapes that are seen only a few times. The
//! lesson then runs the search that it skipped, to show what the shortcut saved and what it cost.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, duration, say, timed};
use common::ops::conv::Problem;
use cudnn::{Buffers, Heuristic, Sampling};

/// Run the heuristics' first plan untimed, and compare that with autotuning.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_from_cudnn_get
  run_from_cudnn_get --op wgrad --input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2")]
struct Args {}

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

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    let graph = problem.graph();
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;

    // The list comes best first. A program that only wants one plan calls `build_first`.
    let (configs, asking) = timed(|| graph.heuristics(&[Heuristic::A, Heuristic::Fallback]));
    let plans = run.record(&graph, run.filter().build_all(&configs?))?;
    let Some(first) = plans.first() else { return Ok(()) };
    say!("get      chose {} in {}", first.tag(), duration(asking + first.build_time()));

    let Some(handle) = run.gpu() else { return Ok(()) };
    // `Buffers` binds by name. It allocates the output and the workspace, as lesson 1 did by hand.
    let mut buffers = Buffers::new(run.inputs(&plans)?);
    let packs = buffers.bind(&plans[..1])?;
    packs[0].execute(handle)?;
    let got = run.expect(&packs)?;

    run.compare("find", problem, |run| {
        // The first run of a plan also loads its kernels, which is much of a search's cost.
        let room = handle.gpu().free_memory()? / 3;
        let fitting: Vec<_> =
            plans.iter().filter(|plan| plan.workspace_bytes() <= room).cloned().collect();
        let packs = buffers.bind(&fitting)?;
        let (ranking, finding) = timed(|| cudnn::find(handle, &packs, Sampling::MedianOfThree));
        run.verify(&graph, fitting.into_iter().collect())?;
        let winner = &packs[run.winner(&ranking?)?];
        winner.execute(handle)?;
        let found = run.expect([winner])?;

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
