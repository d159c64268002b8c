//! What speed costs in accuracy: one problem in six formats, and what each numerical note means.
//!
//! An f32 convolution on tensor cores rounds its inputs to TF32, which has f16's 11 bits. That is why
//! f32 results differ by 1e-4 between plans, and why `--no-tf32` exists.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::harness::plan_table;
use common::host::workload::{Precision, Workload};
use common::{Bench, ConvLesson, DType, Harness, Op, Problem, output, say};
use cudnn::{EngineConfig, Heuristic, NumericalNote, PlanFilter, VariantPack};
use itertools::Itertools;

/// Compare number formats, and show what the numerical notes mean.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_numerics
  run_numerics --input 16,128,28,28 --filter 128,128,3,3 --pad 1")]
struct Args {}

fn main() -> ExitCode {
    ConvLesson {
        name: env!("CARGO_BIN_NAME"),
        default: "--input 8,64,28,28 --filter 64,64,3,3 --pad 1 --dtype f32 --layout nhwc",
        nvidia: None,
    }
    .run(lesson)
}

fn lesson(_: &Args, problem: &Problem, harness: &Harness) -> Result<()> {
    let graph = problem.graph().build(harness.target())?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = harness.record(&graph, harness.filter().build_all(&configs))?;
    harness.on_gpu(|gpu| {
        let packs = gpu.check_all(gpu.bind_all(&plans)?)?;
        let winner = gpu.race(&packs)?;
        gpu.verify(&winner, || winner.execute(gpu.handle()))?;
        examine_notes(problem, &packs, gpu, harness)
    })?;

    // wgrad sums over the whole batch. Plans that split that sum may add the parts in any order.
    let wgrad = problem.with(|problem| problem.op = Op::Wgrad)?;
    harness.compare_with("wgrad", wgrad.clone(), |harness| {
        let plans = harness.all_plans(&wgrad.graph().build(harness.target())?)?;
        harness.on_gpu(|gpu| {
            examine_notes(&wgrad, &gpu.check_all(gpu.bind_all(&plans)?)?, gpu, harness)
        })
    })?;

    compare_formats(problem, harness)?;
    print_math_types(&configs);
    Ok(())
}

/// Runs the first plan of each format. Errors are against f64 on the inputs as that format holds them.
fn compare_formats(problem: &Problem, harness: &Harness) -> Result<()> {
    let formats = [
        ("f64", DType::F64),
        ("f32", DType::F32),
        ("tf32", DType::F32),
        ("f16", DType::F16),
        ("bf16", DType::Bf16),
        ("f8", DType::F8),
    ];
    let mut rows = Vec::new();
    for (name, dtype) in formats {
        let problem = problem.with(|problem| problem.dtype = dtype)?;
        let cells = harness.compare_with(name, problem.clone(), |harness| {
            let graph = problem.graph().build(harness.target())?;
            let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
            // TF32 is no tensor type. It is what the TENSOR_CORE note means for f32 tensors.
            configs.retain(|config| {
                dtype != DType::F32
                    || config.notes().has(NumericalNote::TENSOR_CORE) == (name == "tf32")
            });
            let plan = harness.record(&graph, harness.filter().build_first(&configs))?.remove(0);
            let micros = harness.on_gpu(|gpu| {
                let pack = gpu.bind(&plan)?;
                gpu.verify(&pack, || pack.execute(gpu.handle()))
            })?;
            let error = harness.update_row(&plan, |row| row.rel_error);
            let rate = micros.map(|micros| problem.work().rate(micros));
            Ok([
                name.into(),
                plan_table::short(plan.tag()),
                output::error(error),
                output::figure(micros),
                output::figure(rate),
            ])
        })?;
        rows.extend(cells);
    }
    output::table(&["format", "first plan", ">error", ">µs", ">TFLOP/s"], rows);
    Ok(())
}

/// Groups plans by their notes, and tests what the notes promise.
fn examine_notes(
    problem: &Problem,
    packs: &[VariantPack],
    gpu: &Bench,
    harness: &Harness,
) -> Result<()> {
    let [first, _, result] = problem.op.tensors();
    let count_nans = |values: &[f64]| values.iter().filter(|value| value.is_nan()).count();
    let mut tainted = gpu.reference().inputs().clone();
    tainted.entry(first).and_modify(|values| values[0] = f64::NAN);

    let mut rows = Vec::new();
    let groups = packs.iter().into_group_map_by(|pack| pack.plan().notes().numerical.clone());
    for (notes, group) in groups.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
        let errors =
            group.iter().filter_map(|pack| harness.update_row(pack.plan(), |row| row.rel_error));
        let worst = errors.reduce(f64::max);
        let repeat: Vec<bool> = group
            .iter()
            .map(|pack| gpu.repeats(&[result], 4, &|| pack.execute(gpu.handle())))
            .try_collect()?;

        gpu.write(first, &tainted[first])?;
        group[0].execute(gpu.handle())?;
        let nans = count_nans(&gpu.read(result)?);
        gpu.write(first, &gpu.reference().inputs()[first])?;

        let notes = if notes.is_empty() { "none".into() } else { notes.iter().join(" ") };
        let repeating =
            format!("{} of {}", repeat.iter().filter(|&&same| same).count(), group.len());
        rows.push([notes, output::error(worst), repeating, nans.to_string()]);
    }
    let touched = count_nans(&problem.compute(&tainted, Precision::Reference)[result]);
    say!(
        "\n{} plans by their notes. One NaN in {first} should reach {touched} outputs; a transform spreads it.",
        problem.op
    );
    output::table(
        &["numerical notes", ">worst error", ">repeat bit for bit", ">NaN outputs"],
        rows,
    );
    Ok(())
}

/// The legacy API set a math type on the convolution. The graph API filters by note instead.
fn print_math_types(configs: &[EngineConfig]) {
    let rows = [
        ("CUDNN_DEFAULT_MATH, CUDNN_TENSOR_OP_MATH", Some(NumericalNote::DOWN_CONVERT_INPUTS)),
        ("CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION", None),
        ("CUDNN_FMA_MATH", Some(NumericalNote::TENSOR_CORE)),
    ]
    .map(|(math_type, excluded)| {
        let plans = excluded
            .into_iter()
            .fold(PlanFilter::new(), PlanFilter::without)
            .build_all(configs)
            .plans();
        [
            math_type.into(),
            excluded.map_or("nothing".into(), |note| note.to_string()),
            plans.len().to_string(),
        ]
    });
    output::table(&["legacy math type", "the filter leaves out", ">plans left"], rows);
}
