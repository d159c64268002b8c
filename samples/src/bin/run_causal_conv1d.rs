//! Mamba's short convolution: `y[t] = act(b + Σⱼ w[j]·x[t − (K − 1) + j])`, for each channel.
//!
//! cuDNN 9.22 added direct calls for it, with no graph or plan. On any cuDNN 9 it is also a depthwise
//! convolution padded only at the start. It is bound by memory, so its yardstick is a device copy.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::{Kernels, Reverse};
use clap::Parser;
use common::lesson::causal::{self, Others, Passes, Provider, ProviderFlags, Totals};
use common::lesson::{AnyProblem, Layout, Run, Sample, execute, nvrtc, require};
use common::ops::causal::{Causal, Chains};
use cudnn::causal::{Calls, InputGradients, Inputs, MAX_WIDTH, WeightOrder};
use cudnn::{Conv, Graph, GraphBuilder};

/// Run a causal conv1d forward and backward, and check every output.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_causal_conv1d
  run_causal_conv1d --layout nwh --width 7 --dtype bf16 --provider all
  run_causal_conv1d --width 1024 --seq-len 4096 --provider fft
  run_causal_conv1d --bench --provider native")]
struct Args {
    #[command(flatten)]
    flags: ProviderFlags,
}

fn main() -> ExitCode {
    let checked = |args: &Args, causal: Causal| {
        let fits = args.flags.provider != Provider::Native || causal.width <= MAX_WIDTH;
        require!(fits, "--width {}: our kernels take 1 to {MAX_WIDTH}", causal.width);
        Ok(args.flags.require_provider(true).map(|()| causal)?)
    };
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run_on(checked, teach)
}

fn teach(args: &Args, causal: &Causal, run: &Run) -> Result<()> {
    // It is checked against a graph of plain operations that says the same.
    if run.target(&causal.formula()).is_none() {
        return Ok(());
    }
    let conv = causal.conv1d();
    let calls = args.flags.direct_calls(run, |calls| calls.supports(&conv))?;
    let exercise = |provider, causal: &Causal, run: &Run| match (provider, &calls) {
        (Provider::Cudnn, Ok(calls)) => direct(calls, causal, run),
        _ => native(causal, run),
    };
    if args.flags.bench {
        args.flags.bench_conv1d(run, &calls, exercise)?;
    } else {
        // For long filters cuDNN 9.26 added calls that go through a Fourier transform.
        let fft = args.flags.direct_calls(run, |calls| calls.supports_fft(&conv))?;
        let others = Others { width: conv.width, no_fft: fft.as_ref().err() };
        let providers = args.flags.providers(run, calls.as_ref().err(), Some(others))?;
        // Each graph gets the first plan that its heuristics offer.
        let graphs =
            if providers.contains(&Provider::Graph) { describe(causal) } else { Vec::new() };
        let chains = Chains::in_order(causal, &run.plan_chain(&graphs)?);
        if run.gpu().is_none() {
            return Ok(());
        }
        providers.into_iter().try_for_each(|provider| match (provider, &fft) {
            (Provider::Fft, Ok(calls)) => through_fft(calls, causal, run),
            (Provider::Graph, _) => execute_graphs(&chains, causal, run),
            _ => exercise(provider, causal, run),
        })?;
    }
    causal::print_rows(run);
    Ok(())
}

fn direct(calls: &Calls, causal: &Causal, run: &Run) -> Result<()> {
    let (device, conv) = (run.rig()?.memory.gpu(), causal.conv1d());
    // The headers disagree on whether NWH weights are (K, D) or (D, K), so ask the library itself.
    let order = match causal.layout {
        Layout::Nhwc => causal::nwh_weight_order(run, calls, &conv)?,
        _ => WeightOrder::ChannelsFirst,
    };
    causal::set_weight_layout(run, causal, order)?;

    let (inputs, [y, dy], to) = buffers(run)?;
    let passes = Passes {
        provider: Provider::Cudnn,
        forward: &|| calls.forward(device, &conv, &inputs, &y),
        // cuDNN adds into dw and db. `Gradients::Overwrite` zeroes them first.
        backward: &|gradients| calls.backward(device, &conv, &inputs, &dy, &to, gradients),
        packs: [&[], &[]],
        must_repeat: false,
    };
    causal::exercise(run, causal, passes)
}

/// Our own kernels take the same buffers, and need no cuDNN.
fn native(causal: &Causal, run: &Run) -> Result<()> {
    let kernels =
        Kernels::new(run.rig()?.memory.gpu(), &nvrtc(run.device().cudnn())?, causal.conv1d())
            .deterministic(run.flags.deterministic);
    causal::set_weight_layout(run, causal, causal.weight_order())?;
    let (inputs, [y, dy], to) = buffers(run)?;
    let passes = Passes {
        provider: Provider::Native,
        forward: &|| Ok(kernels.forward(&inputs, &y)?),
        backward: &|gradients| Ok(kernels.backward(&inputs, &dy, &to, gradients)?),
        packs: [&[], &[]],
        must_repeat: run.flags.deterministic,
    };
    causal::exercise(run, causal, passes)
}

fn buffers(run: &Run) -> Result<(Inputs, [gpu::Buffer; 2], InputGradients)> {
    let [x, w, b, y, dy, dx, dw, db] =
        causal::buffers(run, ["x", "w", "b", "y", "dy", "dx", "dw", "db"])?;
    Ok((Inputs { x, w, b }, [y, dy], InputGradients { dx, dw, db }))
}

/// With no direct calls, the forward pass is an fprop, and the backward pass a dgrad and a wgrad.
fn describe(causal: &Causal) -> Vec<GraphBuilder> {
    // Sequences are images of height 1: (B, D, 1, L). dsum is the gradient before the activation.
    let [x, w, dsum] = causal.graph_operands();
    let (x_dims, w_dims) = (x.1.dims(), w.1.dims());

    // w is (D, 1, 1, K): one input channel for each filter makes D groups.
    // K − 1 zeros before the start, and none after the end, make it causal.
    let conv = || Conv::new(2).pad_unevenly(&[0, causal.width - 1], &[0, 0]);
    let convolutions = [
        Graph::function("sum", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, conv())),
        Graph::function("dx", [&dsum, &w], |g, [dsum, w]| g.conv_dgrad(dsum, w, conv(), x_dims)),
        Graph::function("dw_now", [&x, &dsum], |g, [x, dsum]| {
            g.conv_wgrad(x, dsum, conv(), w_dims)
        }),
    ];
    // Small graphs do the rest: y from sum, dsum from dy, and the additions into dw and db.
    causal.in_running_order(convolutions)
}

fn execute_graphs(chains: &Chains, causal: &Causal, run: &Run) -> Result<()> {
    causal::set_weight_layout(run, causal, WeightOrder::ChannelsFirst)?;
    // Tensors of one name are bound to one buffer, so each plan reads what the earlier ones wrote.
    let (forward, backward) = (run.bind_chain(&chains.forward)?, run.bind_chain(&chains.backward)?);
    let totals = Totals::of(run)?;
    // They queue on one stream, which keeps them in order.
    let passes = Passes {
        provider: Provider::Graph,
        forward: &|| execute(&forward),
        backward: &|gradients| totals.set_aside(gradients).and_then(|()| execute(&backward)),
        packs: [&forward, &backward],
        must_repeat: run.flags.deterministic,
    };
    causal::exercise(run, causal, passes)
}

/// The FFT calls only convolve, and want the taps in the opposite order. Small graphs around them
/// add the bias, apply the activation and accumulate the gradients.
fn through_fft(calls: &Calls, causal: &Causal, run: &Run) -> Result<()> {
    let plans = &run.plan_chain(&causal.in_running_order([]))?;
    causal::set_weight_layout(run, causal, WeightOrder::ChannelsFirst)?;
    let (chains, memory, conv) =
        (Chains::in_order(causal, plans), &run.rig()?.memory, causal.conv1d());
    let (forward, backward) = (run.bind_chain(&chains.forward)?, run.bind_chain(&chains.backward)?);
    let [x, w, dsum, sum, dx, dw_now] =
        causal::buffers(run, ["x", "w", causal.graph_operands()[2].0, "sum", "dx", "dw_now"])?;
    let reversed = |name| memory.buffer_or_new(name, w.len() as u64);
    let (w_reversed, dw_reversed) = (reversed("w reversed")?, reversed("dw reversed")?);
    let fft = calls.fft(memory.gpu(), &conv)?;
    let (reverse, totals) =
        (Reverse::new(memory.gpu(), &nvrtc(run.device().cudnn())?, conv)?, Totals::of(run)?);
    let convolve = || {
        reverse.copy(&w, &w_reversed)?;
        fft.forward([&x, &w_reversed], &sum)
    };
    // The sum is still there from the forward pass. The last two plans add to dw and db.
    let (before, after) = backward.split_at(backward.len() - 2);
    let passes = Passes {
        provider: Provider::Fft,
        forward: &|| convolve().and_then(|()| execute(&forward)),
        backward: &|gradients| {
            totals.set_aside(gradients)?;
            execute(before)?;
            fft.backward([&x, &w_reversed, &dsum], [&dx, &dw_reversed])?;
            reverse.copy(&dw_reversed, &dw_now)?;
            execute(after)
        },
        packs: [&[], &[]],
        must_repeat: false,
    };
    causal::exercise(run, causal, passes)
}
