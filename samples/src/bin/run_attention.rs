//! Attention: o = softmax(q·kᵀ/√D)·v, in one kernel that never stores the scores.
//!
//! To cuDNN it is a pattern of plain operations, which this lesson prints. Each option adds a few.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Pass, Run, Sample, bytes, require, say};
use common::ops::attention::Attend;
use cudnn::{
    Attention, Buffers, DataType, Dropout, Graph, GraphBuilder, Heuristic, Layout, TensorSpec,
};

/// Run attention's forward pass, with masks, uneven lengths, a bias and dropout.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_attention --mask causal --heads 32 --kv-heads 8 --head-dim 128
  run_attention --lengths 200,31,512 --ragged --window 64
  run_attention --bias --alibi --dropout 0.1")]
struct Args {}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn describe(problem: &Attend) -> GraphBuilder {
    // Sizes are always (B, H, S, D), and strides give the layout. For grouped queries, k and v
    // simply have fewer heads. A ragged tensor also names one that says where each sequence starts.
    let mut graph = Graph::builder();
    let ([q], [k, v]) = problem.inputs(&mut graph, ["q"], ["k", "v"]);
    let packed = |dtype, dims: [u64; 4]| TensorSpec::new(dtype, &dims, Layout::ChannelsFirst);

    // A mask is no tensor. The kernel compares positions, and skips what is wholly hidden.
    let mut options = Attention::default();
    options.mask = problem.mask.into();
    options.window = problem.window.map(|keys| keys as u32);
    if problem.lengths.is_some() {
        // Lengths are data on the GPU, so one plan serves every batch.
        let spec = packed(DataType::I32, [problem.batch, 1, 1, 1]);
        options.lengths =
            Some(["q_lengths", "kv_lengths"].map(|name| graph.tensor(name, spec.clone())));
    }
    if problem.bias {
        options.bias = Some(graph.tensor("bias", problem.scores(problem.dtype, 1)));
    }
    if problem.alibi {
        options.slopes =
            Some(graph.tensor("slopes", packed(DataType::F32, [1, problem.heads, 1, 1])));
    }
    if problem.dropout > 0.0 {
        // The mask is drawn inside the kernel. It is written out only so that we can check with it.
        let state = ["dropout_seed", "dropout_offset"]
            .map(|name| graph.tensor(name, packed(DataType::I64, [1; 4])));
        options.dropout = Some(Dropout { probability: problem.dropout, state, shows_mask: true });
    }

    let results = graph.attention([q, k, v], &options);
    graph.output("o", results.o);
    if let Some(kept) = results.kept {
        graph.output("kept", kept);
    }
    graph
}

fn teach(_: &Args, problem: &Attend, run: &Run) -> Result<()> {
    require!(problem.op == Pass::Forward, "--op {}: that is run_attention_backward", problem.op);
    // Newer cuDNNs have one operation for the plainest cases, and building uses it where it can.
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;
    say!("pattern  {}", graph.tag());
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_first(&configs))?;

    // The scores are virtual, and live in registers a tile at a time.
    let scores = problem.scores(problem.dtype, problem.batch).bytes();
    say!(
        "memory   the scores would take {}, and o takes {}",
        bytes(scores),
        bytes(problem.queries().bytes())
    );
    run.note("scores_bytes", scores);

    let Some(handle) = run.gpu() else { return Ok(()) };
    // Lengths are bound as numbers, which `bind` checks, since they steer the kernel's addresses.
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}
