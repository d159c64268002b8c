//! One task's result, judged from what its process printed and how it ended.

use common::harness::child::Finished;
use common::harness::device::Device;
use common::harness::report::Status;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A report keeps this much of the end of a log.
const LOG_LINES: usize = 60;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskResult {
    pub sample: String,
    /// A GPU's index, or the name of a profile or the host.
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
        }
    }

    /// Believes a child only as far as its report and its exit code bear each other out.
    pub fn judge(
        sample: &str,
        device: &Device,
        is_required: bool,
        finished: &Finished,
    ) -> TaskResult {
        let report: Value = serde_json::from_str(&finished.stdout).unwrap_or_default();
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let compared =
            list(&report["comparisons"]).iter().flat_map(|other| list(&other["plans"])).collect();
        let (plans, rows) = ([list(&report["plans"]), compared].concat(), list(&report["rows"]));
        let has_fault = plans
            .iter()
            .chain(&rows)
            .any(|plan| plan["outcome"] == "incorrect" || plan["outcome"] == "failed");
        let is_by_cudnn = report["verified"] != 0
            && report["provider"] != "native"
            && report["provider"] != "host";

        let (on_gpu, reason) = (matches!(device, Device::Gpu(_)), text(&report["reason"]));
        let failed = |why: String| (Status::Failed, Some(why));
        let claimed = text(&report["status"]).and_then(|status| status.parse::<Status>().ok());
        let (status, reason) = match claimed {
            None => failed(format!("it {}, and gave no report", finished.ending)),
            Some(status) if finished.ending.code() != Some(status.code().into()) => {
                failed(format!("it reported {status}, and {}", finished.ending))
            }
            Some(Status::Failed | Status::Invalid) => (Status::Failed, reason),
            Some(status) if has_fault => {
                failed(format!("it reported {status}, and lists a wrong or failed plan"))
            }
            Some(Status::Skipped) if on_gpu && is_required => failed(format!(
                "every supported GPU can run this, and it was skipped: {}",
                reason.unwrap_or_default()
            )),
            Some(status @ (Status::Planned | Status::HostOnly)) if on_gpu => {
                failed(format!("it ended as {status}, and did not use the GPU"))
            }
            Some(Status::Passed) if !on_gpu || !is_by_cudnn => {
                failed("it reported passed, with no result that cuDNN computed on a GPU".into())
            }
            Some(status) => (status, reason),
        };

        let chosen = plans.iter().find(|plan| plan["tag"] == report["chosen"]);
        let measured = |field: &str| {
            [Some(&report), rows.first(), chosen]
                .into_iter()
                .flatten()
                .find_map(|from| from[field].as_f64())
        };
        let compiling = rows
            .iter()
            .filter(|row| row["provider"] == "cudnn")
            .filter_map(|row| row["first_call_us"].as_f64());
        let lines: Vec<&str> = finished.stderr.lines().collect();
        TaskResult {
            provider: text(&report["provider"]),
            reason,
            plan: text(&report["chosen"]),
            rel_error: measured("rel_error"),
            time_us: measured("time_us"),
            time_spread: measured("time_spread"),
            checked_plans: plans.iter().filter(|plan| plan["outcome"] == "passed").count(),
            compile_seconds: compiling.fold(0.0, |sum, micros| sum + micros / 1e6),
            warnings: list(&report["warnings"]).iter().filter_map(text).collect(),
            log: matches!(status, Status::Failed | Status::Unavailable)
                .then(|| lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")),
            ..TaskResult::without_run(sample, device, status, String::new())
        }
    }

    /// The device as a table or a sentence names it.
    pub fn place(&self) -> String {
        self.device.as_str().map_or_else(|| format!("GPU {}", self.device), str::to_owned)
    }
}
