//! Products of matrices: batches, transposes, narrow types, and epilogues fused onto the product.
//!
//! Try `--epilogue bias-gelu`, which also times the same steps as separate kernels.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{DType, Lesson, Sample, say};
use common::ops::matmul::{Epilogue, Matmul};
use cudnn::{Graph, GraphBuilder, Pointwise};

/// Multiply matrices, and fuse a bias, GELU or SwiGLU onto the product.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_matmul --batch 4 --transpose b
  run_matmul --dtype f8 --epilogue bias-gelu
  run_matmul --dtype bf16 --weights i8 --m 32 --n 4096 --k 4096")]
struct Args {
    /// How many of the heuristics' plans to time
    #[arg(long, default_value_t = 8, value_name = "N")]
    plans: usize,
}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_BIN_NAME"), default: "", nvidia: None }.run(teach)
}

fn describe(problem: &Matmul) -> GraphBuilder {
    // Nothing says "transposed". b is (B, K, N) either way, and its strides tell how it lies.
    let mut graph = Graph::builder();
    let a = graph.tensor("a", problem.a().spec());
    let mut b = graph.tensor("b", problem.b().spec());

    // int8 weights take half the memory traffic, and are widened as the kernel loads them.
    if problem.weights() != problem.dtype {
        b = graph.pointwise(Pointwise::Identity, &[b]);
        graph.with_type(b, problem.dtype.into());
    }
    let mut c = graph.matmul(a, b);

    // FP8 has so little range that each tensor is stored divided by a scale, which is undone here.
    // The scales must be on the GPU: cuBLAS's engine accepts them by value, and then fails.
    if problem.dtype == DType::F8 {
        for name in ["a_scale", "b_scale"] {
            let scale = graph.tensor(name, Matmul::scale_spec());
            c = graph.pointwise(Pointwise::Mul, &[c, scale]);
        }
    }
    if problem.has_bias() {
        let bias = graph.tensor("bias", problem.bias().spec_as(&[1, 1, problem.n]));
        c = graph.pointwise(Pointwise::Add, &[c, bias]);
    }
    match problem.epilogue {
        Epilogue::BiasGelu => c = graph.pointwise(Pointwise::Gelu, &[c]),
        // A kernel has one product, so SwiGLU's other one, `up`, comes from an earlier graph.
        Epilogue::Swiglu => {
            let gate = graph.pointwise(Pointwise::Swish, &[c]);
            let up = graph.tensor("up", problem.c().spec());
            c = graph.pointwise(Pointwise::Mul, &[gate, up]);
        }
        Epilogue::None | Epilogue::Bias => {}
    }
    graph.output_as("c", c, problem.c().dtype.into());
    graph
}

fn teach(args: &Args, problem: &Matmul, lesson: &Lesson) -> Result<()> {
    let (earlier, graph) = (Vec::from_iter(problem.up_graph()), describe(problem));
    for (name, spec) in [("a", problem.a().spec()), ("b", problem.b().spec())] {
        say!("{name}        has the sizes {:?} and the strides {:?}", spec.dims(), spec.strides());
    }
    let graphs = earlier.iter().chain([&graph]);
    let choices: Vec<_> =
        graphs.map(|graph| lesson.plan_some(graph, args.plans)).collect::<Result<_>>()?;

    let Some(bench) = lesson.bench()? else { return Ok(()) };
    let (packs, _) = bench.fastest(&choices)?;
    bench.check([packs.clone()], |packs| {
        packs.iter().try_for_each(|pack| pack.execute(bench.handle()))
    })?;
    let fused = bench.time(&packs)?;

    // Fusing saves passes over c, but only a plain product may use cuBLAS's kernels. So measure.
    // On its own, a pointwise operation takes only one matrix, and no sums in i32.
    if problem.epilogue != Epilogue::None && problem.dtype != DType::I8 && problem.batch == 1 {
        let apart = [earlier, graph.split(problem.c().dtype.into())].concat();
        if let Some(unfused) = lesson.compare_chain("unfused", problem, &apart)? {
            say!(
                "time     fused {fused:.1} µs, unfused {unfused:.1} µs: {:.2}× the speed",
                unfused / fused
            );
        }
    }
    Ok(())
}
