//! Mamba's short convolution: `y[t] = act(b + Σⱼ w[j]·x[t − (K − 1) + j])`, for each channel.
//!
//! cuDNN 9.22 added direct calls for it, with no graph or plan. On any cuDNN 9 it is also a depthwise
//! convolution padded only at the start. It is bound by memory, so its yardstick is a device copy.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::Kernels;
use clap::Parser;
use common::harness::causal::{CausalFlags, Chains, Passes, Provider, print_rows};
use common::host::causal::Causal;
use common::{Activation, Bench, Harness, Layout};
use cudnn::causal::{Calls, InputGradients, Inputs, WeightOrder};
use cudnn::{Conv, Graph, VariantPack};

/// Run a causal conv1d forward and backward, and check every output.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_causal_conv1d
  run_causal_conv1d --layout nwh --width 7 --dtype bf16 --provider all
  run_causal_conv1d --bench --provider native")]
struct Args {
    #[command(flatten)]
    flags: CausalFlags,
    /// K, from 1 to 256
    #[arg(long, default_value_t = 4, conflicts_with = "bench", allow_negative_numbers = true)]
    width: u64,
    /// ncw (time last) or nwh (channels last)
    #[arg(long, default_value = "ncw", conflicts_with = "bench")]
    layout: Layout,
    /// identity or silu
    #[arg(long, default_value = "silu", conflicts_with = "bench")]
    activation: Activation,
}

fn main() -> ExitCode {
    let workload = |&Args { ref flags, width, layout, activation }: &Args| {
        Ok(Causal { sequence: flags.sequence()?, width, layout, activation }.checked()?)
    };
    common::harness::entry::run(env!("CARGO_BIN_NAME"), workload, Causal::neighbours, lesson)
}

fn lesson(args: &Args, causal: &Causal, harness: &Harness) -> Result<()> {
    let calls = args.flags.direct_calls(harness, |calls| calls.supports(&causal.conv1d()))?;
    let run = |provider, causal: &Causal, gpu: &Bench| match (provider, &calls) {
        (Provider::Cudnn, Ok(calls)) => direct(calls, causal, gpu),
        _ => native(causal, gpu, harness),
    };
    if args.flags.bench {
        args.flags.bench_conv1d(harness, &calls, run)?;
    } else {
        let providers = args.flags.providers(harness, calls.as_ref().err(), true)?;
        let wants_graphs = providers.contains(&Provider::Graph);
        let chains = wants_graphs.then(|| plan_graphs(causal, harness)).transpose()?;
        harness.on_gpu(|gpu| {
            providers.iter().try_for_each(|&provider| match (provider, &chains) {
                (Provider::Graph, Some(chains)) => execute_graphs(chains, causal, gpu),
                _ => run(provider, causal, gpu),
            })
        })?;
    }
    print_rows(harness);
    Ok(())
}

fn direct(calls: &Calls, causal: &Causal, gpu: &Bench) -> Result<()> {
    let (device, conv) = (gpu.device(), causal.conv1d());
    // The headers disagree on whether NWH weights are (K, D) or (D, K), so ask the library itself.
    let is_taps_first = causal.layout == Layout::Nhwc
        && gpu.nwh_weight_order(calls, &conv)? == WeightOrder::TapsFirst;
    gpu.relayout(&["w", "dw"], if is_taps_first { Layout::Chwn } else { Layout::Nchw })?;

    let (inputs, [y, dy], to) = buffers(gpu)?;
    let passes = Passes {
        provider: Provider::Cudnn,
        forward: &|| calls.forward(device, &conv, &inputs, &y),
        // cuDNN adds into dw and db. `Gradients::Overwrite` zeroes them first.
        backward: &|gradients| calls.backward(device, &conv, &inputs, &dy, &to, gradients),
        packs: [&[], &[]],
    };
    gpu.exercise(causal.into(), passes)
}

/// Our own kernels take the same buffers, and need no cuDNN.
fn native(causal: &Causal, gpu: &Bench, harness: &Harness) -> Result<()> {
    let kernels = Kernels::new(gpu.device(), &harness.nvrtc()?, causal.conv1d())
        .deterministic(harness.flags().deterministic);
    gpu.relayout(&["w", "dw"], causal.weight_layout())?;
    let (inputs, [y, dy], to) = buffers(gpu)?;
    let passes = Passes {
        provider: Provider::Native,
        forward: &|| Ok(kernels.forward(&inputs, &y)?),
        backward: &|gradients| Ok(kernels.backward(&inputs, &dy, &to, gradients)?),
        packs: [&[], &[]],
    };
    gpu.exercise(causal.into(), passes)
}

fn buffers(gpu: &Bench) -> Result<(Inputs, [gpu::Buffer; 2], InputGradients)> {
    let [x, w, b, y, dy, dx, dw, db] = gpu.buffers(["x", "w", "b", "y", "dy", "dx", "dw", "db"])?;
    Ok((Inputs { x, w, b }, [y, dy], InputGradients { dx, dw, db }))
}

/// With no direct calls, the forward pass is an fprop, and the backward pass a dgrad and a wgrad.
fn plan_graphs(causal: &Causal, harness: &Harness) -> Result<Chains> {
    // Sequences are images of height 1: (B, D, 1, L). dsum is the gradient before the activation.
    let [x, w, dsum] = causal.graph_operands();
    let (x_dims, w_dims) = (x.1.dims(), w.1.dims());

    // w is (D, 1, 1, K): one input channel for each filter makes D groups.
    // K − 1 zeros before the start, and none after the end, make it causal.
    let conv = || Conv::new(2).pad_unevenly(&[0, causal.width - 1], &[0, 0]);
    let mut graphs = vec![
        Graph::function("sum", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, conv())),
        Graph::function("dx", [&dsum, &w], |g, [dsum, w]| g.conv_dgrad(dsum, w, conv(), x_dims)),
        Graph::function("dw_now", [&x, &dsum], |g, [x, dsum]| {
            g.conv_wgrad(x, dsum, conv(), w_dims)
        }),
    ];
    // Small graphs do the rest: y from sum, dsum from dy, and the additions into dw and db.
    graphs.extend(causal.graphs_around_the_convolutions(harness.target()));

    // Each graph gets the first plan that its heuristics offer.
    Ok(Chains::in_order(causal, &harness.first_plans(&graphs)?))
}

fn execute_graphs(chains: &Chains, causal: &Causal, gpu: &Bench) -> Result<()> {
    let totals = causal.prepare_for_graphs(gpu)?;
    // Tensors of one name are bound to one buffer, so each plan reads what the earlier ones wrote.
    let (forward, backward) = (gpu.bind_each(&chains.forward)?, gpu.bind_each(&chains.backward)?);
    // They queue on one stream, which keeps them in order.
    let run = |packs: &[VariantPack]| packs.iter().try_for_each(|pack| pack.execute(gpu.handle()));
    let passes = Passes {
        provider: Provider::Graph,
        forward: &|| run(&forward),
        backward: &|gradients| totals.set_aside(gradients).and_then(|()| run(&backward)),
        packs: [&forward, &backward],
    };
    gpu.exercise(causal.into(), passes)
}
