//! Puts one convolution under strain. The smoke test is built from it, and reproduces with it.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use common::harness::report::Outcome;
use common::harness::timing::{self, Timing};
use common::host::data::{self, Fill};
use common::{Bench, ConvLesson, Harness, Problem, say};
use cudnn::{Heuristic, NumericalNote, VariantPack};

/// A drop in speed beyond this share is reported.
const SLOWDOWN: f64 = 0.1;

/// Check every plan of one convolution, or run its first plan under sustained load.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_stress --op wgrad --dtype bf16 --fill integers
  cudnn_stress --input 32,256,28,28 --filter 256,256,3,3 --pad 1 --soak 10m")]
struct Args {
    /// Check and time only the first plan
    #[arg(long)]
    first: bool,
    /// Run the first plan for this long, such as 90s or 10m, checking every result
    #[arg(long, value_name = "TIME", value_parser = common::harness::flags::duration)]
    soak: Option<Duration>,
}

fn main() -> ExitCode {
    let default = "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc";
    ConvLesson { name: env!("CARGO_BIN_NAME"), default, nvidia: None }.run(stress)
}

fn stress(args: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    let graph = problem.graph().build(harness.target())?;
    if args.first || args.soak.is_some() {
        let plan = harness.first_plan(&graph)?;
        harness.on_gpu(|gpu| {
            // Comparing on the host would leave the GPU idle most of the time.
            if args.soak.is_some() && harness.target().cudnn().nvrtc().is_some() {
                gpu.check_on_device(problem)?;
            }
            let pack = gpu.bind(&plan)?;
            gpu.verify(&pack, || pack.execute(gpu.handle()))?;
            args.soak.map_or(Ok(()), |length| soak(length, &pack, gpu, harness))
        })?;
        return Ok(());
    }

    let plans =
        harness.record(&graph, harness.build_in_parallel(&graph.heuristics(&Heuristic::ALL)?))?;
    harness.on_gpu(|gpu| {
        let (result, packs) = (problem.op.tensors()[2], gpu.check_all(gpu.bind_all(&plans)?)?);
        // Integers sum exactly in any order, so they would hide an order that varies.
        let rounding =
            data::generate(gpu.reference().tensors(), harness.flags().seed, Fill::Normal);
        rounding.iter().try_for_each(|(name, values)| gpu.write(name, values))?;
        for pack in
            packs.iter().filter(|pack| !pack.plan().notes().has(NumericalNote::NONDETERMINISTIC))
        {
            if !gpu.repeats(&[result], 3, &|| pack.execute(gpu.handle()))? {
                let reason = "it has no NONDETERMINISTIC note, and its bits differ between runs";
                harness.update_row(pack.plan(), |row| {
                    row.conclude(Outcome::Incorrect, Some(reason.into()))
                });
            }
        }
        gpu.reference().inputs().iter().try_for_each(|(name, values)| gpu.write(name, values))?;
        gpu.verify(&packs[0], || packs[0].execute(gpu.handle()))
    })?;
    Ok(())
}

fn soak(length: Duration, pack: &VariantPack, gpu: &Bench, harness: &Harness) -> Result<()> {
    let (started, run) = (Instant::now(), || pack.execute(gpu.handle()));
    let (mut checked, mut wrong, mut times) = (0u64, 0u64, Vec::new());
    // The speed is taken twenty times, evenly spaced, each right after a stretch of load.
    for stretch in 1..=20 {
        while started.elapsed() < length.mul_f64(f64::from(stretch) / 20.0) {
            checked += 1;
            wrong += u64::from(!gpu.check_pack(pack)?);
        }
        times.push(timing::interleaved(gpu.device(), &[&run], timing::CAREFUL)?[0].micros);
    }
    let quarters: Vec<f64> =
        times.chunks(5).map(|quarter| Timing::of(quarter.to_vec()).micros).collect();
    let (first, worst) = (quarters[0], quarters.iter().copied().fold(0.0, f64::max));
    say!(
        "soak     {checked} results checked, {wrong} wrong; {first:.1} µs at first, {worst:.1} µs at the slowest"
    );
    harness
        .detail("soak", serde_json::json!({"checked": checked, "wrong": wrong, "time_us": times}));
    if wrong > 0 {
        harness.fail(format!("{wrong} of {checked} results were wrong"));
    }
    if worst > first * (1.0 + SLOWDOWN) {
        harness.warn(format!("under load the time rose from {first:.1} to {worst:.1} µs: check the cooling and the power limit"));
    }
    Ok(())
}
