//! The report in Prometheus's text format.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use common::device::install;
use common::report::output;
use common::report::status::Status;
use itertools::Itertools;
use tools::machine::health::Health;

use crate::report::Report;
use crate::result::{Presence, TaskResult};

type Labels = Vec<(&'static str, String)>;

const LAST_WORDS: &str = "CUDNN_SAMPLES_LAST_WORDS";

/// A process that writes the metrics of a failed run, should this one be killed.
pub struct LastWords(Child);

impl LastWords {
    /// `report` is that of a run that has not finished.
    pub fn leave(file: &Path, report: &Report) -> anyhow::Result<LastWords> {
        if file.extension().is_none_or(|end| end != "prom") {
            output::aside(format_args!(
                "warning: node_exporter reads only files that end in .prom, and will ignore {}",
                file.display()
            ));
        }
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env(LAST_WORDS, file)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut child = command.process_group(0).spawn()?;
        child.stdin.iter_mut().try_for_each(|input| input.write_all(metrics(report).as_bytes()))?;
        Ok(LastWords(child))
    }
}

impl Drop for LastWords {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// In that process, waits for its input to end, which only the parent's death makes it do.
pub fn answer_parent() {
    install::answer(LAST_WORDS, |file| {
        io::read_to_string(io::stdin()).is_ok_and(|text| files::write(file.as_ref(), text).is_ok())
    });
}

pub fn metrics(report: &Report) -> String {
    let flag = |is_so: bool| Some(f64::from(u8::from(is_so)));
    let alone = |value: f64| vec![(Labels::new(), Some(value))];
    let once_ended =
        |value: Option<f64>| vec![(Labels::new(), value.filter(|_| !report.is_running))];
    let of_tasks = |value: &dyn Fn(&TaskResult) -> Option<f64>| {
        let labels = |result: &TaskResult| {
            let device =
                result.device.as_str().map_or_else(|| result.device.to_string(), str::to_owned);
            vec![("gpu", device), ("task", result.sample.clone())]
        };
        report.results.iter().map(|result| (labels(result), value(result))).collect_vec()
    };
    let of_gpus = |value: &dyn Fn(&Health) -> Option<f64>| {
        let gpus = report.checkup.gpus.iter();
        gpus.map(|gpu| {
            let labels = vec![
                ("gpu", gpu.index.to_string()),
                ("model", gpu.name.clone()),
                ("uuid", gpu.uuid.clone()),
            ];
            (labels, gpu.health.as_ref().and_then(value))
        })
        .collect_vec()
    };
    let identity = vec![
        ("status", if report.is_running { "running".into() } else { report.status.to_string() }),
        ("level", report.level.iter().join("")),
        ("version", report.stamp.version.to_owned()),
        ("cudnn", report.cudnn_version.map(cudnn::Version).iter().join("")),
        ("driver", report.checkup.driver.iter().flat_map(|driver| &driver.version).join("")),
    ];
    let started = humantime::parse_rfc3339(&report.stamp.time)
        .ok()
        .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    let tested = report.defects.iter().filter(|defect| defect.status != Presence::NotTested);
    let defects = tested
        .map(|defect| (vec![("id", defect.id.clone())], flag(defect.status == Presence::Present)));
    let hertz = |mhz: Option<u32>| Some(f64::from(mhz?) * 1e6);
    [
        (
            "passed",
            "1 if a GPU computed verified results, and nothing failed.",
            once_ended(flag(report.status == Status::Passed)),
        ),
        ("exit_code", "The run's exit code.", once_ended(Some(report.status.code().into()))),
        ("running", "1 until the run has ended.", vec![(Labels::new(), flag(report.is_running))]),
        ("info", "The status, and what was tested.", vec![(identity, flag(true))]),
        (
            "start_time_seconds",
            "When the run started, since 1970.",
            alone(started.unwrap_or_default().as_secs_f64()),
        ),
        ("duration_seconds", "How long the run took.", alone(report.seconds)),
        ("gpus", "The GPUs that CUDA sees.", alone(report.checkup.gpus.len() as f64)),
        ("checked_plans", "The plans that were verified.", alone(report.checked_plans as f64)),
        (
            "task_passed",
            "1 if the task passed on a GPU.",
            of_tasks(&|result| flag(result.status == Status::Passed)),
        ),
        (
            "task_failed",
            "1 if the task failed.",
            of_tasks(&|result| flag(result.status == Status::Failed)),
        ),
        (
            "task_kernel_seconds",
            "The time of the task's chosen plan.",
            of_tasks(&|result| Some(result.time_us? / 1e6)),
        ),
        ("defect_present", "1 if cuDNN has this known defect.", defects.collect()),
        (
            "gpu_sm_clock_hertz",
            "The clock of the GPU's cores.",
            of_gpus(&|health| hertz(health.sm_clock_mhz)),
        ),
        (
            "gpu_memory_clock_hertz",
            "The clock of its memory.",
            of_gpus(&|health| hertz(health.memory_clock_mhz)),
        ),
        (
            "gpu_power_limit_watts",
            "The power limit in force.",
            of_gpus(&|health| health.power_limit_w),
        ),
        (
            "gpu_temperature_celsius",
            "The GPU's temperature.",
            of_gpus(&|health| health.temperature_c.map(f64::from)),
        ),
        (
            "gpu_throttled",
            "1 if something lowered its clock.",
            of_gpus(&|health| flag(!health.throttle_reasons.as_ref()?.is_empty())),
        ),
        (
            "gpu_ecc_corrected_errors",
            "Corrected memory errors since the driver loaded.",
            of_gpus(&|health| Some(health.ecc_corrected? as f64)),
        ),
        (
            "gpu_ecc_uncorrected_errors",
            "Uncorrected ones.",
            of_gpus(&|health| Some(health.ecc_uncorrected? as f64)),
        ),
        (
            "gpu_remapped_rows",
            "Rows of memory that spare ones have replaced.",
            of_gpus(&|health| Some(health.remapped_rows? as f64)),
        ),
        (
            "gpu_pcie_generation",
            "The generation of its PCIe link.",
            of_gpus(&|health| health.pcie_generation.map(f64::from)),
        ),
        (
            "gpu_pcie_lanes",
            "The width of that link.",
            of_gpus(&|health| health.pcie_width.map(f64::from)),
        ),
    ]
    .map(|(name, help, samples)| gauge(&format!("cudnn_smoke_{name}"), help, &samples))
    .concat()
}

fn gauge(name: &str, help: &str, samples: &[(Labels, Option<f64>)]) -> String {
    let label = |(key, text): &(&str, String)| {
        format!(
            "{key}=\"{}\"",
            text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
        )
    };
    let line = |(labels, value): &(Labels, Option<f64>)| {
        let labels = if labels.is_empty() {
            String::new()
        } else {
            format!("{{{}}}", labels.iter().map(label).join(","))
        };
        Some(format!("{name}{labels} {}\n", (*value)?))
    };
    let lines: String = samples.iter().filter_map(line).collect();
    if lines.is_empty() {
        lines
    } else {
        format!("# HELP {name} {help}\n# TYPE {name} gauge\n{lines}")
    }
}
