//! Products of matrices: batches, transposes, narrow types, and epilogues fused onto the product.
//!
//! Try `--epilogue bias-gelu`, which also times the same steps as separate kernels.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{DType, Run, Sample, say};
use common::ops::matmul::{Epilogue, Matmul};
use cudnn::{Buffers, Graph, GraphBuilder, Pointwise};

/// Multiply matrices, and fuse a bias, GELU or SwiGLU onto the product.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_matmul --batch 4 --transpose b
  run_matmul --dtype f8 --epilogue bias-gelu
  run_matmul --dtype bf16 --weights i8 --m 32 --n 4096 --k 4096
  run_matmul --weights i4
  run_matmul --dtype f4 --device b200")]
struct Args {
    /// How many of the heuristics' plans to time
    #[arg(long, default_value_t = 8, value_name = "N")]
    plans: usize,
}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn describe(problem: &Matmul) -> GraphBuilder {
    // Nothing says "transposed". b is (B, K, N) either way, and its strides tell how it lies.
    let mut graph = Graph::builder();
    let [a, mut b] = [("a", problem.a()), ("b", problem.b())].map(|(name, spec)| {
        let stored = graph.tensor(name, spec);
        // Four bits have so little range that each block of values along K has a scale of its own.
        let Some((spec, block)) = problem.block_scales(name) else { return stored };
        let scales = graph.tensor(&format!("{name}_scales"), spec);
        graph.dequantize(stored, scales, block)
    });

    // Narrow weights take less memory traffic, and are widened as the kernel loads them.
    if problem.weights() != problem.dtype {
        if problem.block.is_none() {
            b = graph.pointwise(Pointwise::Identity, &[b]);
        }
        graph.with_type(b, problem.dtype.into());
    }
    let mut c = graph.matmul(a, b);

    // FP8 has so little range that each tensor is stored divided by a scale, which is undone here.
    // The scales must be on the GPU: cuBLAS's engine accepts them by value, and then fails.
    if problem.has_whole_scales() {
        for name in ["a_scale", "b_scale"] {
            let scale = graph.tensor(name, Matmul::scale_spec());
            c = graph.pointwise(Pointwise::Mul, &[c, scale]);
        }
    }
    if problem.has_bias() {
        let bias = graph.tensor("bias", problem.bias());
        c = graph.pointwise(Pointwise::Add, &[c, bias]);
    }
    match problem.epilogue {
        Epilogue::BiasGelu => c = graph.pointwise(Pointwise::Gelu, &[c]),
        // A kernel has one product, so SwiGLU's other one, `up`, comes from an earlier graph.
        Epilogue::Swiglu => {
            let gate = graph.pointwise(Pointwise::Swish, &[c]);
            let up = graph.tensor("up", problem.c());
            c = graph.pointwise(Pointwise::Mul, &[gate, up]);
        }
        Epilogue::None | Epilogue::Bias => {}
    }
    graph.output_as("c", c, problem.c().dtype());
    graph
}

fn teach(args: &Args, problem: &Matmul, run: &Run) -> Result<()> {
    let (earlier, graph) = (Vec::from_iter(problem.up_graph()), describe(problem));
    let graphs = [earlier.clone(), vec![graph.clone()]].concat();
    if run.target(&graphs).is_none() {
        return Ok(());
    }
    for (name, spec) in [("a", problem.a()), ("b", problem.b())] {
        say!("{name}        has the sizes {:?} and the strides {:?}", spec.dims(), spec.strides());
    }
    // Each graph gets the fastest of the heuristics' first few plans.
    let plans = run.verify_chain(&graphs, args.plans)?;
    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs.iter().try_for_each(|pack| pack.execute(handle))?;
    let fused = run.expect(&packs)?;

    // Fusing saves passes over c, but only a plain product may use cuBLAS's kernels. So measure.
    // On its own, a pointwise operation takes only one matrix, and no sums in i32.
    if problem.epilogue != Epilogue::None
        && problem.dtype != DType::I8
        && problem.batch == 1
        && problem.block.is_none()
    {
        let apart = [earlier, graph.split(problem.c().dtype())].concat();
        run.compare_unfused(&apart, Some(fused))?;
    }
    Ok(())
}
