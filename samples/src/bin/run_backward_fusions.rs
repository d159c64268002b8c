//! Fusions for the backward pass of batch norm → ReLU → convolution.
//!
//! Each saves a trip of a whole activation through memory. The first works on a dgrad's result as
//! it leaves, and the second on a wgrad's operand as it arrives.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Run, Sample, require};
use common::ops::conv::Problem;
use cudnn::Pointwise::{Add, Mul, Relu, ReluBackward};
use cudnn::{Buffers, DataType, Graph, GraphBuilder, Heuristic, Tensor, TensorSpec};

/// Fuse a ReLU's gradient and a batch norm's sums onto dgrad, and a scale, bias and ReLU into wgrad.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_backward_fusions
  run_backward_fusions --input 32,64,56,56 --filter 256,64,1,1 --dtype bf16")]
struct Args {}

fn main() -> ExitCode {
    let default = "--input 8,64,28,28 --filter 64,64,3,3 --pad 1";
    Sample { name: env!("CARGO_CRATE_NAME"), default, nvidia: None }.run(teach)
}

/// The batch norm's result, from its input x. Its statistics are folded into a scale and a bias.
fn normalised(graph: &mut GraphBuilder, x: Tensor, channels: &TensorSpec) -> Tensor {
    let [scale, bias] = ["scale", "bias"].map(|name| graph.tensor(name, channels.clone()));
    let scaled = graph.pointwise(Mul, &[x, scale]);
    graph.pointwise(Add, &[scaled, bias])
}

fn data_gradient(problem: &Problem, channels: &TensorSpec) -> GraphBuilder {
    let mut graph = Graph::builder();
    let (dy, w) = (graph.tensor("dy", problem.y()), graph.tensor("w", problem.w()));
    let d_active = graph.conv_dgrad(dy, w, problem.conv(), problem.x().dims());
    // The ReLU's input is computed again, which costs less than keeping it.
    let x = graph.tensor("x", problem.x());
    let z = normalised(&mut graph, x, channels);
    let dz = graph.pointwise(ReluBackward, &[d_active, z]);
    // A batch norm's backward pass starts from these two sums over each channel.
    let weighted = graph.pointwise(Mul, &[dz, x]);
    let [dscale, dbias] = [weighted, dz].map(|terms| graph.sum(terms, channels.dims()));
    graph.output("dz", dz);
    graph.output_as("dscale", dscale, DataType::F32).output_as("dbias", dbias, DataType::F32);
    graph
}

fn weight_gradient(problem: &Problem, channels: &TensorSpec) -> GraphBuilder {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", problem.x());
    let z = normalised(&mut graph, x, channels);
    let active = graph.pointwise(Relu, &[z]);
    // Tensor cores take their operands in the narrow type.
    graph.with_type(active, problem.dtype.into());
    let dy = graph.tensor("dy", problem.y());
    let dw = graph.conv_wgrad(active, dy, problem.conv(), problem.w().dims());
    graph.output("dw", dw);
    graph
}

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    require!(
        problem.dtype.bytes() > 1,
        "--dtype {}: gradients need 16 bits or more",
        problem.dtype
    );
    let mut dims = vec![1; problem.input.len()];
    dims[1] = problem.input[1];
    let channels = problem.layout.spec(problem.dtype, &dims);
    let graphs = [data_gradient(problem, &channels), weight_gradient(problem, &channels)];
    let Some(target) = run.target(&graphs) else { return Ok(()) };
    // The two share their inputs' names, and so their memory. Each is planned as in lesson 1.
    let mut plans = Vec::new();
    for graph in &graphs {
        let graph = graph.build(target)?;
        let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
        plans.extend(run.verify(&graph, run.filter().build_first(&configs))?);
    }

    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs.iter().try_for_each(|pack| pack.execute(handle))?;
    let fused = run.expect(&packs)?;
    let apart = graphs.iter().flat_map(|graph| graph.split(problem.dtype.into()));
    run.compare_unfused(&Vec::from_iter(apart), Some(fused))
}
