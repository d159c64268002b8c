//! One task's result, judged from what its process printed and how it ended.

use common::child::Finished;
use common::device::open::Device;
use common::report::json::{PassRow, Report};
use common::report::status::{Outcome, Status};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tools::machine::health::Health;

use crate::tasks::{DEFECT, Task};

/// A report keeps this much of the end of a log.
const LOG_LINES: usize = 60;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskResult {
    pub sample: String,
    /// A GPU's index, or the name of a device profile or the host.
    pub device: Value,
    pub provider: Option<String>,
    pub status: Status,
    pub reason: Option<String>,
    pub plan: Option<String>,
    pub rel_error: Option<f64>,
    pub time_us: Option<f64>,
    pub time_spread: Option<f64>,
    #[serde(default)]
    pub checked_plans: usize,
    /// The whole process.
    #[serde(default)]
    pub seconds: f64,
    /// The part of that spent in cuDNN's causal compiler.
    #[serde(default)]
    pub compile_seconds: f64,
    #[serde(default)]
    pub warnings: Vec<String>,
    #[serde(default)]
    pub command: String,
    /// Kept only where something went wrong.
    pub log: Option<String>,
    /// The known defects that its plans showed.
    #[serde(default)]
    pub defects: Vec<String>,
    /// The GPU's name, or the profile's.
    #[serde(skip)]
    pub model: Option<String>,
    #[serde(skip)]
    pub health: Option<Health>,
}

/// What fails a run and belongs to no task.
#[derive(Debug, Clone, Serialize)]
pub struct Fault {
    pub gpu: Option<usize>,
    pub message: String,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.gpu.iter().try_for_each(|gpu| write!(f, "GPU {gpu}: "))?;
        f.write_str(&self.message)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Present,
    Absent,
    NotTested,
}

common::spelled!(Presence { Present: "present", Absent: "absent", NotTested: "not_tested" });

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DefectResult {
    pub id: String,
    pub status: Presence,
}

/// Each defect that a task looked for, or came upon.
pub fn defects(results: &[TaskResult]) -> Vec<DefectResult> {
    let sought = results.iter().filter_map(|result| result.sample.strip_prefix(DEFECT));
    let met = || results.iter().flat_map(|result| &result.defects).map(String::as_str);
    let judge = |id: &str| {
        let has_passed = |result: &TaskResult| {
            result.sample.strip_prefix(DEFECT) == Some(id) && result.status == Status::Passed
        };
        let status = match (met().contains(id), results.iter().any(has_passed)) {
            (true, _) => Presence::Present,
            (_, true) => Presence::Absent,
            _ => Presence::NotTested,
        };
        DefectResult { id: id.into(), status }
    };
    sought.chain(met()).unique().map(judge).collect()
}

pub fn device_json(device: &Device) -> Value {
    if let Device::Gpu(index) = device { (*index).into() } else { device.to_string().into() }
}

impl TaskResult {
    pub fn without_run(
        sample: &str,
        device: &Device,
        status: Status,
        reason: String,
    ) -> TaskResult {
        TaskResult {
            sample: sample.to_owned(),
            device: device_json(device),
            provider: None,
            status,
            reason: Some(reason),
            plan: None,
            rel_error: None,
            time_us: None,
            time_spread: None,
            checked_plans: 0,
            seconds: 0.0,
            compile_seconds: 0.0,
            warnings: Vec::new(),
            command: String::new(),
            log: None,
            defects: Vec::new(),
            model: None,
            health: None,
        }
    }

    /// Believes a child only as far as its report and its exit code bear each other out.
    pub fn judge(
        task: &Task,
        device: &Device,
        is_required: impl Fn(Option<u32>) -> bool,
        finished: &Finished,
    ) -> TaskResult {
        let read = serde_json::from_str::<Report>(&finished.stdout);
        let (claimed, report) =
            (read.as_ref().ok().map(|report| report.status), read.unwrap_or_default());
        let plans = || report.plans().map(|(row, _)| row);
        let mut outcomes =
            plans().map(|row| row.outcome).chain(report.rows.iter().map(|row| row.outcome));
        let has_fault = outcomes.any(Outcome::is_fault);
        let is_verified = match report.provider.as_deref() {
            Some("host") => false,
            Some("native") if task.tests_cudnn => false,
            _ => report.verified > 0,
        };

        let (on_gpu, reason) = (matches!(device, Device::Gpu(_)), report.reason.clone());
        let failed = |why: String| (Status::Failed, Some(why));
        let (status, reason) = match claimed {
            None => failed(format!("it {}, and gave no report", finished.ending)),
            Some(status) if finished.ending.code() != Some(status.code().into()) => {
                failed(format!("it reported {status}, and {}", finished.ending))
            }
            // A known defect says nothing of this machine, so the task's other plans decide.
            Some(Status::Failed) if report.only_known_defects && !report.has_unexplained_plan() => {
                let status = if is_verified { Status::Passed } else { Status::Skipped };
                (
                    status,
                    Some(format!(
                        "some plans are wrong through a known defect: {}",
                        report.defects().join(", ")
                    )),
                )
            }
            Some(Status::Failed | Status::Invalid) => (Status::Failed, reason),
            Some(status) if has_fault => {
                failed(format!("it reported {status}, and lists a wrong or failed plan"))
            }
            Some(Status::Skipped) if is_required(report.environment.arch) => failed(format!(
                "every supported GPU can run this with this cuDNN, and it was skipped: {}",
                reason.unwrap_or_default()
            )),
            Some(status @ (Status::Planned | Status::HostOnly)) if on_gpu => {
                failed(format!("it ended as {status}, and did not use the GPU"))
            }
            Some(Status::Passed) if !on_gpu || !is_verified => {
                failed("it reported passed, with no result that cuDNN computed on a GPU".into())
            }
            Some(status) => (status, reason),
        };

        let (main, pass) = (&report.main, report.rows.first());
        let chosen = plans().find(|row| Some(&row.tag) == main.chosen.as_ref());
        let compiling = report.rows.iter().filter(|row| row.provider == "cudnn");
        let lines: Vec<&str> = finished.stderr.lines().collect();
        TaskResult {
            provider: report.provider.clone(),
            reason,
            plan: main.chosen.as_ref().map(ToString::to_string),
            rel_error: main.rel_error.or(pass.and_then(|row| row.rel_error)),
            time_us: main.time_us.or(pass.and_then(|row| row.time_us)),
            time_spread: chosen.and_then(|row| row.time_spread),
            checked_plans: plans().filter(|row| row.outcome == Outcome::Passed).count(),
            compile_seconds: compiling
                .fold(0.0, |sum, row: &PassRow| sum + row.first_call_us / 1e6),
            warnings: report.warnings.clone(),
            defects: report.defects(),
            model: report.environment.device.clone(),
            health: report
                .details
                .get("health")
                .and_then(|health| Health::deserialize(health).ok()),
            log: matches!(status, Status::Failed | Status::Unavailable)
                .then(|| lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")),
            ..TaskResult::without_run(&task.name, device, status, String::new())
        }
    }

    pub fn shows_only_defects(&self) -> bool {
        !self.defects.is_empty() && self.status != Status::Failed
    }

    /// The device as a table or a sentence names it.
    pub fn place(&self) -> String {
        self.device.as_str().map_or_else(|| format!("GPU {}", self.device), str::to_owned)
    }
}
