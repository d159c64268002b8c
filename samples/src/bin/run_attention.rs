//! Attention: o = softmax(q·kᵀ/√D)·v, in one kernel that never stores the scores.
//!
//! To cuDNN it is a pattern of plain operations, which this lesson prints: try `--mask causal`.
//! With no option the pattern is the one operation `SdpaFwd`, where cuDNN is new enough to have it.
//! As in every lesson, `run` and `problem` are the harness: see docs/course/your-own-program.md.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{DType, Pass, Run, Sample, bytes, duration, require, say};
use common::ops::attention::Attend;
use cudnn::{
    Attention, Buffers, DataType, Dropout, Graph, GraphBuilder, Heuristic, KernelCache, Layout,
    Pointwise, TensorSpec,
};

/// Run attention's forward pass, with masks, uneven lengths, a bias and dropout.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_attention --mask causal --heads 32 --kv-heads 8 --head-dim 128
  run_attention --lengths 200,31,512 --ragged --window 64
  run_attention --sinks --softcap 50 --head-dim 192 --value-dim 128
  run_attention --bias --alibi --dropout 0.1")]
struct Args {
    /// Lower each score by 1 for every N tokens between its query and its key, with a closure
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    fade: Option<u32>,
    /// Then run N longer sequences too, with one plan for all and with a kernel cache
    #[arg(long, value_name = "N", default_value_t = 0)]
    more_lengths: u8,
}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn describe(args: &Args, problem: &Attend) -> GraphBuilder {
    // Sizes are always (batch, heads, tokens, D), and only the strides give the layout: for
    // `--layout bshd` they are (tokens·heads·D, D, heads·D, 1). k and v may have fewer heads than q.
    let mut graph = Graph::builder();
    let contiguous = |dtype, dims: [u64; 4]| TensorSpec::new(dtype, &dims, Layout::ChannelsFirst);
    // With `--ragged` sequences follow each other with no padding, and `graph.ragged` takes the
    // place of `graph.tensor`. It also gets a tensor of offsets, which says where each one starts.
    let [q, k, v] = problem.inputs(&mut graph, ["q", "k", "v"]);

    // A causal mask, such as `Mask::Causal`, needs no tensor. The kernel compares positions.
    let mut options = Attention::default();
    options.mask = problem.mask.into();
    options.window = problem.window.map(|keys| keys as u32);
    options.softcap = problem.softcap;
    if let Some(distance) = args.fade {
        // Any other change of the scores is a closure, which describes it in pointwise operations.
        options.change = Some(graph.score_change(|graph, score| {
            let [query, key] = [2, 3].map(|axis| graph.position(score, axis));
            let apart = graph.pointwise(Pointwise::Sub, &[key, query]);
            let apart = graph.pointwise(Pointwise::Abs, &[apart]);
            let distance = graph.constant(distance.into(), 4, DataType::F32);
            let penalty = graph.pointwise(Pointwise::Div, &[apart, distance]);
            graph.pointwise(Pointwise::Sub, &[score, penalty])
        }));
    }
    if problem.sinks {
        // A sink takes weight from a query that finds nothing of interest, and gives nothing back.
        options.sinks =
            Some(graph.tensor("sinks", contiguous(DataType::F32, [1, problem.heads, 1, 1])));
    }
    if problem.ragged && problem.value_dim.is_some() {
        // Offsets count elements, so rows of another width need their own.
        options.offsets_of_o = Some(graph.tensor("o_offsets", problem.offsets()));
    }
    if problem.lengths.is_some() {
        // Lengths are inputs like any other, so one plan serves sequences of any length.
        let spec = contiguous(DataType::I32, [problem.batch, 1, 1, 1]);
        options.lengths =
            Some(["q_lengths", "kv_lengths"].map(|name| graph.tensor(name, spec.clone())));
    }
    if problem.bias {
        // Its sizes are (batch, heads, queries, keys), and a size of 1 is shared.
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

    // In FP8 this also adds the scales as inputs, and the largest magnitudes as outputs.
    let results = graph.attention([q, k, v], &options);
    graph.output("o", results.o);
    if let Some(kept) = results.kept {
        graph.output("kept", kept);
    }
    graph
}

fn teach(args: &Args, problem: &Attend, run: &Run) -> Result<()> {
    require!(problem.op == Pass::Forward, "--op {}: that is run_attention_backward", problem.op);
    let graph = describe(args, problem);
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
        bytes(problem.spec("o").bytes())
    );
    run.note("scores_bytes", scores);

    let Some(handle) = run.gpu() else { return Ok(()) };
    // The inputs are a buffer for each tensor, and a `Vec<i32>` for lengths and offsets, which are
    // checked before they are uploaded. `Buffers` allocates o and the workspace, and calls `plan.bind`.
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs[0].execute(handle)?;
    let micros = run.expect(&packs)?;

    if problem.dtype == DType::F8 {
        let wide = Attend { dtype: DType::Bf16, ..problem.clone() };
        run.compare("bf16", &wide, |other| {
            let graphs = [describe(args, &wide)];
            other.target(&graphs);
            let chain = other.bind_chain(&other.verify_chain(&graphs, 1)?)?;
            let (gain, errors) = (
                other.time(&chain)? / micros,
                [run.error(&plans[0]), other.error(chain[0].plan())],
            );
            say!(
                "fp8      {gain:.2}× the speed of bf16, with an error of {:.1e} against {:.1e}",
                errors[0],
                errors[1]
            );
            Ok(())
        })?;
    }
    let longer = |step: u8| {
        let (seq_len, kv_len) = (problem.seq_len, problem.kv_len);
        let more = 64 * u64::from(step);
        Attend { seq_len: seq_len + more, kv_len: kv_len + more, ..problem.clone() }
    };
    let longer = Vec::from_iter((1..=args.more_lengths).map(longer));
    with_one_plan(args, &longer, run)?;
    with_a_kernel_cache(args, &longer, run)
}

/// A plan for the longest sequence serves every shorter one, if it takes the lengths as inputs.
fn with_one_plan(args: &Args, problems: &[Attend], run: &Run) -> Result<()> {
    let mut built = None;
    for length in problems.iter().map(|problem| problem.seq_len.max(problem.kv_len)) {
        let padded = problems[problems.len() - 1].with_length(length);
        run.compare(&format!("one plan, length {length}"), &padded, |run| {
            let graph = describe(args, &padded);
            let Some(target) = run.target([&graph]) else { return Ok(()) };
            let is_new = built.is_none();
            let (graph, candidates) = match &built {
                Some(built) => built,
                None => {
                    let graph = graph.build(target)?;
                    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
                    built.insert((graph, run.filter().build_first(&configs)))
                }
            };
            let time = duration(run.verify(graph, candidates.clone())?[0].build_time());
            say!(
                "one plan length {length} {}",
                if is_new { format!("builds in {time}") } else { "builds nothing".into() }
            );
            Ok(())
        })?;
    }
    Ok(())
}

/// A kernel cache shares one kernel between graphs. It is refused where it is known to be wrong.
fn with_a_kernel_cache(args: &Args, problems: &[Attend], run: &Run) -> Result<()> {
    let mut kernels = None;
    for longer in problems {
        let ran =
            run.compare(&format!("kernel cache, length {}", longer.seq_len), longer, |run| {
                let mut graph = describe(args, longer);
                let Some(target) = run.target([&graph]) else { return Ok(()) };
                let graph = run.filter().build_graph(graph.dynamic_shapes(), target)?;
                let kernels = match &mut kernels {
                    Some(kernels) => kernels,
                    None => kernels.insert(KernelCache::new(&graph)?),
                };
                let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
                let built = run.filter().build_first_with(&configs, |config| kernels.build(config));
                let plans = run.verify(&graph, built)?;
                say!(
                    "kernels  length {} builds in {}",
                    longer.seq_len,
                    duration(plans[0].build_time())
                );
                Ok(())
            })?;
        if ran.is_none() {
            break;
        }
    }
    Ok(())
}
