//! Comparing results: between the GPUs of one machine, and with an earlier report.

use std::path::Path;

use common::device::checkup::GpuInfo;
use common::report::json::SCHEMA;
use common::report::status::Status;
use gpu::Timing;
use serde::{Deserialize, Serialize};

use crate::result::TaskResult;
use crate::tasks::LOAD;

/// A time may be this much longer than its peers' or its baseline's before it is reported.
const SLOWER: f64 = 1.2;
/// Differences below this are launch noise, whatever their ratio.
const NOISE_MICROS: f64 = 2.0;

/// A warning for each GPU that is much slower than the others of its model.
pub fn slow_gpus(results: &[TaskResult], gpus: &[GpuInfo]) -> Vec<String> {
    let warning = |(gpu, load): (&GpuInfo, &String)| {
        let time = |gpu: &GpuInfo| {
            results
                .iter()
                .find(|result| result.sample == *load && result.device == gpu.index)?
                .time_us
        };
        let peers = gpus.iter().filter(|other| other.name == gpu.name && other.index != gpu.index);
        let usual = Timing::of(peers.filter_map(time).collect())?.micros;
        let ours = time(gpu).filter(|&ours| ours >= usual * SLOWER)?;
        Some(format!(
            "GPU {} ({}) is {:.0}% slower than the others of its model: {ours:.1} µs against {usual:.1}, in {load}",
            gpu.index,
            gpu.pci_address,
            (ours / usual - 1.0) * 100.0
        ))
    };
    let loads = results.iter().map(|result| &result.sample).filter(|name| name.starts_with(LOAD));
    let of_gpu = |gpu| loads.clone().find_map(|load| warning((gpu, load)));
    gpus.iter().filter_map(of_gpu).collect()
}

/// The part of an earlier report that is compared.
#[derive(Deserialize)]
pub struct Baseline {
    schema: u32,
    results: Vec<TaskResult>,
}

/// How a run differs from its baseline. A regression fails the run.
#[derive(Debug, Default, Serialize)]
pub struct Changes {
    /// How many of this run's results the baseline has too.
    pub compared: usize,
    pub regressions: Vec<String>,
    pub slowdowns: Vec<String>,
    pub changed_plans: Vec<String>,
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

    pub fn compare(&self, results: &[TaskResult]) -> Changes {
        let mut changes = Changes::default();
        for now in results {
            // A sister machine may have fewer GPUs, and then any of them stands for the rest.
            let of_sample = || self.results.iter().filter(|old| old.sample == now.sample);
            let same_kind = |old: &&TaskResult| old.device.is_number() == now.device.is_number();
            let Some(old) = of_sample()
                .find(|old| old.device == now.device)
                .or_else(|| of_sample().find(same_kind))
            else {
                continue;
            };
            changes.compared += 1;
            let what = format!("{} on {}", now.sample, now.place());
            if old.status.code() == 0 && matches!(now.status, Status::Failed | Status::Skipped) {
                changes
                    .regressions
                    .push(format!("{what} was {}, and is now {}", old.status, now.status));
            }
            if let Some((before, after)) = old.time_us.zip(now.time_us) {
                let spread = old.time_spread.unwrap_or(0.0) + now.time_spread.unwrap_or(0.0);
                if after > before * (SLOWER + 3.0 * spread) + NOISE_MICROS {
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
