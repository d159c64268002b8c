//! Comparing results: between the GPUs of one machine, and with an earlier report.

use std::path::Path;

use common::catalogue::LOAD;
use common::report::json::SCHEMA;
use common::report::status::Status;
use gpu::Timing;
use serde::{Deserialize, Serialize};
use tools::machine::checkup::GpuInfo;
use tools::machine::health::Health;
use tools::machine::usual_times::usual_micros;

use crate::result::{DefectResult, Fault, Presence, TaskResult};
use crate::tasks::DEFECT;

/// A time may be this much longer than its peers' or its baseline's before it is reported.
pub const SLOWER: f64 = 0.2;
/// Differences below this are launch noise, whatever their ratio.
const NOISE_MICROS: f64 = 2.0;

/// Each GPU that takes longer over a load task than the others of its model, by more than `limit`.
pub fn slow_gpus(results: &[TaskResult], gpus: &[GpuInfo], limit: f64) -> Vec<Fault> {
    slower(results, gpus, limit, "the others of its model", |gpu, load| {
        let peers = gpus.iter().filter(|other| other.name == gpu.name && other.index != gpu.index);
        let of = |peer: &GpuInfo| {
            results
                .iter()
                .find(|result| result.sample == load.sample && result.device == peer.index)?
                .time_us
        };
        Some(Timing::of(peers.filter_map(of).collect())?.micros)
    })
}

/// Like [`slow_gpus`], against a sound card of the same model. It shows GPUs that are all equally slow.
pub fn behind_usual(results: &[TaskResult], gpus: &[GpuInfo], limit: f64) -> Vec<Fault> {
    slower(results, gpus, limit, "a sound card of its model", |gpu, load| {
        usual_micros(&gpu.name, &load.sample)
    })
}

fn slower(
    results: &[TaskResult],
    gpus: &[GpuInfo],
    limit: f64,
    whom: &str,
    usual: impl Fn(&GpuInfo, &TaskResult) -> Option<f64>,
) -> Vec<Fault> {
    let of_gpu = |gpu: &GpuInfo| {
        let mut loads = results
            .iter()
            .filter(|result| result.sample.starts_with(LOAD) && result.device == gpu.index);
        loads.find_map(|load| {
            let (ours, usual) = load
                .time_us
                .zip(usual(gpu, load))
                .filter(|(ours, usual)| *ours > usual * (1.0 + limit))?;
            let (percent, why) =
                ((ours / usual - 1.0) * 100.0, Health::why_slow(gpu.health.as_ref()));
            let message = format!(
                "{percent:.0}% slower than {whom}: {ours:.1} µs against {usual:.1}, in {}{why}",
                load.sample
            );
            Some(Fault { gpu: Some(gpu.index), message })
        })
    };
    gpus.iter().filter_map(of_gpu).collect()
}

/// The part of an earlier report that is compared.
#[derive(Deserialize)]
pub struct Baseline {
    schema: u32,
    results: Vec<TaskResult>,
    #[serde(default)]
    defects: Vec<DefectResult>,
}

/// How a run differs from its baseline. A regression fails the run.
#[derive(Debug, Default, Serialize)]
pub struct Changes {
    /// How many of this run's results the baseline has too.
    pub compared: usize,
    pub regressions: Vec<String>,
    pub slowdowns: Vec<String>,
    pub changed_plans: Vec<String>,
    pub fixed_defects: Vec<String>,
    pub new_defects: Vec<String>,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Baseline, files::Error> {
        let refuse = |cause: String| files::Error::new(path, cause);
        let baseline: Baseline = serde_json::from_str(&files::read_text(path)?)
            .map_err(|error| refuse(format!("not a report from cudnn_smoke --json ({error})")))?;
        match baseline.schema {
            SCHEMA if baseline.results.is_empty() => {
                Err(refuse("the report has no results to compare with".into()))
            }
            SCHEMA => Ok(baseline),
            other => Err(refuse(format!("a report of schema {other}; this build reads {SCHEMA}"))),
        }
    }

    /// Whether it has a result for one of these samples, from a GPU or else from no GPU.
    pub fn has_any(&self, samples: &[String], on_gpus: bool) -> bool {
        self.results
            .iter()
            .any(|old| samples.contains(&old.sample) && old.device.is_number() == on_gpus)
    }

    /// A sister machine may have fewer GPUs, and then any of them stands for the rest.
    fn earlier(&self, now: &TaskResult) -> Option<&TaskResult> {
        let of_sample = || self.results.iter().filter(|old| old.sample == now.sample);
        let same_kind = |old: &&TaskResult| old.device.is_number() == now.device.is_number();
        of_sample().find(|old| old.device == now.device).or_else(|| of_sample().find(same_kind))
    }

    /// Like [`slow_gpus`], against the baseline's times.
    pub fn slow_gpus(&self, results: &[TaskResult], gpus: &[GpuInfo], limit: f64) -> Vec<Fault> {
        slower(results, gpus, limit, "the baseline", |_, load| self.earlier(load)?.time_us)
    }

    pub fn compare(&self, results: &[TaskResult], defects: &[DefectResult]) -> Changes {
        let changed = |before, after| {
            let was = |now: &&DefectResult| {
                self.defects.iter().any(|old| old.id == now.id && old.status == before)
            };
            defects
                .iter()
                .filter(|now| now.status == after)
                .filter(was)
                .map(|now| now.id.clone())
                .collect()
        };
        let mut changes = Changes {
            fixed_defects: changed(Presence::Present, Presence::Absent),
            new_defects: changed(Presence::Absent, Presence::Present),
            ..Changes::default()
        };
        for now in results {
            let Some(old) = self.earlier(now) else { continue };
            changes.compared += 1;
            let what = format!("{} on {}", now.sample, now.place());
            // Refusing a defect's problem is one way for cuDNN to fix it.
            let is_excused = now.shows_only_defects() || now.sample.starts_with(DEFECT);
            if old.status.code() == 0
                && (now.status == Status::Failed || (now.status == Status::Skipped && !is_excused))
            {
                changes
                    .regressions
                    .push(format!("{what} was {}, and is now {}", old.status, now.status));
            }
            if let Some((before, after)) = old.time_us.zip(now.time_us) {
                let spread = old.time_spread.unwrap_or(0.0) + now.time_spread.unwrap_or(0.0);
                if after > before * (1.0 + SLOWER + 3.0 * spread) + NOISE_MICROS {
                    changes
                        .slowdowns
                        .push(format!("{what} took {before:.1} µs, and now takes {after:.1}"));
                }
            }
            if let Some((before, after)) =
                old.plan.as_ref().zip(now.plan.as_ref()).filter(|(before, after)| before != after)
            {
                changes.changed_plans.push(format!("{what} ran {before}, and now runs {after}"));
            }
        }
        changes
    }
}
