//! Checking and timing one provider's forward and backward pass.

use std::time::Duration;

use anyhow::Result;
use cudnn::VariantPack;
use cudnn::causal::{Calls, Conv1d, Gradients, WeightOrder};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Provider;
use crate::harness::Harness;
use crate::harness::bench::{Bench, Job};
use crate::harness::output::{self, duration, timed};
use crate::harness::report::Outcome;
use crate::harness::timing::{self, Run};
use crate::host::causal::{BackToBack, Causal, Sequence};
use crate::host::check::Verdict;
use crate::host::workload::Work;
use crate::{DType, say};

/// What the exercise needs to know of a causal workload.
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
    pub forward: Run<'a>,
    pub backward: &'a dyn Fn(Gradients) -> cudnn::Result<()>,
    /// For graphs, the plans behind each direction.
    pub packs: [&'a [VariantPack]; 2],
}

/// One direction of one provider, in the report.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    pub provider: Provider,
    pub layout: String,
    pub direction: String,
    /// B, D and L.
    pub shape: [u64; 3],
    /// For B2B, the mixer's.
    pub width: u64,
    pub proj_width: Option<u64>,
    pub dtype: DType,
    pub outcome: Outcome,
    pub rel_error: Option<f64>,
    pub time_us: Option<f64>,
    /// The time of a device copy that moves as many bytes as this must.
    pub floor_us: Option<f64>,
    pub gb_per_s: Option<f64>,
    /// The first call, which compiles.
    pub first_call_us: f64,
}

impl Bench<'_> {
    /// Asks the library for the order of NWH weights, and reports the wait if that compiles.
    pub fn nwh_weight_order(&self, calls: &Calls, conv: &Conv1d) -> Result<WeightOrder> {
        let ask = || calls.nwh_weight_order(self.device(), conv);
        if !calls.needs_probe(conv) {
            return Ok(ask()?);
        }
        let (order, wait) = timed(|| super::while_compiling("a probe", ask));
        say!("cudnn    the probe for the order of the weights took {}", duration(wait));
        self.harness.detail("probe_us", wait.as_secs_f64() * 1e6);
        Ok(order?)
    }

    /// Checks and times both directions. On the lesson's own problem, also shows causality and accumulation.
    pub fn exercise(&self, case: Case, passes: Passes) -> Result<()> {
        let Passes { provider, forward, backward, packs } = passes;
        let overwrite = || backward(Gradients::Overwrite);
        // cuDNN's call only accumulates, so that is what is timed, for every provider alike.
        let accumulate = || backward(Gradients::Accumulate);
        let bytes = case.sequence.bytes() as usize;
        let (from, to) = (self.buffer("dy")?, self.buffer_or_new("the copy", bytes as u64)?);
        let copy = || Ok(to.copy_from(&from)?);

        let mut all_right = true;
        let directions: [(&str, Run, Run); 2] =
            [("forward", forward, forward), ("backward", &overwrite, &accumulate)];
        for (index, (direction, checked, measured)) in directions.into_iter().enumerate() {
            let first = || timed(|| checked().and_then(|()| Ok(self.device().synchronize()?)));
            let (result, first_call) = if provider == Provider::Cudnn {
                super::while_compiling(&format!("the {direction} pass"), first)
            } else {
                first()
            };
            result?;

            let job =
                Job { outputs: case.outputs[index].to_vec(), ..self.job(packs[index], checked)? };
            let verdict = self.check(&job)?;
            self.dump(&job.outputs)?;
            packs[index].iter().for_each(|pack| {
                self.harness.update_row(pack.plan(), |row| row.set_verdict(&verdict))
            });
            all_right &= self.report(provider, direction, &verdict);
            if all_right && self.harness.is_main {
                if index == 0 {
                    self.show_causality(&case, &job, provider)?
                } else {
                    self.show_accumulation(&job, measured, provider)?
                }
            }
            if index == 1
                && self.harness.flags().deterministic
                && provider != Provider::Cudnn
                && !self.repeats(&job.outputs, 4, checked)?
            {
                self.harness.fail(format!(
                    "{provider} backward: --deterministic, but the bits differ between runs"
                ));
            }

            let times = if verdict.passed() {
                timing::interleaved(self.device(), &[measured, &copy], timing::CAREFUL)?
            } else {
                Vec::new()
            };
            let time_us = times.first().map(|timing| timing.micros);
            let row = Row {
                provider,
                layout: case.layout.into(),
                direction: direction.into(),
                shape: case.sequence.dims(),
                width: case.width,
                proj_width: case.proj_width,
                dtype: case.sequence.dtype,
                outcome: if verdict.passed() { Outcome::Passed } else { Outcome::Incorrect },
                rel_error: Some(verdict.rel_error),
                time_us,
                floor_us: times.get(1).map(|copy| copy.micros * case.traffic[index] / 2.0),
                gb_per_s: time_us
                    .map(|micros| Work::Bytes(case.traffic[index] * bytes as f64).rate(micros)),
                first_call_us: first_call.as_secs_f64() * 1e6,
            };
            self.harness.update(|report| report.rows.push(row));
        }
        Ok(())
    }

    fn report(&self, provider: Provider, what: &str, verdict: &Verdict) -> bool {
        if let Some(fault) = &verdict.fault {
            self.harness.fail(format!(
                "{provider} {what} ({}): {fault}",
                self.reference().workload().flags()
            ));
        }
        verdict.passed()
    }

    /// Changes the second half of every row of x. The first half of each output must keep its bits.
    fn show_causality(&self, case: &Case, forward: &Job, provider: Provider) -> Result<()> {
        let len = case.sequence.seq_len as usize;
        if len == 1 || forward.shortcuts.transform {
            return Ok(());
        }
        let past = || {
            (forward.run)()?;
            let outputs: Vec<_> =
                forward.outputs.iter().map(|name| self.read(name)).try_collect()?;
            anyhow::Ok(
                outputs
                    .concat()
                    .chunks(len)
                    .flat_map(|row| &row[..len / 2])
                    .map(|value| value.to_bits())
                    .collect_vec(),
            )
        };
        let (x, before) = (&self.reference().inputs()["x"], past()?);
        self.write(
            "x",
            &x.iter()
                .enumerate()
                .map(|(at, &value)| if at % len < len / 2 { value } else { 1.0 - value })
                .collect_vec(),
        )?;
        let after = past()?;
        self.write("x", x)?;
        (forward.run)()?;
        match before == after {
            true => say!(
                "{provider:<8} causal: changing x from t = {} on leaves every earlier output bit-identical",
                len / 2
            ),
            false => self
                .harness
                .fail(format!("{provider} is not causal: changing the future changed the past")),
        }
        Ok(())
    }

    /// A second backward pass that accumulates must double each weight gradient.
    fn show_accumulation(&self, backward: &Job, accumulate: Run, provider: Provider) -> Result<()> {
        accumulate()?;
        let mut verdict = Verdict::default();
        for name in &backward.outputs[1..] {
            let halved = self.read(name)?.iter().map(|sum| sum / 2.0).collect_vec();
            verdict = verdict.and(self.reference().judge(
                self.tensor(name)?,
                &halved,
                backward.shortcuts,
            ));
        }
        if self.report(provider, "accumulated gradients, halved", &verdict) {
            say!(
                "{provider:<8} accumulates: a second backward pass doubles {}",
                backward.outputs[1..].join(", ")
            );
        }
        Ok(())
    }
}

/// Prints every row that the run has measured.
pub fn print_rows(harness: &Harness) {
    let rows = harness.update(|report| report.rows.clone());
    let cells = |row: &Row| {
        let widths = row.proj_width.iter().chain([&row.width]).join("+");
        [
            format!("{} {widths} {}", row.shape.iter().join("×"), row.dtype),
            format!("{} {}", row.layout, if row.direction == "forward" { "fwd" } else { "bwd" }),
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
