//! Mamba's short convolution: `y[t] = act(b + Σⱼ w[j]·x[t − (K − 1) + j])`, for each channel.
//!
//! cuDNN 9.22 added direct calls for it, with no graph or plan. On any cuDNN 9 it is also a depthwise
//! convolution padded only at the start. It is bound by memory, so its yardstick is a device copy.

use std::process::ExitCode;

use anyhow::Result;
use causal_kernels::Kernels;
use clap::Parser;
use common::harness::causal::{CausalFlags, Passes, Provider, print_rows};
use common::host::causal::Causal;
use common::{Activation, Bench, Harness, Layout};
use cudnn::Layout::{ChannelsFirst, ChannelsLast};
use cudnn::causal::{Calls, Gradients, InputGradients, Inputs, WeightOrder};
use cudnn::{Conv, DataType, Graph, Plan, Pointwise, TensorSpec};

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
        let plans = providers
            .contains(&Provider::Graph)
            .then(|| plan_graphs(causal, harness))
            .transpose()?;
        harness.on_gpu(|gpu| {
            providers.iter().try_for_each(|&provider| match (provider, &plans) {
                (Provider::Graph, Some(plans)) => as_graphs(plans, causal, gpu),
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

/// The forward chain, then the backward one. Graphs pass tensors to each other by name.
fn plan_graphs(causal: &Causal, harness: &Harness) -> Result<[Vec<Plan>; 2]> {
    let ([batch, dim, len], dtype) = (causal.sequence.dims(), causal.sequence.dtype.into());
    // With one channel both layouts are the same memory, and only channels-first always plans.
    let layout =
        if causal.layout == Layout::Nhwc && dim > 1 { ChannelsLast } else { ChannelsFirst };
    let tensor = |name, dims: &[u64]| (name, TensorSpec::new(dtype, dims, layout));
    let is_silu = causal.activation == Activation::Swish;
    let dsum_name = if is_silu { "dsum" } else { "dy" };

    // One input channel for each filter makes D groups. K − 1 zeros before the start make it causal.
    let conv = || Conv::new(2).pad_unevenly(&[0, causal.width - 1], &[0, 0]);
    let (rows, taps, one_tap) = ([batch, dim, 1, len], [dim, 1, 1, causal.width], [dim, 1, 1, 1]);
    let (w, [x, dsum, ones]) =
        (tensor("w", &taps), ["x", dsum_name, "ones"].map(|name| tensor(name, &rows)));
    let convolutions = [
        Graph::function("sum", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, conv())),
        Graph::function("dx", [&dsum, &w], |g, [dsum, w]| g.conv_dgrad(dsum, w, conv(), &rows)),
        Graph::function("dw_now", [&x, &dsum], |g, [x, dsum]| g.conv_wgrad(x, dsum, conv(), &taps)),
    ];

    // Channels first, pointwise engines take only a matrix, so there each row gets its own bias.
    let (sum_dims, b) = match layout {
        ChannelsLast => (rows.to_vec(), tensor("b", &[1, dim, 1, 1])),
        _ => (vec![1, batch * dim, len], tensor("row_b", &[1, batch * dim, 1])),
    };
    let [sum, dy] = ["sum", "dy"].map(|name| tensor(name, &sum_dims));
    // wgrad overwrites, so accumulating is a graph too. A lone element plans only as a matrix.
    let add = |total: &str, count: u64| {
        let dims: &[u64] = if count > 1 { &[1, count, 1, 1] } else { &[1, 1, 1] };
        let [before, now] = [("before", DataType::F32), ("now", dtype)].map(|(when, dtype)| {
            (format!("{total}_{when}"), TensorSpec::new(dtype, dims, ChannelsLast))
        });
        Graph::function(total, [&before, &now], |g, both| g.pointwise(Pointwise::Add, &both))
    };
    let mut glue = vec![
        Graph::function("y", [&sum, &b], |g, operands| {
            let t = g.pointwise(Pointwise::Add, &operands);
            if is_silu { g.pointwise(Pointwise::Swish, &[t]) } else { t }
        }),
        // A bias is a filter of one tap, on an input of ones.
        Graph::function("db_now", [&ones, &dsum], |g, [ones, dsum]| {
            g.conv_wgrad(ones, dsum, Conv::new(2), &one_tap)
        }),
        add("dw", dim * causal.width),
        add("db", dim),
    ];
    glue.extend((layout == ChannelsFirst).then(|| {
        let (ones, b) = (tensor("ones", &[batch, dim, 1, 1]), tensor("b", &one_tap));
        Graph::function("row_b", [&ones, &b], |g, [ones, b]| g.conv_fprop(ones, b, Conv::new(2)))
    }));
    glue.extend(is_silu.then(|| {
        Graph::function("dsum", [&sum, &b, &dy], |g, [sum, b, dy]| {
            let t = g.pointwise(Pointwise::Add, &[sum, b]);
            g.pointwise(Pointwise::SwishBackward, &[dy, t])
        })
    }));

    // The glue is compiled at run time, which a profile cannot do.
    glue.retain(|_| harness.target().handle().is_some());
    let plans = harness.first_plans(&[&convolutions[..], &glue].concat())?;
    // Each plan is known by the tensor that it writes.
    let chain = |results: &[&str]| {
        let writes = |plan: &&Plan, name: &str| {
            plan.graph().tensors().last().is_some_and(|last| last.name == name)
        };
        results
            .iter()
            .filter_map(|name| plans.iter().find(|plan| writes(plan, name)))
            .cloned()
            .collect()
    };
    // The first three take dy back through SiLU.
    let backward = ["row_b", "sum", "dsum", "dx", "dw_now", "db_now", "dw", "db"];
    Ok([chain(&["row_b", "sum", "y"]), chain(&backward[if is_silu { 0 } else { 3 }..])])
}

fn as_graphs(plans: &[Vec<Plan>; 2], causal: &Causal, gpu: &Bench) -> Result<()> {
    gpu.relayout(&["w", "dw"], Layout::Nchw)?;
    gpu.add_ones("ones", causal.sequence.dtype, causal.conv1d().sizes.elements())?;
    let packs = gpu.bind_each(&plans.concat())?;
    let (forward, backward) = packs.split_at(plans[0].len());
    let run =
        |packs: &[cudnn::VariantPack]| packs.iter().try_for_each(|pack| pack.execute(gpu.handle()));
    let totals = [gpu.buffers(["dw", "dw_before"])?, gpu.buffers(["db", "db_before"])?];
    let passes = Passes {
        provider: Provider::Graph,
        forward: &|| run(forward),
        // A plan cannot write a buffer that it reads, so the old totals are copied aside.
        backward: &|gradients| {
            for [total, before] in &totals {
                if gradients == Gradients::Accumulate {
                    before.copy_from(total)?
                } else {
                    before.fill(0)?
                }
            }
            run(backward)
        },
        packs: [forward, backward],
    };
    gpu.exercise(causal.into(), passes)
}
