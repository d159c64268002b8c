//! Attention: o = softmax(q·kᵀ/√D)·v, in one kernel that never stores the scores.
//!
//! To cuDNN it is a pattern of plain operations, which this lesson prints: try `--mask causal`.
//! With no option the pattern is the one operation `SdpaFwd`, where cuDNN is new enough to have it.
//! As in every lesson, `run` and `problem` are the harness: see docs/course/your-own-program.md.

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
    // Sizes are always (batch, heads, tokens, D), and only the strides give the layout: for
    // `--layout bshd` they are (tokens·heads·D, D, heads·D, 1). k and v may have fewer heads than q.
    let mut graph = Graph::builder();
    let contiguous = |dtype, dims: [u64; 4]| TensorSpec::new(dtype, &dims, Layout::ChannelsFirst);
    let [q, k, v] = if problem.ragged {
        // Ragged sequences follow each other with no padding. Offsets say where each one starts.
        let starts = contiguous(DataType::I32, [problem.batch + 1, 1, 1, 1]);
        let [of_q, of_kv] =
            ["q_offsets", "kv_offsets"].map(|name| graph.tensor(name, starts.clone()));
        let q = graph.ragged("q", problem.queries(), of_q);
        [q, graph.ragged("k", problem.keys(), of_kv), graph.ragged("v", problem.keys(), of_kv)]
    } else {
        let q = graph.tensor("q", problem.queries());
        [q, graph.tensor("k", problem.keys()), graph.tensor("v", problem.keys())]
    };

    // A causal mask, such as `Mask::Causal`, needs no tensor. The kernel compares positions.
    let mut options = Attention::default();
    options.mask = problem.mask.into();
    options.window = problem.window.map(|keys| keys as u32);
    if problem.lengths.is_some() {
        // Lengths are inputs like any other, so one plan serves sequences of any length.
        let spec = contiguous(DataType::I32, [problem.batch, 1, 1, 1]);
        options.lengths =
            Some(["q_lengths", "kv_lengths"].map(|name| graph.tensor(name, spec.clone())));
    }
    if problem.bias {
        // Its sizes are (1, heads, queries, keys), so the whole batch shares it.
        options.bias = Some(graph.tensor("bias", problem.bias_spec()));
    }
    if problem.alibi {
        options.slopes =
            Some(graph.tensor("slopes", contiguous(DataType::F32, [1, problem.heads, 1, 1])));
    }
    if problem.dropout > 0.0 {
        // The kernel draws which weights to keep. It writes those out, as `kept`, only for the check.
        let state = ["dropout_seed", "dropout_offset"]
            .map(|name| graph.tensor(name, contiguous(DataType::I64, [1; 4])));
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
    let graph = describe(problem);
    let Some(target) = run.target([&graph]) else { return Ok(()) };
    let graph = graph.build(target)?;
    say!("pattern  {}", graph.tag());
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_first(&configs))?;

    // The scores are virtual, and live in registers a tile at a time.
    let scores = problem.scores().bytes();
    say!(
        "memory   the scores would take {}, and o takes {}",
        bytes(scores),
        bytes(problem.queries().bytes())
    );
    run.note("scores_bytes", scores);

    let Some(handle) = run.gpu() else { return Ok(()) };
    // The inputs are a buffer for each tensor, and a `Vec<i32>` for lengths and offsets, which are
    // checked before they are uploaded. `Buffers` allocates o and the workspace, and calls `plan.bind`.
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    run.expect(&packs)?;
    Ok(())
}
