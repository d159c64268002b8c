//! Attention's gradients. The forward pass saves one number for each query, and the backward pass
//! computes the weights again from that, so neither ever stores them.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use common::lesson::{Pass, Run, Sample, bytes, say};
use common::ops::attention::Attend;
use cudnn::{Buffers, Graph, GraphBuilder};

/// Run attention forward and backward, and check dq, dk, dv and dbias.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_attention_backward --mask causal --kv-heads 2
  run_attention_backward --bias --dropout 0.1
  run_attention_backward --deterministic")]
struct Args {}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }
        .run_on(|_: &Args, problem| Ok(Attend { op: Pass::Backward, ..problem }), teach)
}

fn backward(problem: &Attend, deterministic: bool) -> GraphBuilder {
    let mut graph = Graph::builder();
    let [q, o, d_o, k, v] = problem.inputs(&mut graph, ["q", "o", "do", "k", "v"]);
    // Each row's log Σ exp(score), from which a weight is exp(score − that).
    let statistics = graph.tensor("stats", problem.statistics());

    // The options are the forward pass's. The same seed draws the same dropout mask again.
    let mut options = problem.options(&mut graph);
    // Blocks of keys otherwise add their shares of dq in whatever order they finish.
    options.deterministic = deterministic;

    let gradients = graph.attention_backward([q, k, v], [o, statistics, d_o], &options);
    let [dq, dk, dv] = gradients.qkv;
    graph.output("dq", dq).output("dk", dk).output("dv", dv);
    if let Some(d_bias) = gradients.bias {
        graph.output("dbias", d_bias);
    }
    if let Some(d_sinks) = gradients.sinks {
        graph.output("dsinks", d_sinks);
    }
    graph
}

fn teach(_: &Args, problem: &Attend, run: &Run) -> Result<()> {
    // The forward graph is that of run_attention, with `saves_statistics` set.
    let deterministic = run.flags.deterministic;
    let graphs = [problem.forward_graph(), backward(problem, deterministic)];
    if run.target(&graphs).is_none() {
        return Ok(());
    }
    say!("pattern  {}", graphs[1].tag());
    let plans = run.verify_chain(&graphs, 1)?;
    let (saved, weights) = (problem.statistics(), problem.scores());
    say!(
        "saved    {} of statistics, in place of {} of weights",
        bytes(saved.bytes()),
        bytes(weights.bytes())
    );

    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    let both = || packs.iter().try_for_each(|pack| pack.execute(handle));
    both()?;
    run.expect(&packs)?;

    let run_again = || -> Result<Vec<Vec<u8>>> {
        both()?;
        let names = ["dq", "dk", "dv"]
            .into_iter()
            .chain((problem.bias && !problem.fixed_bias).then_some("dbias"));
        names.map(|name| Ok(packs[1].buffer(name)?.read()?)).collect()
    };
    let (first, mut repeats) = (run_again()?, true);
    for _ in 0..4 {
        repeats &= run_again()? == first;
    }
    say!("repeats  five runs {} the same bits", if repeats { "gave" } else { "did not give" });
    run.note("repeats", repeats);
    ensure!(
        repeats || !deterministic,
        "the gradients differ between runs, despite --deterministic"
    );
    Ok(())
}
