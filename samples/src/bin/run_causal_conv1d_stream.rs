//! Serving a causal conv1d: prefill packed prompts, and then decode one token at a time.
//!
//! All that a sequence must remember is its last K − 1 inputs, its state. A server keeps those in a
//! cache, and tells the kernels each sequence's slot there. cuDNN has no such calls, so these are ours.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::stream::{Filter, Layer, Packed, PackedGradients, Rows, States, Streaming};
use causal_kernels::{Conv1d, Gradients};
use clap::Parser;
use common::lesson::causal::{self, Timed};
use common::lesson::{AnyProblem, Pass, Run, Sample, nvrtc, say};
use common::ops::causal::Streamed;
use gpu::Buffer;
use rand::SeedableRng;
use rand::seq::SliceRandom;

/// Prefill packed sequences, decode through a cache of states, and compare with one pass over each.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_causal_conv1d_stream
  run_causal_conv1d_stream --lengths 1,0,900 --steps 20 --width 7 --dtype bf16
  run_causal_conv1d_stream --steps 0 --op backward")]
struct Args {
    /// Time the benchmark's shapes, beside a device copy
    #[arg(long, conflicts_with_all = ["Streamed", "dump", "load"])]
    bench: bool,
}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn teach(args: &Args, problem: &Streamed, run: &Run) -> Result<()> {
    // It is checked against a graph of plain operations that says the same.
    if run.target(&problem.formula()).is_none() {
        return Ok(());
    }
    if args.bench {
        causal::bench_stream(run, serve)?;
    } else {
        say!("offsets  {:?} are the rows at which the prompts start and end", problem.offsets());
        say!("slots    {:?} are their places in the cache", slots(problem, run));
        if run.gpu().is_none() {
            return run.compute_on_host();
        }
        serve(problem, run)?;
        say!(
            "Token by token, through the states, the result equals one pass over each whole sequence."
        );
    }
    causal::print_rows(run);
    Ok(())
}

/// Requests come and go, so a real cache has free slots, and its used ones are in no order.
fn slots(problem: &Streamed, run: &Run) -> Vec<i32> {
    let mut slots: Vec<i32> = (0..2 * problem.sequences() as i32).collect();
    slots.shuffle(&mut rand_chacha::ChaCha8Rng::seed_from_u64(run.flags.seed));
    slots.split_off(problem.sequences() as usize)
}

fn serve(problem: &Streamed, run: &Run) -> Result<()> {
    let (gpu, Conv1d { sizes, width, activation, .. }) =
        (run.rig()?.memory.gpu(), problem.whole().conv1d());
    let (dim, element, sequences, offsets) =
        (sizes.dim, sizes.element, sizes.batch, problem.offsets());
    let kernels = Streaming::new(
        gpu,
        &nvrtc(run.device().cudnn())?,
        Layer { dim, width, element, activation },
    )?;
    let [x, w, b, y] = causal::buffers(run, ["x", "w", "b", "y"])?;
    let filter = Filter { w: w.into(), b: b.into() };
    let upload =
        |numbers: &[i32]| gpu.upload(&Vec::from_iter(numbers.iter().flat_map(|n| n.to_le_bytes())));
    // A token is a row of D channels. The prompts' rows come first, and then each step's.
    let from_row = |all: &Buffer, row: u64| {
        let rest = all.slice((row * dim * element.bytes()) as usize..all.len());
        rest.map(|rest| Rows::new(rest, dim))
    };

    let (count, stride) = (2 * sequences, (width - 1) * dim);
    let memory = gpu.alloc((count * stride * element.bytes()) as usize)?.into();
    let cache = States { memory, count, stride, slots: Some(upload(&slots(problem, run))?.into()) };

    // With no initial states each prompt starts from zeros. Its final state goes to its slot.
    let tokens = offsets[offsets.len() - 1] as u64;
    let prompts = Packed {
        x: Rows::new(&x, dim),
        tokens,
        offsets: upload(&offsets)?.into(),
        sequences,
        initial: None,
    };
    let last = (problem.steps > 0).then_some(&cache);
    let prefill = || Ok(kernels.forward(&filter, &prompts, &Rows::new(&y, dim), last)?);

    // A step takes one token of each sequence, and moves the states on in place.
    let step = |number: u64| {
        let row = tokens + number * sequences;
        Ok(kernels.step(
            &filter,
            &from_row(&x, row)?,
            [sequences, 1],
            &cache,
            &from_row(&y, row)?,
        )?)
    };
    if problem.op == Pass::Forward {
        let (all, one_step) =
            (|| prefill().and_then(|()| (0..problem.steps).try_for_each(step)), || step(0));
        let calls = [(tokens, Timed::Forward(&prefill)), (problem.steps, Timed::Step(&one_step))];
        let calls =
            Vec::from_iter(calls.into_iter().filter_map(|(size, call)| (size > 0).then_some(call)));
        return causal::check_and_time(run, problem, &all, &calls);
    }

    // Training takes the same packed batch.
    let [dy, dx, dw, db] = causal::buffers(run, ["dy", "dx", "dw", "db"])?;
    let (dy, dx) = (Rows::new(dy, dim), Rows::new(dx, dim));
    let to = PackedGradients { dx, dw: dw.into(), db: db.into(), d_initial: None };
    let backward = |how| Ok(kernels.backward(&filter, &prompts, (&dy, None), &to, how)?);
    let both = || prefill().and_then(|()| backward(Gradients::Overwrite));
    causal::check_and_time(
        run,
        problem,
        &both,
        &[Timed::Forward(&prefill), Timed::Backward(&|| backward(Gradients::Accumulate))],
    )
}
