//! Checking and timing the streaming calls, and the shapes of their `--bench`.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::streamed::Streamed;
use crate::check::rig::Job;
use crate::check::timing::{self, Run};
use crate::numbers::dims::Sizes;
use crate::numbers::dtype::DType;
use crate::ops::family::Pass;
use crate::ops::workload::Work;
use crate::report::json::PassRow;
use crate::report::output;
use crate::report::status::Outcome;
use crate::run::bench::{self, Bench};
use crate::run::lesson::Lesson;
use crate::run::stop::Stop;

/// The benchmark packs sequences of this length.
const PACKED_LENGTH: u64 = 700;

/// One call to time.
pub enum Timed<'a> {
    Forward(Run<'a>),
    Backward(Run<'a>),
    Step(Run<'a>),
}

/// Checks `everything`, which computes all the outputs. Then times each call beside a copy of its bytes.
pub fn check_and_time(
    bench: &Bench,
    problem: &Streamed,
    everything: Run,
    calls: &[Timed],
) -> Result<()> {
    let (rig, Streamed { dim, width, dtype, .. }) = (&bench.rig, problem.clone());
    let outputs = rig
        .checker
        .tensors
        .iter()
        .filter(|tensor| tensor.output.is_some())
        .map(|tensor| tensor.name)
        .collect_vec();
    let (first, first_call) =
        output::timed(|| everything().and_then(|()| Ok(rig.gpu().synchronize()?)));
    let verdict = rig.check(&first.map(|()| Job::new(&outputs, everything))?)?;
    bench::dump(bench, &outputs)?;
    bench.sheet.section(|section| section.rel_error = Some(verdict.rel_error));
    bench.sheet.report(|report| {
        report.provider = Some("native".into());
        report.verified += u64::from(verdict.passed());
    });
    ensure!(verdict.passed(), "{verdict}");

    let (prompts, sequences) = (problem.lengths.0.iter().sum::<u64>(), problem.sequences());
    for call in calls {
        // A step reads a token and the state, and writes as many rows.
        let (direction, run, shape, rows) = match *call {
            Timed::Forward(run) => ("forward", run, [1, dim, prompts], 2 * prompts),
            Timed::Backward(run) => ("backward", run, [1, dim, prompts], 3 * prompts),
            Timed::Step(run) => ("step", run, [sequences, dim, 1], 2 * width * sequences),
        };
        let bytes = (rows * dim) as usize * dtype.bytes();
        let (from, to) = (rig.gpu().alloc(bytes / 2)?, rig.gpu().alloc(bytes / 2)?);
        let [ours, copy] = timing::side_by_side(rig.gpu(), [run, &|| Ok(to.copy_from(&from)?)])?;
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
        bench.sheet.report(|report| report.rows.push(row));
    }
    Ok(())
}

/// Has `run` check and time each problem of the benchmark.
pub fn bench_stream(lesson: &Lesson, run: impl Fn(&Streamed, &Bench) -> Result<()>) -> Result<()> {
    ensure!(lesson.target().handle().is_some(), Stop::Skipped("--bench needs a GPU".into()));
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
        lesson.compare(&name, problem, |lesson| {
            lesson.bench()?.map(|bench| run(problem, &bench)).transpose()
        })?;
    }
    Ok(())
}
