//! The whole run's verdict, as JSON and as a table.

use common::device::finding::Severity;
use common::device::machine::Stamp;
use common::device::open::Device;
use common::report::json::SCHEMA;
use common::report::output::{self, count};
use common::report::status::Status;
use common::{catalogue, say};
use itertools::Itertools;
use serde::Serialize;
use tools::machine::checkup::Checkup;

use crate::compare::Changes;
use crate::result::{DefectResult, Fault, Presence, TaskResult, device_json};
use crate::tasks::Level;

#[derive(Serialize)]
pub struct Report {
    schema: u32,
    pub status: Status,
    pub reason: String,
    #[serde(flatten)]
    pub stamp: Stamp,
    pub cudnn_version: Option<u32>,
    pub level: Option<Level>,
    /// All the tasks of that level, whether they were chosen or not.
    pub level_tasks: Vec<String>,
    /// The kernel's mark for this machine until it restarts.
    boot: Option<String>,
    #[serde(skip)]
    pub is_running: bool,
    pub seconds: f64,
    #[serde(flatten)]
    pub checkup: Checkup,
    pub results: Vec<TaskResult>,
    pub checked_plans: usize,
    pub faults: Vec<Fault>,
    pub defects: Vec<DefectResult>,
    pub warnings: Vec<String>,
    pub baseline: Option<Changes>,
}

fn shown_status(result: &TaskResult) -> String {
    match result.status {
        _ if result.shows_only_defects() => "known defect".into(),
        Status::Unavailable => "not tested".into(),
        status => status.to_string(),
    }
}

impl Report {
    pub fn new() -> Report {
        Report {
            schema: SCHEMA,
            status: Status::Failed,
            reason: String::new(),
            stamp: Stamp::now(),
            cudnn_version: None,
            level: None,
            level_tasks: Vec::new(),
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .ok()
                .map(|id| id.trim().into()),
            is_running: false,
            seconds: 0.0,
            checkup: Checkup::default(),
            results: Vec::new(),
            checked_plans: 0,
            faults: Vec::new(),
            defects: Vec::new(),
            warnings: Vec::new(),
            baseline: None,
        }
    }

    /// Sets the status and the verdict's text.
    pub fn decide(&mut self, devices: &[Device]) {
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
        } else if !self.faults.is_empty() {
            (Status::Failed, self.faults.iter().join("; "))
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
            let (plans, used) = (count(self.checked_plans, "plan"), devices.len());
            (
                Status::Passed,
                format!("on {used} of {gpus_found}, {}, with {plans} verified", self.tally()),
            )
        } else {
            let status =
                if devices[0] == Device::Host { Status::HostOnly } else { Status::Planned };
            (status, format!("on {}, {}", devices[0], self.tally()))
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

    /// The table's rows, by kind and by status.
    fn tally(&self) -> String {
        let names = self.results.iter().map(|result| &result.sample).unique();
        let (lessons, others): (Vec<_>, Vec<_>) =
            names.partition(|name| catalogue::entry(name).is_some());
        let statuses = self.results.iter().map(shown_status).sorted().dedup_with_count();
        format!(
            "{} and {} gave {}",
            count(lessons.len(), "lesson"),
            count(others.len(), "other task"),
            statuses.sorted().rev().map(|(number, status)| format!("{number} {status}")).join(", ")
        )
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
            let plan =
                provider.filter(|_| result.status.code() == 0).or(plan).unwrap_or("-".into());
            let cells = [
                result.place(),
                result.sample.clone(),
                shown_status(result),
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
        for result in self.results.iter().filter(|result| {
            !result.command.is_empty() && result.status.code() != 0 && !result.shows_only_defects()
        }) {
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
        for DefectResult { id, status } in &self.defects {
            say!("defect   {id} is {}", status.to_string().replace('_', " "));
        }
        if self.defects.iter().any(|defect| defect.status == Presence::Present) {
            say!(
                "         These faults are cuDNN's own, and no sign of a bad GPU. docs/defects.md has each."
            );
        }
        self.faults
            .iter()
            .filter(|fault| !self.reason.contains(&fault.message))
            .for_each(|fault| say!("fault: {fault}"));
        if let Some(Changes {
            compared,
            regressions,
            slowdowns,
            changed_plans,
            fixed_defects,
            new_defects,
            ..
        }) = &self.baseline
        {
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
            fixed_defects
                .iter()
                .for_each(|id| say!("  the defect {id} was present, and is now absent"));
            new_defects
                .iter()
                .for_each(|id| say!("  the defect {id} was absent, and is now present"));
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
}
