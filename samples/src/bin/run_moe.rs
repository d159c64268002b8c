//! A mixture of experts sends each token to a matrix of its choice. A grouped matmul does all those
//! products in one kernel, and reads each expert's share of the tokens from the GPU's memory.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, say};
use common::ops::matmul::Experts;
use cudnn::{Buffers, Graph, Heuristic, VariantPack};

/// Multiply each expert's tokens by its own matrix, beside a loop of plain matmuls.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_moe
  run_moe --experts 8 --tokens 8192 --n 4096 --k 1024")]
struct Args {}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn teach(_: &Args, problem: &Experts, run: &Run) -> Result<()> {
    // The rows of a are sorted by expert, and `starts` has the first row of each.
    let mut graph = Graph::builder();
    let a = graph.tensor("a", problem.a(problem.tokens));
    let b = graph.tensor("b", problem.b(problem.experts));
    let starts = graph.tensor("starts", problem.starts());
    let c = graph.grouped_matmul(a, b, starts);
    graph.output("c", c);

    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_first(&configs))?;

    // The shares are an input, so this one plan serves whatever the router decides.
    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    let grouped = run.expect(&packs)?;

    if let Some(looped) =
        run.compare("a loop of matmuls", problem, |run| in_a_loop(problem, run))?
    {
        say!(
            "time     grouped {grouped:.1} µs, a loop {looped:.1} µs: {:.2}× the speed",
            looped / grouped
        );
    }
    Ok(())
}

/// A loop must know the shares on the host, and needs a plan for each size. Returns µs.
fn in_a_loop(problem: &Experts, run: &Run) -> Result<f64> {
    let starts = run.read("starts", &run.input("starts")?)?;
    let bounds = Vec::from_iter(starts.iter().map(|&start| start as u64).chain([problem.tokens]));
    let Experts { n, k, .. } = *problem;
    let mut packs: Vec<VariantPack> = Vec::new();
    for (expert, rows) in (0..).zip(bounds.windows(2)).filter(|(_, rows)| rows[0] < rows[1]) {
        let operands = [("a", problem.a(rows[1] - rows[0])), ("b", problem.b(1))];
        let graph = Graph::function("c", operands.each_ref(), |graph, [a, b]| graph.matmul(a, b));
        let parts = [
            ("a", k, [rows[0], rows[1]]),
            ("b", k * n, [expert, expert + 1]),
            ("c", n, [rows[0], rows[1]]),
        ];
        let slice = |(name, width, range): (&'static str, u64, [u64; 2])| {
            let [start, end] = range.map(|at| (at * width * problem.dtype.bytes()) as usize);
            Ok((name, run.input(name)?.slice(start..end)?))
        };
        let slices = parts.into_iter().map(slice).collect::<Result<Vec<_>>>()?;
        packs.extend(run.bind_all(&run.plan_chain(&[graph])?, &slices)?);
    }
    run.check([packs.clone()])?;
    run.time(&packs)
}
