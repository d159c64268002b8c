//! The short causal convolution of Mamba: y[t] = act(b + Σⱼ w[j]·x[t − (K − 1) + j]), for each channel.
//!
//! cuDNN 9.22 added direct calls for it, with no graph or plan. On any cuDNN 9 it is also a depthwise
//! convolution padded only at the start. It is bound by memory, so its yardstick is a device copy.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::harness::causal::{CausalFlags, Passes, Provider, print_rows};
use common::host::causal::Causal;
use common::{Activation, Bench, Harness, Layout};
use cudnn::causal::{Calls, Gradients, InputGradients, Inputs, WeightOrder};
use cudnn::{Conv, DataType, Graph, GraphBuilder, Plan, Pointwise, TensorSpec};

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
    #[arg(long, default_value_t = 4, allow_negative_numbers = true)]
    width: u64,
    /// ncw (time last) or nwh (channels last)
    #[arg(long, default_value = "ncw")]
    layout: Layout,
    /// identity or silu
    #[arg(long, default_value = "silu")]
    activation: Activation,
}

fn main() -> ExitCode {
    let workload = |&Args { ref flags, width, layout, activation }: &Args| {
        Ok(Causal { sequence: flags.sequence()?, width, layout, activation }.checked()?)
    };
    common::harness::entry::run(env!("CARGO_BIN_NAME"), workload, lesson)
}

fn lesson(args: &Args, causal: &Causal, harness: &Harness) -> Result<()> {
    let calls = args.flags.direct_calls(harness, |calls| calls.supports(&causal.conv1d()))?;
    let providers = args.flags.providers(harness, calls.as_ref().err(), !args.flags.bench)?;
    let plans =
        providers.contains(&Provider::Graph).then(|| plan_graphs(causal, harness)).transpose()?;

    harness.on_gpu(|gpu| {
        providers.iter().try_for_each(|provider| match (provider, &calls, &plans) {
            (Provider::Cudnn, Ok(calls), _) => direct(calls, causal, gpu),
            (Provider::Graph, _, Some(plans)) => as_graphs(plans, causal, gpu),
            _ => Ok(()),
        })
    })?;
    print_rows(harness);
    Ok(())
}

fn direct(calls: &Calls, causal: &Causal, gpu: &Bench) -> Result<()> {
    let (device, conv) = (gpu.device(), causal.conv1d());
    // The headers disagree on whether NWH weights are (K, D) or (D, K), so ask the library itself.
    let order = || gpu.while_compiling("a probe", || calls.nwh_weight_order(device, &conv));
    let is_taps_first = causal.layout == Layout::Nhwc && order()? == WeightOrder::TapsFirst;
    gpu.relayout(&["w", "dw"], if is_taps_first { Layout::Chwn } else { Layout::Nchw })?;

    let [x, w, b, y, dy, dx, dw, db] = gpu.buffers(["x", "w", "b", "y", "dy", "dx", "dw", "db"])?;
    let (inputs, to) = (Inputs { x, w, b }, InputGradients { dx, dw, db });
    let passes = Passes {
        provider: Provider::Cudnn,
        forward: &|| calls.forward(device, &conv, &inputs, &y),
        // cuDNN adds into dw and db. `Gradients::Overwrite` zeroes them first.
        backward: &|gradients| calls.backward(device, &conv, &inputs, &dy, &to, gradients),
        packs: [&[], &[]],
    };
    gpu.exercise(causal.into(), passes, true)
}

/// The forward chain, then the backward one. Graphs pass tensors to each other by name.
fn plan_graphs(causal: &Causal, harness: &Harness) -> Result<[Vec<Plan>; 2]> {
    let ([batch, dim, len], dtype) = (causal.sequence.dims(), causal.sequence.dtype.into());
    let layout = if causal.layout == Layout::Nhwc {
        cudnn::Layout::ChannelsLast
    } else {
        cudnn::Layout::ChannelsFirst
    };
    let spec = |dtype: DataType, dims: [u64; 4]| TensorSpec::new(dtype, &dims, layout);
    let (rows, taps, channels) = ([batch, dim, 1, len], [dim, 1, 1, causal.width], [1, dim, 1, 1]);
    // One input channel for each filter makes D groups. K − 1 zeros before the start make it causal.
    let conv = || Conv::new(2).pad_unevenly(&[0, causal.width - 1], &[0, 0]);
    let is_silu = causal.activation == Activation::Swish;
    let dsum = if is_silu { "dsum" } else { "dy" };
    let [x, w, b] =
        [("x", rows), ("w", taps), ("b", channels)].map(|(name, dims)| (name, spec(dtype, dims)));
    let [sum, dy, dsum] = ["sum", "dy", dsum].map(|name| (name, spec(dtype, rows)));

    let convolutions = [
        Graph::function("sum", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, conv())),
        Graph::function("dx", [&dsum, &w], |g, [dsum, w]| g.conv_dgrad(dsum, w, conv(), &rows)),
        Graph::function("dw_now", [&x, &dsum], |g, [x, dsum]| g.conv_wgrad(x, dsum, conv(), &taps)),
    ];
    let add = |total: &str, dims, now_type| {
        let [before, now] = [("before", DataType::F32), ("now", now_type)]
            .map(|(when, dtype)| (format!("{total}_{when}"), spec(dtype, dims)));
        Graph::function(total, [&before, &now], |g, operands| {
            g.pointwise(Pointwise::Add, &operands)
        })
    };
    let mut sum_rows = Graph::builder();
    let summed = sum_rows.tensor(dsum.0, dsum.1.clone());
    let summed = sum_rows.sum(summed, &channels);
    sum_rows.output_as("db_now", summed, DataType::F32);
    let mut glue: Vec<GraphBuilder> = vec![
        Graph::function("y", [&sum, &b], |g, operands| {
            let t = g.pointwise(Pointwise::Add, &operands);
            if is_silu { g.pointwise(Pointwise::Swish, &[t]) } else { t }
        }),
        sum_rows,
        add("dw", taps, dtype),
        add("db", channels, DataType::F32),
    ];
    glue.extend(is_silu.then(|| {
        Graph::function("dsum", [&sum, &b, &dy], |g, [sum, b, dy]| {
            let t = g.pointwise(Pointwise::Add, &[sum, b]);
            g.pointwise(Pointwise::SwishBackward, &[dy, t])
        })
    }));

    // The glue is compiled at run time, which a profile cannot do.
    let convolutions = harness.first_plans(&convolutions)?;
    if harness.target().handle().is_none() {
        return Ok([convolutions, Vec::new()]);
    }
    let glue = harness.first_plans(&glue)?;
    let through_silu = glue.get(4).into_iter().flat_map(|dsum| [&convolutions[0], dsum]);
    let backward = through_silu.chain(&convolutions[1..]).chain(&glue[1..4]);
    Ok([vec![convolutions[0].clone(), glue[0].clone()], backward.cloned().collect()])
}

fn as_graphs(plans: &[Vec<Plan>; 2], causal: &Causal, gpu: &Bench) -> Result<()> {
    gpu.relayout(&["w", "dw"], Layout::Nchw)?;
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
    gpu.exercise(causal.into(), passes, true)
}
