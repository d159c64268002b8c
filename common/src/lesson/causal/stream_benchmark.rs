//! Checking and timing the streaming calls, and the shapes of their `--bench`.

use anyhow::{Result, ensure};
use itertools::Itertools;
use verify::{Job, Launch};

use crate::numbers::dims::Sizes;
use crate::numbers::dtype::DType;
use crate::ops::causal::Streamed;
use crate::ops::family::Pass;
use crate::ops::problem::Work;
use crate::report::json::PassRow;
use crate::report::output;
use crate::report::status::Outcome;
use crate::run::Run;
use crate::run::stop::Stop;
use crate::run::timing;

/// The benchmark packs sequences of this length.
const PACKED_LENGTH: u64 = 700;

/// One call to time.
pub enum Timed<'a> {
    Forward(Launch<'a>),
    Backward(Launch<'a>),
    Step(Launch<'a>),
}

/// Checks `everything`, which computes all the outputs. Then times each call beside a copy of its bytes.
pub fn check_and_time(
    run: &Run,
    problem: &Streamed,
    everything: Launch,
    calls: &[Timed],
) -> Result<()> {
    let (rig, Streamed { dim, width, dtype, .. }) = (run.rig()?, problem.clone());
    let outputs = rig.checker.computation.outputs().collect_vec();
    let (first, first_call) =
        output::timed(|| everything().and_then(|()| Ok(rig.memory.gpu().synchronize()?)));
    let verdict = rig.check(&first.map(|()| Job::new(&outputs, everything))?)?;
    run.dump(&outputs)?;
    run.sheet.section(|section| section.rel_error = Some(verdict.rel_error));
    run.sheet.report(|report| {
        report.provider = Some("native".into());
        report.verified += u64::from(verdict.passed());
    });
    ensure!(verdict.passed(), "{verdict}");

    let (prompts, sequences) = (problem.lengths.0.iter().sum::<u64>(), problem.sequences());
    for call in calls {
        // A step reads a token and the state, and writes as many rows.
        let (direction, call, shape, rows) = match *call {
            Timed::Forward(call) => ("forward", call, [1, dim, prompts], 2 * prompts),
            Timed::Backward(call) => ("backward", call, [1, dim, prompts], 3 * prompts),
            Timed::Step(call) => ("step", call, [sequences, dim, 1], 2 * width * sequences),
        };
        let bytes = (rows * dim * dtype.bytes()) as usize;
        let (from, to) = (rig.memory.gpu().alloc(bytes / 2)?, rig.memory.gpu().alloc(bytes / 2)?);
        let [ours, copy] =
            timing::side_by_side(rig.memory.gpu(), [call, &|| Ok(to.copy_from(&from)?)])?;
        let row = PassRow {
            provider: "native".into(),
            layout: if direction == "step" { "slots" } else { "packed" }.into(),
            direction: direction.into(),
            shape,
            width,
            proj_width: None,
            dtype,
            outcome: Outcome::Passed,
            rel_error: Some(verdict.rel_error),
            time_us: Some(ours.micros),
            floor_us: Some(copy.micros),
            gb_per_s: Some(Work::Bytes(bytes as f64).rate(ours.micros)),
            first_call_us: first_call.as_secs_f64() * 1e6,
        };
        run.sheet.report(|report| report.rows.push(row));
    }
    Ok(())
}

/// Has `serve` check and time each problem of the benchmark.
pub fn bench_stream(run: &Run, serve: impl Fn(&Streamed, &Run) -> Result<()>) -> Result<()> {
    ensure!(run.device().handle().is_some(), Stop::Skipped("--bench needs a GPU".into()));
    let row = |lengths, steps, dim, op| Streamed {
        lengths: Sizes(lengths),
        steps,
        dim,
        width: 4,
        dtype: DType::Bf16,
        op,
    };
    let packed = [(8 * 4096, 4096), (8192, 8192)].map(|(tokens, dim): (u64, u64)| {
        let lengths = (0..tokens)
            .step_by(PACKED_LENGTH as usize)
            .map(|start| PACKED_LENGTH.min(tokens - start));
        row(lengths.collect(), 0, dim, Pass::Backward)
    });
    // Two steps after empty prompts show that the second finds the first one's state.
    let steps = [1, 32, 256, 1024].map(|batch| row(vec![0; batch], 2, 8192, Pass::Forward));
    for problem in packed.iter().chain(&steps) {
        let name = format!(
            "{} sequences, {} steps, {} channels",
            problem.sequences(),
            problem.steps,
            problem.dim
        );
        output::aside(format_args!("measuring {name}"));
        run.compare(&name, problem, |run| serve(problem, run))?;
    }
    Ok(())
}
