//! Checking and timing one provider's forward and backward pass.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cudnn::VariantPack;
use cudnn::causal::{Calls, Conv1d, Gradients, WeightOrder};
use gpu::Buffer;
use itertools::Itertools;
use verify::{Job, Launch, Shortcuts, Verdict};

use super::provider::{Provider, while_compiling};
use crate::ops::causal::BackToBack;
use crate::ops::causal::Causal;
use crate::ops::causal::Sequence;
use crate::ops::problem::Work;
use crate::report::json::PassRow;
use crate::report::output::{self, duration, timed};
use crate::report::status::Outcome;
use crate::run::Run;
use crate::run::timing;
use crate::say;

/// What the exercise needs to know of a causal problem.
pub struct Case {
    sequence: Sequence,
    layout: &'static str,
    width: u64,
    proj_width: Option<u64>,
    /// What each direction writes. The backward pass's weight gradients follow its dx.
    outputs: [&'static [&'static str]; 2],
    /// How many (B, D, L) tensors each direction must read or write.
    traffic: [f64; 2],
}

impl From<&Causal> for Case {
    fn from(causal: &Causal) -> Case {
        let outputs: [&[&str]; 2] = [&["y"], &["dx", "dw", "db"]];
        Case {
            sequence: causal.sequence,
            layout: causal.layout_name(),
            width: causal.width,
            proj_width: None,
            outputs,
            traffic: [2.0, 3.0],
        }
    }
}

impl From<&BackToBack> for Case {
    fn from(block: &BackToBack) -> Case {
        let outputs: [&[&str]; 2] = [&["y", "y_gated"], &["dx", "dw_proj", "dw_mixer", "dskip"]];
        Case {
            sequence: block.sequence,
            layout: "ncw",
            width: block.mixer_width,
            proj_width: Some(block.proj_width),
            outputs,
            traffic: [5.0, 8.0],
        }
    }
}

/// One provider's two directions.
pub struct Passes<'a> {
    pub provider: Provider,
    pub forward: Launch<'a>,
    pub backward: &'a dyn Fn(Gradients) -> cudnn::Result<()>,
    /// For graphs, the plans behind each direction.
    pub packs: [&'a [VariantPack]; 2],
    /// Whether every backward pass must give the same bits.
    pub must_repeat: bool,
}

/// dw and db, each with the buffer that the backward pass reads its old value from.
pub struct Totals([[Buffer; 2]; 2]);

impl Totals {
    /// Comes after the backward pass has been bound.
    pub fn of(run: &Run) -> Result<Totals> {
        let memory = &run.rig()?.memory;
        let with_before = |name: &str| {
            anyhow::Ok([memory.buffer(name)?, memory.buffer(&format!("{name}_before"))?])
        };
        Ok(Totals([with_before("dw")?, with_before("db")?]))
    }

    /// A plan cannot write a buffer that it reads, so each backward pass starts with this copy.
    pub fn set_aside(&self, gradients: Gradients) -> cudnn::Result<()> {
        Ok(self.0.iter().try_for_each(|[total, before]| match gradients {
            Gradients::Accumulate => before.copy_from(total),
            Gradients::Overwrite => before.fill(0),
        })?)
    }
}

/// The memory of several tensors.
pub fn buffers<const N: usize>(run: &Run, names: [&str; N]) -> Result<[Buffer; N]> {
    let memory = &run.rig()?.memory;
    let buffers: Vec<_> = names.iter().map(|name| memory.buffer(name)).try_collect()?;
    Ok(std::array::from_fn(|index| buffers[index].clone()))
}

/// Stores w and dw in the order that a provider takes.
pub fn set_weight_layout(run: &Run, causal: &Causal, order: WeightOrder) -> Result<()> {
    let (memory, strides) = (&run.rig()?.memory, causal.weight_strides(order));
    Ok(["w", "dw"].iter().try_for_each(|name| memory.restride(name, &strides))?)
}

/// Asks the library for the order of NWH weights, and reports the wait if that compiles.
pub fn nwh_weight_order(run: &Run, calls: &Calls, conv: &Conv1d) -> Result<WeightOrder> {
    let gpu = run.rig()?.memory.gpu();
    let ask = || calls.nwh_weight_order(gpu, conv);
    if !calls.needs_probe(conv) {
        return Ok(ask()?);
    }
    let (order, wait) = timed(|| while_compiling("a probe", ask));
    say!("cudnn    the probe for the order of the weights took {}", duration(wait));
    run.sheet.report(|report| {
        report.details.insert("probe_us".into(), (wait.as_secs_f64() * 1e6).into())
    });
    Ok(order?)
}

/// Checks and times both directions. On the lesson's own problem, also shows causality and accumulation.
pub fn exercise(run: &Run, case: impl Into<Case>, passes: Passes) -> Result<()> {
    let (case, rig) = (case.into(), run.rig()?);
    let Passes { provider, forward, backward, packs, must_repeat } = passes;
    // A backward pass may read the forward pass's results, which must be those of the same inputs.
    let overwrite = || forward().and_then(|()| backward(Gradients::Overwrite));
    // cuDNN's call only accumulates, so that is what is timed, for every provider alike.
    let accumulate = || backward(Gradients::Accumulate);
    let bytes = case.sequence.bytes();
    let (from, to) =
        (rig.memory.buffer("dy")?, rig.memory.buffer_or_new("the copy", bytes as u64)?);
    let copy = || Ok(to.copy_from(&from)?);

    let mut all_right = true;
    let directions: [(&str, Launch, Launch); 2] =
        [("forward", forward, forward), ("backward", &overwrite, &accumulate)];
    for (index, (direction, checked, measured)) in directions.into_iter().enumerate() {
        let first = || timed(|| checked().and_then(|()| Ok(rig.memory.gpu().synchronize()?)));
        let (result, first_call) = match provider {
            Provider::Cudnn | Provider::Fft => {
                while_compiling(&format!("the {direction} pass"), first)
            }
            _ => first(),
        };
        result?;

        let mut job = match packs[index] {
            [] => Job::new(case.outputs[index], checked),
            packs => rig.job(packs, checked)?,
        };
        for (_, shortcuts) in job.outputs.iter_mut().filter(|_| provider == Provider::Fft) {
            // The sum is stored before its activation, and so is its gradient.
            *shortcuts = Shortcuts { transform: true, roundings: 3, ..*shortcuts };
        }
        let verdict = rig.check(&job)?;
        run.dump(&job.names())?;
        packs[index].iter().for_each(|pack| run.sheet.set_verdict(pack.plan(), &verdict, None));
        run.sheet.report(|report| report.verified += u64::from(verdict.passed()));
        if let (Some(imprecision), []) = (&verdict.imprecision, packs[index]) {
            run.sheet.warn(format!("imprecise: {provider} {direction}: {imprecision}"));
        }
        all_right &= report(run, provider, direction, &verdict);
        match (all_right && run.sheet.name.is_none(), index) {
            (true, 0) => show_causality(run, &case, &job, provider)?,
            (true, _) => show_accumulation(run, &job, measured, provider)?,
            _ => {}
        }
        if index == 1 && must_repeat && !rig.repeats(&job.names(), 4, checked)? {
            run.sheet.fail(format!(
                "{provider} backward: --deterministic, but the bits differ between runs"
            ));
        }

        let times = verdict
            .passed()
            .then(|| timing::side_by_side(rig.memory.gpu(), [measured, &copy]))
            .transpose()?;
        let time_us = times.map(|[ours, _]| ours.micros);
        let row = PassRow {
            provider: provider.to_string(),
            layout: case.layout.into(),
            direction: direction.into(),
            shape: case.sequence.dims(),
            width: case.width,
            proj_width: case.proj_width,
            dtype: case.sequence.dtype,
            outcome: if verdict.passed() { Outcome::Passed } else { Outcome::Incorrect },
            rel_error: Some(verdict.rel_error),
            time_us,
            floor_us: times.map(|[_, copy]| copy.micros * case.traffic[index] / 2.0),
            gb_per_s: time_us.map(|micros| Work::Bytes(case.traffic[index] * bytes).rate(micros)),
            first_call_us: first_call.as_secs_f64() * 1e6,
        };
        run.sheet.report(|report| report.rows.push(row));
    }
    Ok(())
}

fn report(run: &Run, provider: Provider, what: &str, verdict: &Verdict) -> bool {
    if let Some(fault) = &verdict.fault {
        run.sheet.fail(format!("{provider} {what} ({}): {fault}", run.problem.flags()));
    }
    verdict.passed()
}

/// Changes the second half of every row of x. The first half of each output must keep its bits.
fn show_causality(run: &Run, case: &Case, forward: &Job, provider: Provider) -> Result<()> {
    let len = case.sequence.seq_len as usize;
    if len == 1 || forward.outputs.iter().any(|(_, shortcuts)| shortcuts.transform) {
        return Ok(());
    }
    let (rig, sheet) = (run.rig()?, &run.sheet);
    let past = |x: &Arc<Vec<f64>>| {
        rig.memory.write("x", x)?;
        (forward.launch)()?;
        let outputs: Vec<_> =
            forward.names().into_iter().map(|name| rig.memory.read(name)).try_collect()?;
        let rows = outputs.iter().flat_map(|values| values.chunks(len));
        anyhow::Ok(rows.flat_map(|row| &row[..len / 2]).map(|value| value.to_bits()).collect_vec())
    };
    let x = &rig.checker.given()?.inputs["x"];
    let changed = x
        .iter()
        .enumerate()
        .map(|(at, &value)| if at % len < len / 2 { value } else { 1.0 - value });
    match past(&changed.collect_vec().into())? == past(x)? {
        true => say!(
            "{provider:<8} causal: changing x from t = {} on leaves every earlier output bit-identical",
            len / 2
        ),
        false => {
            sheet.fail(format!("{provider} is not causal: changing the future changed the past"))
        }
    }
    Ok(())
}

/// A second backward pass that accumulates must double each weight gradient.
fn show_accumulation(
    run: &Run,
    backward: &Job,
    accumulate: Launch,
    provider: Provider,
) -> Result<()> {
    accumulate()?;
    let (rig, sums) = (run.rig()?, &backward.outputs[1..]);
    for (name, _) in sums {
        let halved = rig.memory.read(name)?.iter().map(|sum| sum / 2.0).collect_vec();
        rig.memory.write(name, &halved.into())?;
    }
    let verdict = rig.judge(sums)?;
    if report(run, provider, "accumulated gradients, halved", &verdict) {
        say!(
            "{provider:<8} accumulates: a second backward pass doubles {}",
            backward.names()[1..].join(", ")
        );
    }
    Ok(())
}

/// Prints every row that the run has measured.
pub fn print_rows(run: &Run) {
    let rows = run.sheet.report(|report| report.rows.clone());
    let cells = |row: &PassRow| {
        let widths = row.proj_width.iter().chain([&row.width]).join("+");
        [
            format!("{} {widths} {}", row.shape.iter().join("×"), row.dtype),
            format!(
                "{} {}",
                row.layout,
                row.direction.replace("forward", "fwd").replace("backward", "bwd")
            ),
            row.provider.to_string(),
            if row.outcome == Outcome::Passed {
                output::figure(row.time_us)
            } else {
                row.outcome.to_string()
            },
            row.gb_per_s.map_or("-".into(), |rate| format!("{rate:.0}")),
            row.time_us
                .zip(row.floor_us)
                .map_or("-".into(), |(time, floor)| format!("{:.2}", time / floor)),
            output::error(row.rel_error),
            duration(Duration::from_secs_f64(row.first_call_us / 1e6)),
        ]
    };
    if !rows.is_empty() {
        output::table(
            &[
                "B×D×L, width, type",
                "pass",
                "provider",
                ">µs",
                ">GB/s",
                ">× copy",
                ">error",
                ">first call",
            ],
            rows.iter().map(cells),
        );
    }
}
