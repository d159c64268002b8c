//! What speed costs in accuracy: one problem in six formats, and what each numerical note means.
//!
//! An f32 convolution on tensor cores rounds its inputs to TF32, which has f16's 11 bits. That is why
//! f32 results differ by 1e-4 between plans, and why `--no-tf32` exists.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{
    DType, Run, Sample, reach_of_first_element, rounding_error, say, short, table,
};
use common::ops::conv::{Op, Problem};
use cudnn::{
    Buffers, EngineConfig, Handle, Heuristic, NumericalNote, PlanFilter, Sampling, VariantPack,
};
use itertools::Itertools;

/// Compare number formats, and show what the numerical notes mean.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_numerics
  run_numerics --input 16,128,28,28 --filter 128,128,3,3 --pad 1")]
struct Args {}

fn main() -> ExitCode {
    Sample {
        name: env!("CARGO_CRATE_NAME"),
        default: "--input 8,64,28,28 --filter 64,64,3,3 --pad 1 --dtype f32 --layout nhwc",
        nvidia: None,
    }
    .run(teach)
}

fn teach(_: &Args, problem: &Problem, run: &Run) -> Result<()> {
    if run.target([&problem.graph()]).is_none() {
        return Ok(());
    }
    let configs = examine_every_plan(problem, run)?;
    // wgrad sums over the whole batch. Plans that split that sum may add the parts in any order.
    let wgrad = problem.with(|problem| problem.op = Op::Wgrad)?;
    if wgrad != *problem {
        run.compare("wgrad", &wgrad, |run| examine_every_plan(&wgrad, run))?;
    }
    compare_formats(problem, run)?;
    print_math_types(&configs);
    Ok(())
}

fn examine_every_plan(problem: &Problem, run: &Run) -> Result<Vec<EngineConfig>> {
    let graph = problem.graph().build(run.device())?;
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let plans = run.verify(&graph, run.filter().build_all(&configs))?;
    if let Some(handle) = run.gpu() {
        let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
        let fastest = &packs[run.winner(&cudnn::rank(handle, &packs, Sampling::Race)?)?];
        fastest.execute(handle)?;
        run.expect([fastest])?;
        examine_notes(problem, &packs, handle, run)?;
    }
    Ok(configs)
}

/// Runs the first plan of each format. Errors are against f64 on the inputs as that format holds them.
fn compare_formats(problem: &Problem, run: &Run) -> Result<()> {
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
        let cells = run.compare(name, &problem, |run| {
            let graph = problem.graph().build(run.device())?;
            let mut configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
            // TF32 is no tensor type. It is what the TENSOR_CORE note means for f32 tensors.
            configs.retain(|config| {
                dtype != DType::F32
                    || config.notes().has(NumericalNote::TENSOR_CORE) == (name == "tf32")
            });
            let candidates = run.filter().build_first(&configs);
            let plans = run.verify(&graph, candidates.clone())?;
            let Some(handle) = run.gpu() else {
                let first = candidates.first_accepted().map(|candidate| short(&candidate.tag));
                let error = rounding_error(run, &problem, name == "tf32")?;
                let error =
                    error.map_or("too large a problem".into(), |error| format!("{error:.1e}"));
                return Ok(vec![name.into(), first.unwrap_or_default(), error]);
            };
            let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
            packs[0].execute(handle)?;
            let (error, micros) = (run.error(&plans[0]), run.expect(&packs)?);
            let [time, rate] =
                [micros, problem.flops() / micros / 1e6].map(|figure| format!("{figure:.1}"));
            Ok(vec![name.into(), short(plans[0].tag()), format!("{error:.1e}"), time, rate])
        })?;
        rows.extend(cells);
    }
    match run.gpu() {
        Some(_) => table(&["format", "first plan", ">error", ">µs", ">TFLOP/s"], rows),
        None => table(&["format", "first plan", ">error of the same rounding on the CPU"], rows),
    }
    Ok(())
}

/// Groups plans by their notes, and tests what the notes promise.
fn examine_notes(
    problem: &Problem,
    packs: &[VariantPack],
    handle: &Handle,
    run: &Run,
) -> Result<()> {
    let [first, _, result] = problem.op.tensors();
    let (output, element) = (
        packs[0].buffer(result)?,
        packs[0].buffer(first)?.slice(0..problem.dtype.bytes() as usize)?,
    );
    let bits = |pack: &VariantPack| pack.execute(handle).and_then(|()| Ok(output.read()?));

    let mut rows = Vec::new();
    let groups = packs.iter().into_group_map_by(|pack| pack.plan().notes().numerical.clone());
    for (notes, group) in groups.into_iter().sorted_by(|a, b| a.0.cmp(&b.0)) {
        let worst = group.iter().map(|pack| run.error(pack.plan())).fold(0.0, f64::max);
        let mut repeating = 0;
        for pack in &group {
            repeating += usize::from(
                (0..4).map(|_| bits(pack)).process_results(|mut runs| runs.all_equal())?,
            );
        }

        // With every bit set, an element of any floating-point type is NaN.
        let kept = element.read()?;
        element.fill(0xff)?;
        group[0].execute(handle)?;
        let nans = run.read(result, output)?.iter().filter(|value| value.is_nan()).count();
        element.write(&kept)?;

        let notes = if notes.is_empty() { "none".into() } else { notes.iter().join(" ") };
        rows.push([
            notes,
            format!("{worst:.1e}"),
            format!("{repeating} of {}", group.len()),
            nans.to_string(),
        ]);
    }
    let touched = reach_of_first_element(run, problem)?;
    say!(
        "\n{} plans by their notes. One NaN in {first} should reach {touched} outputs; a transform spreads it.",
        problem.op
    );
    table(&["numerical notes", ">worst error", ">repeat bit for bit", ">NaN outputs"], rows);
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
        let filter = excluded.into_iter().fold(PlanFilter::new(), PlanFilter::without);
        let left = filter.without_compiling_for_profiles().build_all(configs);
        [
            math_type.into(),
            excluded.map_or("nothing".into(), |note| note.to_string()),
            left.0.iter().filter(|candidate| candidate.is_accepted()).count().to_string(),
        ]
    });
    table(&["legacy math type", "the filter leaves out", ">plans left"], rows);
}
