//! Five kinds of norm. The forward pass saves statistics for the backward one.
//!
//! A norm does little arithmetic, so its time is judged against a plain copy of the same bytes.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Pass, Run, Sample, bytes, say};
use common::ops::norm::{Kind, Normalisation};
use cudnn::{Buffers, Graph, GraphBuilder, NormInputs, Sampling, Statistics, TensorRole};
use gpu::{Timer, Timing};

/// Normalise a tensor, forward and backward, beside a copy of the same bytes.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_norm --kind rms --input 16384,4096 --dtype bf16
  run_norm --kind batch --input 32,64,56,56
  run_norm --kind batch --inference")]
struct Args {
    /// How many of the heuristics' plans to time for each pass
    #[arg(long, default_value_t = 4, value_name = "N")]
    plans: usize,
}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn forward(problem: &Normalisation) -> GraphBuilder {
    // cuDNN wants four axes. A layer norm works along those on which the scale varies.
    let ([full, channels, _], mut graph) = (problem.specs(), Graph::builder());
    let x = graph.tensor("x", full);
    let scale = graph.tensor("scale", channels.clone());
    let bias = (problem.kind != Kind::Rms).then(|| graph.tensor("bias", channels.clone()));
    let inputs = NormInputs { x, scale, bias, eps: problem.eps };
    let (y, saved) = match problem.kind {
        // A batch norm also updates, in place, the statistics that inference will use.
        Kind::Batch => {
            let running =
                ["running_mean", "running_var"].map(|name| graph.tensor(name, channels.clone()));
            graph.batch_norm_running(inputs, running, Normalisation::MOMENTUM)
        }
        _ => graph.norm_training(problem.norm(), inputs),
    };
    graph.output("y", y).output("inv_std", saved.inv_std);
    if let Some(mean) = saved.mean {
        graph.output("mean", mean);
    }
    graph
}

fn backward(problem: &Normalisation) -> GraphBuilder {
    let ([full, channels, saved], mut graph) = (problem.specs(), Graph::builder());
    let [x, dy] = ["x", "dy"].map(|name| graph.tensor(name, full.clone()));
    let scale = graph.tensor("scale", channels);
    let inv_std = graph.tensor("inv_std", saved.clone());
    let mean = (problem.kind != Kind::Rms).then(|| graph.tensor("mean", saved));
    let gradients =
        graph.norm_backward(problem.norm(), [x, scale, dy], Statistics { mean, inv_std });
    graph.output("dx", gradients.dx).output("dscale", gradients.dscale);
    if let Some(dbias) = gradients.dbias {
        graph.output("dbias", dbias);
    }
    graph
}

fn teach(args: &Args, problem: &Normalisation, run: &Run) -> Result<()> {
    let first = if problem.inference { problem.inference_graph() } else { forward(problem) };
    let mut graphs = vec![first];
    graphs.extend((problem.op == Pass::Backward).then(|| backward(problem)));
    if run.target(&graphs).is_none() {
        return Ok(());
    }
    let written = graphs[0].tensors().iter().filter(|tensor| tensor.role == TensorRole::Output);
    let sizes = written.map(|tensor| format!("{} ({})", tensor.name, bytes(tensor.spec.bytes())));
    say!("writes   {}", sizes.collect::<Vec<_>>().join(", "));
    let plans = run.verify_chain(&graphs, args.plans)?;
    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs.iter().try_for_each(|pack| pack.execute(handle))?;
    run.expect(&packs)?;

    // A copy moves two tensors, as the forward pass does. The backward pass moves three.
    let (gpu, x) = (handle.gpu(), packs[0].buffer("x")?);
    let spare = gpu.alloc(x.len())?;
    let copy = || spare.copy_from(x);
    let copy = Timing::with_rests(&[Timer::new(gpu, &copy)?], 15)?[0].micros;
    for ((pass, floor), pack) in
        [("forward", copy), ("backward", 1.5 * copy)].into_iter().zip(packs.chunks(1))
    {
        let micros = cudnn::rank(handle, pack, Sampling::Race)?[0].micros;
        say!("{pass:<8} {micros:.1} µs, which is {:.2}× a copy of its bytes", micros / floor);
        run.note(pass, serde_json::json!({"time_us": micros, "copy_us": floor}));
    }
    Ok(())
}
