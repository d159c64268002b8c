//! The whole run's verdict, as a table, as JSON and as JUnit XML.

use std::time::{Duration, SystemTime};

use common::device::checkup::Checkup;
use common::device::finding::Severity;
use common::device::open::Device;
use common::report::json::SCHEMA;
use common::report::output::{self, count};
use common::report::status::Status;
use common::say;
use itertools::Itertools;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};
use serde::Serialize;

use crate::compare::Changes;
use crate::result::{TaskResult, device_json};
use crate::tasks::Level;

#[derive(Serialize)]
pub struct Report {
    schema: u32,
    pub status: Status,
    pub reason: String,
    host: String,
    /// When the run started, in UTC.
    time: String,
    /// The samples' version.
    version: &'static str,
    cudnn_version: Option<u32>,
    pub level: Option<Level>,
    pub seconds: f64,
    #[serde(flatten)]
    pub checkup: Checkup,
    pub results: Vec<TaskResult>,
    checked_plans: usize,
    pub warnings: Vec<String>,
    pub baseline: Option<Changes>,
}

impl Report {
    pub fn new() -> Report {
        Report {
            schema: SCHEMA,
            status: Status::Failed,
            reason: String::new(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            version: env!("CARGO_PKG_VERSION"),
            cudnn_version: None,
            level: None,
            seconds: 0.0,
            checkup: Checkup::default(),
            results: Vec::new(),
            checked_plans: 0,
            warnings: Vec::new(),
            baseline: None,
        }
    }

    /// Sets the status and the verdict's text.
    pub fn decide(&mut self, devices: &[Device], expect_gpus: Option<usize>) {
        self.cudnn_version = self.checkup.in_use().and_then(|install| install.version);
        self.checked_plans = self.results.iter().map(|result| result.checked_plans).sum();
        let with = |status| self.results.iter().filter(move |result| result.status == status);
        let name_places = |status| {
            let by_place = with(status).chunk_by(|result| result.place());
            by_place
                .into_iter()
                .map(|(place, results)| {
                    format!("{place} ({})", results.map(|result| &result.sample).join(", "))
                })
                .join("; ")
        };
        let on_gpus = devices.iter().all(|device| matches!(device, Device::Gpu(_)));
        let errors = self.checkup.errors().map(|finding| &finding.code).unique().join(", ");
        let found = self.checkup.gpus.len();
        let gpus_found = count(found, "GPU");
        let regressions = self.baseline.as_ref().map_or(0, |changes| changes.regressions.len());
        let has_result = |device: &&Device| {
            self.results
                .iter()
                .any(|result| result.device == device_json(device) && result.status.code() == 0)
        };

        let (status, text) = if with(Status::Failed).count() > 0 {
            (Status::Failed, format!("failures on {}", name_places(Status::Failed)))
        } else if regressions > 0 {
            (Status::Failed, format!("worse than the baseline in {}", count(regressions, "result")))
        } else if let Some(expected) =
            expect_gpus.filter(|&expected| expected != found && (found > 0 || !on_gpus))
        {
            (Status::Failed, format!("--expect-gpus is {expected}"))
        } else if on_gpus && (!errors.is_empty() || devices.is_empty()) {
            let gpus = self
                .checkup
                .errors()
                .filter_map(|finding| finding.gpu)
                .unique()
                .map(|gpu| format!("GPU {gpu} "))
                .join("and ");
            (
                Status::Unavailable,
                format!(
                    "{gpus}not tested: {}",
                    if errors.is_empty() { "there is no GPU" } else { &errors }
                ),
            )
        } else if let Some(first) = with(Status::Unavailable).next() {
            let cause = first
                .reason
                .as_deref()
                .unwrap_or_default()
                .lines()
                .take_while(|line| !line.starts_with("Fix: "))
                .map(str::trim)
                .join(" ");
            (
                Status::Unavailable,
                format!(
                    "not tested on {}: {cause}",
                    with(Status::Unavailable).map(TaskResult::place).unique().join(", ")
                ),
            )
        } else if let Some(device) = devices.iter().find(|device| on_gpus && !has_result(device)) {
            (
                Status::Skipped,
                format!("every sample was skipped on GPU {device}, so nothing was verified"),
            )
        } else if on_gpus {
            (
                Status::Passed,
                format!(
                    "{} and {} verified on {} of {gpus_found}",
                    count(with(Status::Passed).count(), "run"),
                    count(self.checked_plans, "plan"),
                    devices.len()
                ),
            )
        } else {
            let status =
                if devices[0] == Device::Host { Status::HostOnly } else { Status::Planned };
            (
                status,
                format!(
                    "on {}, {} ended well, with {} skipped",
                    devices[0],
                    self.results.len() - with(Status::Skipped).count(),
                    with(Status::Skipped).count()
                ),
            )
        };

        let visible = self
            .checkup
            .cuda_visible_devices
            .as_ref()
            .map_or(String::new(), |value| format!(", with CUDA_VISIBLE_DEVICES={value:?}"));
        let tested = if with(Status::Passed).count() == 0 { " No GPU was tested." } else { "" };
        (self.status, self.reason) =
            (status, format!("{text}. CUDA sees {gpus_found}{visible}.{tested}"));
        if on_gpus && self.checkup.pci_cards > found {
            self.warnings.push(format!(
                "the PCI bus has {}, and CUDA sees {found}",
                count(self.checkup.pci_cards, "NVIDIA GPU")
            ));
        }
    }

    pub fn print(&self) {
        let several = !self.results.iter().map(|result| &result.device).all_equal();
        let row = |result: &TaskResult| {
            let plan = result
                .plan
                .as_ref()
                .and_then(|tag| Some(tag[tag.rfind("_eng")? + 1..].split('_').next()?.to_owned()));
            let provider =
                result.provider.clone().filter(|provider| provider != "cudnn" || plan.is_none());
            let status = if result.status == Status::Unavailable {
                "not tested".into()
            } else {
                result.status.to_string()
            };
            let plan =
                provider.filter(|_| result.status.code() == 0).or(plan).unwrap_or("-".into());
            let cells = [
                result.place(),
                result.sample.clone(),
                status,
                plan,
                output::error(result.rel_error),
                output::figure(result.time_us),
                format!("{:.1}", result.seconds),
            ];
            cells.into_iter().skip(usize::from(!several))
        };
        if !self.results.is_empty() {
            output::table(
                &["device", "sample", "status", "plan", ">error", ">µs", ">seconds"]
                    [usize::from(!several)..],
                self.results.iter().map(row),
            );
        }
        for result in self
            .results
            .iter()
            .filter(|result| !result.command.is_empty() && result.status.code() != 0)
        {
            say!(
                "{} on {}, {}: {}",
                result.sample,
                result.place(),
                result.status,
                result.reason.as_deref().unwrap_or_default()
            );
            if let Some(log) = &result.log {
                say!(
                    "{}\nTo reproduce: {}\n",
                    log.lines().map(|line| format!("  | {line}")).join("\n"),
                    result.command
                );
            }
        }
        for finding in self
            .checkup
            .findings
            .iter()
            // A run that asked for no GPU has no use for what only a GPU needs.
            .filter(|finding| {
                finding.severity == Severity::Error
                    || self.results.iter().all(|result| result.device.is_number())
            })
            .sorted_by_key(|finding| std::cmp::Reverse(finding.severity))
        {
            say!("{}: {finding}", finding.severity);
        }
        if let Some(Changes { compared, regressions, slowdowns, changed_plans }) = &self.baseline {
            say!(
                "baseline: {} compared; newly failed or skipped: {}, slower: {}, changed plans: {}",
                count(compared, "result"),
                regressions.len(),
                slowdowns.len(),
                changed_plans.len()
            );
            regressions
                .iter()
                .chain(slowdowns)
                .chain(changed_plans)
                .for_each(|change| say!("  {change}"));
        }
        self.warnings.iter().for_each(|warning| say!("warning: {warning}"));
        let compiling =
            self.results.iter().map(|result| result.compile_seconds).fold(0.0, f64::max);
        let apart = if compiling > 0.0 {
            format!(", with {compiling:.1} s of cuDNN's causal compilation beside the rest")
        } else {
            String::new()
        };
        say!("took {:.1} s{apart}", self.seconds);
    }

    pub fn junit(&self) -> anyhow::Result<String> {
        let status_of = |status: Status, reason: &str, log: &str| {
            let mut case = match status {
                Status::Passed => return TestCaseStatus::success(),
                Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
                Status::Unavailable | Status::Invalid => {
                    TestCaseStatus::non_success(NonSuccessKind::Error)
                }
                // A plan or a host result is no GPU result, and must not show as green.
                Status::Skipped | Status::Planned | Status::HostOnly => TestCaseStatus::skipped(),
            };
            case.set_message(format!("{status}: {reason}")).set_description(log);
            case
        };
        let driver = self.checkup.driver.clone().unwrap_or_default();
        let mut properties = vec![
            ("host".to_owned(), self.host.clone()),
            ("time".into(), self.time.clone()),
            ("version".into(), self.version.into()),
            ("cudnn_version".into(), self.cudnn_version.iter().join("")),
            ("driver_version".into(), driver.version.unwrap_or_default()),
            ("cuda_version".into(), driver.cuda_version.iter().join("")),
        ];
        for gpu in &self.checkup.gpus {
            let fields =
                [("name", &gpu.name), ("uuid", &gpu.uuid), ("pci_address", &gpu.pci_address)];
            properties.extend(
                fields.map(|(field, value)| (format!("gpu{}.{field}", gpu.index), value.clone())),
            );
        }

        let mut suite = TestSuite::new("cudnn_smoke");
        suite
            .add_properties(properties.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        for result in &self.results {
            let log = result
                .log
                .as_ref()
                .map_or(String::new(), |log| format!("{log}\nTo reproduce: {}", result.command));
            let mut case = TestCase::new(
                &result.sample,
                status_of(
                    result.status,
                    result.reason.as_deref().unwrap_or("no GPU was tested"),
                    &log,
                ),
            );
            case.set_classname(result.place()).set_time(Duration::from_secs_f64(result.seconds));
            suite.add_test_case(case);
        }
        // A run can fail with no failed sample, and CI must see that too.
        if self.status.code() != 0
            && self.results.iter().all(|result| result.status != Status::Failed)
        {
            let status = if self.status == Status::Skipped { Status::Failed } else { self.status };
            suite.add_test_case(TestCase::new(
                "verdict",
                status_of(status, &self.reason, &self.checkup.findings.iter().join("\n")),
            ));
        }
        let mut report = quick_junit::Report::new("cudnn_smoke");
        report.add_test_suite(suite);
        Ok(report.to_string()?)
    }
}
