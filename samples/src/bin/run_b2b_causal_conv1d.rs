//! Hyena's back-to-back block in one kernel: three short projections, a gate, a long filter, a gate.
//!
//! `pᵢ = conv(x[:, :, i], w_proj[:, i]); g = p₁·p₂; y = conv(g, w_mixer) + skip·g; y_gated = y·p₀`
//! Run as separate operations it would pass through memory five times more. It needs cuDNN 9.24.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::Kernels;
use clap::Parser;
use common::harness::causal::{CausalFlags, Passes, Provider, print_rows};
use common::harness::entry;
use common::host::causal::BackToBack;
use common::{Bench, Harness, require};
use cudnn::causal::{B2bGradients, B2bInputs, Calls};

/// Run the back-to-back causal block forward and backward, and check every output.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_b2b_causal_conv1d
  run_b2b_causal_conv1d --mixer-width 128 --dtype bf16 --provider all
  run_b2b_causal_conv1d --bench --provider native")]
struct Args {
    #[command(flatten)]
    flags: CausalFlags,
    /// Kp, from 1 to 32
    #[arg(long, default_value_t = 3, conflicts_with = "bench", allow_negative_numbers = true)]
    proj_width: u64,
    /// Km, from 1 to 256
    #[arg(long, default_value_t = 7, conflicts_with = "bench", allow_negative_numbers = true)]
    mixer_width: u64,
}

fn main() -> ExitCode {
    let workload = |&Args { ref flags, proj_width, mixer_width }: &Args| {
        require!(
            flags.provider != Provider::Graph,
            "--provider graph: this block has cudnn and native"
        );
        Ok(BackToBack { sequence: flags.sequence()?, proj_width, mixer_width }.checked()?)
    };
    entry::run(env!("CARGO_BIN_NAME"), workload, |_| Vec::new(), lesson)
}

fn lesson(args: &Args, block: &BackToBack, harness: &Harness) -> Result<()> {
    let calls = args.flags.direct_calls(harness, |calls| calls.supports_b2b(&block.b2b()))?;
    let run = |provider, block: &BackToBack, gpu: &Bench| match (provider, &calls) {
        (Provider::Cudnn, Ok(calls)) => direct(calls, block, gpu),
        _ => native(block, gpu, harness),
    };
    if args.flags.bench {
        args.flags.bench_b2b(harness, &calls, run)?;
    } else if harness.target().handle().is_none() {
        // There is no graph here, and so nothing that a profile could plan.
        return entry::on_host(harness);
    } else {
        let providers = args.flags.providers(harness, calls.as_ref().err(), false)?;
        harness
            .on_gpu(|gpu| providers.iter().try_for_each(|&provider| run(provider, block, gpu)))?;
    }
    print_rows(harness);
    Ok(())
}

fn direct(calls: &Calls, block: &BackToBack, gpu: &Bench) -> Result<()> {
    let (device, shape) = (gpu.device(), block.b2b());
    let (inputs, [y, y_gated, dy], to) = buffers(gpu)?;
    let passes = Passes {
        provider: Provider::Cudnn,
        // A model uses y_gated. y is written only so that the backward pass need not compute it again.
        forward: &|| calls.b2b_forward(device, &shape, &inputs, &y, &y_gated),
        // dy is the gradient of y_gated, not of y.
        backward: &|gradients| {
            calls.b2b_backward(device, &shape, &inputs, [&y, &dy], &to, gradients)
        },
        packs: [&[], &[]],
    };
    gpu.exercise(block.into(), passes)
}

/// Our own kernels take the same buffers, and need no cuDNN.
fn native(block: &BackToBack, gpu: &Bench, harness: &Harness) -> Result<()> {
    let kernels = Kernels::new(gpu.device(), &harness.nvrtc()?, block.b2b())
        .deterministic(harness.flags().deterministic);
    let (inputs, [y, y_gated, dy], to) = buffers(gpu)?;
    let passes = Passes {
        provider: Provider::Native,
        forward: &|| Ok(kernels.forward(&inputs, &y, &y_gated)?),
        backward: &|gradients| Ok(kernels.backward(&inputs, [&y, &dy], &to, gradients)?),
        packs: [&[], &[]],
    };
    gpu.exercise(block.into(), passes)
}

fn buffers(gpu: &Bench) -> Result<(B2bInputs, [gpu::Buffer; 3], B2bGradients)> {
    let [x, w_proj, w_mixer, skip] = gpu.buffers(["x", "w_proj", "w_mixer", "skip"])?;
    let [dx, dw_proj, dw_mixer, dskip] = gpu.buffers(["dx", "dw_proj", "dw_mixer", "dskip"])?;
    let to = B2bGradients { dx, dw_proj, dw_mixer, dskip };
    Ok((B2bInputs { x, w_proj, w_mixer, skip }, gpu.buffers(["y", "y_gated", "dy"])?, to))
}
