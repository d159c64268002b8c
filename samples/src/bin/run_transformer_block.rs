//! A whole transformer block, forward, as twelve cuDNN plans that replay as one CUDA graph.
//!
//! It has what the lessons before it had: norms, matmuls with epilogues, and causal attention.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use common::lesson::{Run, Sample, chain_table, say, table};
use common::ops::attention::Block;
use cudnn::Pointwise::{Add, Mul, Swish};
use cudnn::{Buffers, DataType, Graph, GraphBuilder, Norm, NormInputs, Sampling};
use gpu::{Recording, Timer, Timing};

/// Run RMS norm, projections, RoPE, attention and SwiGLU as one recorded block.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_transformer_block
  run_transformer_block --batch 2 --seq-len 4096 --heads 32 --kv-heads 8 --head-dim 128")]
struct Args {
    /// How many of the heuristics' plans to time for each step
    #[arg(long, default_value_t = 1, value_name = "N")]
    plans: usize,
}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

/// The graphs pass tensors on by name. Each describes a buffer in the shape that suits it.
pub fn describe(block: &Block) -> Vec<GraphBuilder> {
    let norm = |to, from, scale| {
        Graph::function(to, [&block.rows(from), &block.rows(scale)], |g, [x, scale]| {
            g.norm(Norm::Rms, NormInputs { x, scale, bias: None, eps: Block::EPS })
        })
    };
    let project = |to, from, weight| {
        Graph::function(to, [&block.matrix(from), &block.weight(weight)], |g, [x, w]| {
            g.matmul(x, w)
        })
    };
    // A residual is added in the product's epilogue, and costs no kernel.
    let project_and_add = |to, from, weight, residual| {
        let inputs = [block.matrix(from), block.weight(weight), block.matrix(residual)];
        Graph::function(to, inputs.each_ref(), |g, [x, w, residual]| {
            let product = g.matmul(x, w);
            g.pointwise(Add, &[product, residual])
        })
    };
    // RoPE is x·cos + turn(x)·sin, where `turn` swaps a head's halves and negates one. No pointwise
    // operation moves values, but a product with a constant matrix does.
    let rope = |to, from| {
        let x = block.heads(from);
        let [turn, cos, sin] = ["quarter_turn", "cos", "sin"].map(|name| block.matrix(name));
        Graph::function(to, [&x, &turn, &cos, &sin], |g, [plain, turn, cos, sin]| {
            let turned = g.matmul(plain, turn);
            let parts = [g.pointwise(Mul, &[turned, sin]), g.pointwise(Mul, &[plain, cos])];
            let rotated = g.pointwise(Add, &parts);
            g.with_strides(rotated, x.1.strides())
        })
    };
    let inputs = [block.matrix("h_norm"), block.weight("w_gate"), block.matrix("up")];
    let swiglu = Graph::function("gated", inputs.each_ref(), |g, [x, w, up]| {
        let product = g.matmul(x, w);
        let gate = g.pointwise(Swish, &[product]);
        g.pointwise(Mul, &[gate, up])
    });
    vec![
        norm("x_norm", "x", "scale_1"),
        project("q_plain", "x_norm", "w_q"),
        project("k_plain", "x_norm", "w_k"),
        project("v", "x_norm", "w_v"),
        rope("q", "q_plain"),
        rope("k", "k_plain"),
        // In BSHD, attention reads and writes what the matmuls do, with no transpose between.
        block.attention.forward_graph(),
        project_and_add("h", "o", "w_o", "x"),
        norm("h_norm", "h", "scale_2"),
        project("up", "h_norm", "w_up"),
        swiglu,
        project_and_add("y", "gated", "w_down", "h"),
    ]
}

fn teach(args: &Args, block: &Block, run: &Run) -> Result<()> {
    let graphs = describe(block);
    if run.target(&graphs).is_none() {
        return Ok(());
    }
    chain_table(&graphs);
    // Each step is checked against what the one before it stored.
    let plans = run.verify_chain(&graphs, args.plans)?;
    let Some(handle) = run.gpu() else { return Ok(()) };

    let (packs, gpu) = (Buffers::new(run.inputs(&plans)?).bind(&plans)?, handle.gpu());
    let launch_each = || packs.iter().try_for_each(|pack| pack.execute(handle));
    let recording = Recording::capture(gpu, 1, &launch_each)?;
    let replay = || cudnn::Result::Ok(recording.replay()?);
    replay()?;
    run.expect(&packs)?;

    // Here y is set against all twelve graphs in f64, with nothing taken from the GPU on the way.
    let error = run.rig()?.error_from_inputs("y")?;
    ensure!(
        error < 4.0 * DataType::from(block.attention.dtype).roundoff(),
        "from x to y the relative error is {error:.1e}"
    );
    say!("checked  every step, and from x to y with a relative error of {error:.1e}");

    let time = |pack| Ok(cudnn::rank(handle, pack, Sampling::Race)?[0].micros);
    let micros = packs.chunks(1).map(time).collect::<Result<Vec<f64>>>()?;
    let total: f64 = micros.iter().sum();
    let row = |(step, micros): (&str, &f64)| {
        [step.to_owned(), format!("{micros:.1}"), format!("{:.0}%", 100.0 * micros / total)]
    };
    table(&["step writes", ">µs", ">share"], Block::STEPS.into_iter().zip(&micros).map(row));
    let timers = [Timer::without_graph(gpu, &launch_each)?, Timer::without_graph(gpu, &replay)?];
    let timings = Timing::with_rests(&timers, 15)?;
    let (launches, graph) = (timings[0].micros, timings[1].micros);
    say!("time     {launches:.1} µs launched plan by plan, {graph:.1} µs as a CUDA graph");
    run.note(
        "block_us",
        serde_json::json!({"launches": launches, "cuda_graph": graph, "steps": micros}),
    );
    run.note("end_to_end_error", error);
    Ok(())
}
