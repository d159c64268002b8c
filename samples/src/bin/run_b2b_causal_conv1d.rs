//! Hyena's back-to-back block in one kernel: three short projections, a gate, a long filter, a gate.
//!
//! `pᵢ = conv(x[:, :, i], w_proj[:, i]); g = p₁·p₂; y = conv(g, w_mixer) + skip·g; y_gated = y·p₀`
//! Run as separate operations it would pass through memory five times more. It needs cuDNN 9.24.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::Kernels;
use clap::Parser;
use common::lesson::{Bench, Lesson, Sample, nvrtc};
use common::ops::causal::{self, BackToBack, Passes, Provider, ProviderFlags};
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
    Sample { name: env!("CARGO_BIN_NAME"), default: "", nvidia: None }.run_on(
        checked,
        |_| Vec::new(),
        teach,
    )
}

fn teach(args: &Args, block: &BackToBack, lesson: &Lesson) -> Result<()> {
    let calls = args.flags.direct_calls(lesson, |calls| calls.supports_b2b(&block.b2b()))?;
    let run = |provider, block: &BackToBack, bench: &Bench| match (provider, &calls) {
        (Provider::Cudnn, Ok(calls)) => direct(calls, block, bench),
        _ => native(block, bench, lesson),
    };
    if args.flags.bench {
        args.flags.bench_b2b(lesson, &calls, run)?;
    } else if lesson.target().handle().is_none() {
        // There is no graph here, and so nothing that a profile could plan.
        return causal::compute_on_host(lesson);
    } else {
        let providers = args.flags.providers(lesson, calls.as_ref().err(), false)?;
        let Some(bench) = lesson.bench()? else { return Ok(()) };
        providers.into_iter().try_for_each(|provider| run(provider, block, &bench))?;
    }
    causal::print_rows(lesson);
    Ok(())
}

fn direct(calls: &Calls, block: &BackToBack, bench: &Bench) -> Result<()> {
    let (device, shape) = (bench.handle().gpu(), block.b2b());
    let (inputs, [y, y_gated, dy], to) = buffers(bench)?;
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
    causal::exercise(bench, block, passes)
}

/// Our own kernels take the same buffers, and need no cuDNN.
fn native(block: &BackToBack, bench: &Bench, lesson: &Lesson) -> Result<()> {
    let kernels = Kernels::new(bench.handle().gpu(), &nvrtc(lesson.target().cudnn())?, block.b2b())
        .deterministic(lesson.flags().deterministic);
    let (inputs, [y, y_gated, dy], to) = buffers(bench)?;
    let passes = Passes {
        provider: Provider::Native,
        forward: &|| Ok(kernels.forward(&inputs, &y, &y_gated)?),
        backward: &|gradients| Ok(kernels.backward(&inputs, [&y, &dy], &to, gradients)?),
        packs: [&[], &[]],
        must_repeat: lesson.flags().deterministic,
    };
    causal::exercise(bench, block, passes)
}

fn buffers(bench: &Bench) -> Result<(B2bInputs, [gpu::Buffer; 3], B2bGradients)> {
    let [x, w_proj, w_mixer, skip] = causal::buffers(bench, ["x", "w_proj", "w_mixer", "skip"])?;
    let [dx, dw_proj, dw_mixer, dskip] =
        causal::buffers(bench, ["dx", "dw_proj", "dw_mixer", "dskip"])?;
    let to = B2bGradients { dx, dw_proj, dw_mixer, dskip };
    Ok((
        B2bInputs { x, w_proj, w_mixer, skip },
        causal::buffers(bench, ["y", "y_gated", "dy"])?,
        to,
    ))
}
