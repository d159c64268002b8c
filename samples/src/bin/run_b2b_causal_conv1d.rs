//! Hyena's back-to-back block in one kernel: three short projections, a gate, a long filter, a gate.
//!
//! `pᵢ = conv(x[:, :, i], w_proj[:, i]); g = p₁·p₂; y = conv(g, w_mixer) + skip·g; y_gated = y·p₀`
//! Run as separate operations it would pass through memory five times more. It needs cuDNN 9.24.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::Kernels;
use clap::Parser;
use common::lesson::causal::{self, Passes, Provider, ProviderFlags};
use common::lesson::{AnyProblem, Run, Sample, nvrtc};
use common::ops::causal::BackToBack;
use cudnn::causal::{B2bGradients, B2bInputs, Calls};

/// Run the back-to-back causal block forward and backward, and check every output.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_b2b_causal_conv1d
  run_b2b_causal_conv1d --mixer-width 128 --dtype bf16 --provider all
  run_b2b_causal_conv1d --bench --provider native")]
struct Args {
    #[command(flatten)]
    flags: ProviderFlags,
}

fn main() -> ExitCode {
    let checked = |args: &Args, block| Ok(args.flags.require_provider(false).map(|()| block)?);
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run_on(checked, teach)
}

fn teach(args: &Args, block: &BackToBack, run: &Run) -> Result<()> {
    // It is checked against a graph of plain operations that says the same.
    if run.target(&block.formula()).is_none() {
        return Ok(());
    }
    let calls = args.flags.direct_calls(run, |calls| calls.supports_b2b(&block.b2b()))?;
    let exercise = |provider, block: &BackToBack, run: &Run| match (provider, &calls) {
        (Provider::Cudnn, Ok(calls)) => direct(calls, block, run),
        _ => native(block, run),
    };
    if args.flags.bench {
        args.flags.bench_b2b(run, &calls, exercise)?;
    } else if run.gpu().is_none() {
        // No engine runs that graph, so a device profile has nothing to plan.
        return run.compute_on_host();
    } else {
        let providers = args.flags.providers(run, calls.as_ref().err(), None)?;
        providers.into_iter().try_for_each(|provider| exercise(provider, block, run))?;
    }
    causal::print_rows(run);
    Ok(())
}

fn direct(calls: &Calls, block: &BackToBack, run: &Run) -> Result<()> {
    let (device, shape) = (run.rig()?.memory.gpu(), block.b2b());
    let (inputs, [y, y_gated, dy], to) = buffers(run)?;
    let passes = Passes {
        provider: Provider::Cudnn,
        // A model uses y_gated. y is written only so that the backward pass need not compute it again.
        forward: &|| calls.b2b_forward(device, &shape, &inputs, &y, &y_gated),
        // dy is the gradient of y_gated, not of y.
        backward: &|gradients| {
            calls.b2b_backward(device, &shape, &inputs, [&y, &dy], &to, gradients)
        },
        packs: [&[], &[]],
        must_repeat: false,
    };
    causal::exercise(run, block, passes)
}

/// Our own kernels take the same buffers, and need no cuDNN.
fn native(block: &BackToBack, run: &Run) -> Result<()> {
    let kernels = Kernels::new(run.rig()?.memory.gpu(), &nvrtc(run.device().cudnn())?, block.b2b())
        .deterministic(run.flags.deterministic);
    let (inputs, [y, y_gated, dy], to) = buffers(run)?;
    let passes = Passes {
        provider: Provider::Native,
        forward: &|| Ok(kernels.forward(&inputs, &y, &y_gated)?),
        backward: &|gradients| Ok(kernels.backward(&inputs, [&y, &dy], &to, gradients)?),
        packs: [&[], &[]],
        must_repeat: run.flags.deterministic,
    };
    causal::exercise(run, block, passes)
}

fn buffers(run: &Run) -> Result<(B2bInputs, [gpu::Buffer; 3], B2bGradients)> {
    let [x, w_proj, w_mixer, skip] = causal::buffers(run, ["x", "w_proj", "w_mixer", "skip"])?;
    let [dx, dw_proj, dw_mixer, dskip] =
        causal::buffers(run, ["dx", "dw_proj", "dw_mixer", "dskip"])?;
    let to = B2bGradients { dx, dw_proj, dw_mixer, dskip };
    Ok((B2bInputs { x, w_proj, w_mixer, skip }, causal::buffers(run, ["y", "y_gated", "dy"])?, to))
}
