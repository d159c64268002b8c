//! Train a small network with cuDNN alone: y = conv(relu(conv(x, w1)), w2), fitted to a target.
//!
//! One step is seven small plans, and the GPU waits for the CPU to launch each of them. A CUDA graph
//! records the step once and replays it with a single launch.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use common::lesson::{Run, Sample, chain_table, say};
use common::ops::conv::Network;
use cudnn::{Buffers, Graph, GraphBuilder, Pointwise, Tensor};
use gpu::{Recording, Timer, Timing};

/// Run the forward pass, both gradients and the weight update of a two-layer network.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_training_step
  run_training_step --steps 200 --dtype bf16")]
struct Args {
    /// How many steps to train for
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=100_000))]
    steps: u32,
}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,16,16,16 --filter 32,16,3,3 --pad 1 --dtype f16 --layout nhwc",
        nvidia: None,
    }
    .run_on(|_: &Args, problem| Ok(Network::new(problem)?), teach)
}

/// The step as seven graphs. They pass tensors to each other by name.
pub fn describe(Network { first, second, .. }: &Network) -> Vec<GraphBuilder> {
    let x = ("x", first.x());
    let [h, target, dy, dh] = ["h", "target", "dy", "dh"].map(|name| (name, first.y()));
    let [w1, dw1] = ["w1", "dw1"].map(|name| (name, first.w()));
    let [w2, dw2] = ["w2", "dw2"].map(|name| (name, second.w()));
    let rank = first.input.len();
    let descend = |g: &mut GraphBuilder, [w, dw]: [Tensor; 2]| {
        let rate = g.scalar("learning_rate", rank);
        let step = g.pointwise(Pointwise::Mul, &[dw, rate]);
        g.pointwise(Pointwise::Sub, &[w, step])
    };
    vec![
        Graph::function("h", [&x, &w1], |g, [x, w]| {
            let sum = g.conv_fprop(x, w, first.conv());
            g.pointwise(Pointwise::Relu, &[sum])
        }),
        // The gradient of a squared error is the difference, so y itself need never be stored.
        Graph::function("dy", [&h, &w2, &target], |g, [h, w, target]| {
            let y = g.conv_fprop(h, w, second.conv());
            let (difference, scale) =
                (g.pointwise(Pointwise::Sub, &[y, target]), g.scalar("loss_scale", rank));
            g.pointwise(Pointwise::Mul, &[difference, scale])
        }),
        // dgrad carries the gradient back through a layer, and ReLU's backward is fused onto it.
        Graph::function("dh", [&dy, &w2, &h], |g, [dy, w, h]| {
            let unmasked = g.conv_dgrad(dy, w, second.conv(), &second.input);
            g.pointwise(Pointwise::ReluBackward, &[unmasked, h])
        }),
        Graph::function("dw2", [&h, &dy], |g, [h, dy]| {
            g.conv_wgrad(h, dy, second.conv(), &second.filter)
        }),
        Graph::function("dw1", [&x, &dh], |g, [x, dh]| {
            g.conv_wgrad(x, dh, first.conv(), &first.filter)
        }),
        Graph::function("w1_next", [&w1, &dw1], descend),
        Graph::function("w2_next", [&w2, &dw2], descend),
    ]
}

fn teach(args: &Args, network: &Network, run: &Run) -> Result<()> {
    let graphs = describe(network);
    if run.target(&graphs).is_none() {
        return Ok(());
    }
    chain_table(&graphs);
    // Each step is checked against what the ones before it stored.
    let plans = run.verify_chain(&graphs, 1)?;
    let Some(handle) = run.gpu() else { return Ok(()) };
    say!("checked  both updates, and every tensor on the way to them");

    // Tensors of one name are bound to one buffer, and one stream keeps the plans in order.
    let mut buffers = Buffers::new(run.inputs(&plans)?);
    let (packs, gpu) = (buffers.bind(&plans)?, handle.gpu());
    let launch_each = || packs.iter().try_for_each(|pack| pack.execute(handle));

    // While a stream is being captured, its work is recorded and does not run.
    let recording = Recording::capture(gpu, 1, &launch_each)?;
    let replay = || Ok(recording.replay()?);
    replay()?;
    run.expect(&packs)?;

    let timers = [Timer::without_graph(gpu, &launch_each)?, Timer::without_graph(gpu, &replay)?];
    let timings = Timing::with_rests(&timers, 15)?;
    let (launches, graph) = (timings[0].micros, timings[1].micros);
    say!("time     {launches:.1} µs a step launched plan by plan, {graph:.1} µs as a CUDA graph");
    run.note("step_us", serde_json::json!({"launches": launches, "cuda_graph": graph}));

    // A recording holds addresses, so new weights are copied to where it expects them.
    let mut losses = Vec::new();
    for _ in 0..args.steps {
        replay()?;
        buffers.get("w1")?.copy_from(buffers.get("w1_next")?)?;
        buffers.get("w2")?.copy_from(buffers.get("w2_next")?)?;
        losses.push(network.mean_squared_error(&run.read("dy", buffers.get("dy")?)?));
    }
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    say!("loss     {first:.4} at first, {last:.4} after {} steps", args.steps);
    run.note("losses", losses);
    ensure!(last < first, "the loss did not fall: it went from {first} to {last}");
    Ok(())
}
