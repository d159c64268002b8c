//! What a hunt has found so far.

use std::collections::BTreeMap;

use common::child::shell_line;
use common::report::json::Environment;
use common::report::output::{self, count};
use common::report::status::{Outcome, Status};
use common::say;
use itertools::Itertools;
use serde::Serialize;

use super::draw::Probe;
use super::examine::{Cause, Examined, Failure, Symptom};

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Counts {
    pub problems: u64,
    /// Problems that cuDNN had no plan for, or that could not be checked.
    pub skipped: u64,
    /// Plans that cuDNN built, or on a profile offered.
    pub plans: u64,
    /// Plans that ran, and were compared with the reference.
    pub checked_plans: u64,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub cause: Cause,
    /// How many plans showed it.
    pub count: u64,
    /// The problem that it was found on.
    pub found_on: String,
    pub smallest: Probe,
    pub plan: Option<String>,
    pub message: String,
    pub command: String,
    /// A paragraph for a bug report.
    pub report: String,
}

#[derive(Debug, Serialize)]
pub struct Drawn {
    number: u64,
    #[serde(flatten)]
    probe: Probe,
}

#[derive(Debug, Default, Serialize)]
pub struct Tally {
    pub environment: Environment,
    #[serde(flatten)]
    pub total: Counts,
    pub families: BTreeMap<String, Counts>,
    /// For each known defect, how many plans showed it.
    pub known_defects: BTreeMap<String, u64>,
    pub failures: Vec<Finding>,
    pub drawn: Vec<Drawn>,
    #[serde(skip)]
    pub stopped: Option<(Status, String)>,
}

impl Tally {
    /// Counts a problem. Returns the positions of the findings that are new with it.
    pub fn add(
        &mut self,
        number: u64,
        probe: &Probe,
        examined: &Examined,
    ) -> std::ops::Range<usize> {
        let rows = |is_it: fn(Outcome) -> bool| {
            examined.section.plans.iter().filter(|row| is_it(row.outcome)).count() as u64
        };
        for counts in [&mut self.total, self.families.entry(probe.task.family.clone()).or_default()]
        {
            counts.problems += 1;
            counts.skipped += u64::from(
                examined.stopped.as_ref().is_some_and(|(status, _)| *status != Status::Failed),
            );
            counts.plans += rows(|outcome| outcome <= Outcome::Offered);
            counts.checked_plans +=
                rows(|outcome| matches!(outcome, Outcome::Passed | Outcome::Incorrect));
        }
        let faulty = examined.section.plans.iter().filter(|row| row.outcome.is_fault());
        for id in faulty.filter_map(|row| row.defect.clone()) {
            *self.known_defects.entry(id).or_default() += 1;
        }
        let at = self.drawn.partition_point(|drawn| drawn.number < number);
        self.drawn.insert(at, Drawn { number, probe: probe.clone() });

        let before = self.failures.len();
        for failure in examined.failures(&probe.task.family) {
            match self.failures.iter_mut().find(|known| known.cause == failure.cause) {
                Some(known) => known.count += 1,
                None => self.failures.push(Finding::new(probe, failure)),
            }
        }
        before..self.failures.len()
    }

    pub fn progress(&self) -> String {
        let (Counts { problems, plans, checked_plans, .. }, known) =
            (self.total, self.known_defects.values().sum::<u64>());
        let plans = if self.is_on_gpu() {
            format!("{checked_plans} checked")
        } else {
            format!("{plans} planned")
        };
        format!(
            "{}, {plans}, {known} with known defects, {}",
            count(problems, "problem"),
            count(self.failures.len(), "new failure")
        )
    }

    fn is_on_gpu(&self) -> bool {
        self.environment.kind.as_deref() == Some("gpu")
    }

    /// Writes each finding's command and paragraph. `flags` are those of the hunt that a command needs too.
    pub fn describe(&mut self, flags: &[String]) {
        let Environment { device, arch, cudnn_version, cudnn_path, .. } = self.environment.clone();
        let (cudnn, device) =
            (cudnn::Version(cudnn_version.unwrap_or(0)), device.unwrap_or_default());
        let place = if self.is_on_gpu() { "on" } else { "planning without a GPU for" };
        for finding in &mut self.failures {
            let Probe { task, fill, only } = &finding.smallest;
            let engine = only
                .iter()
                .map(|engine| format!(" --engine {}_eng{}", engine.operations, engine.index))
                .join("");
            let words = format!(
                "cudnn_stress --family {} {} --fill {fill}{engine} --cudnn",
                task.family, task.flags
            );
            finding.command = shell_line(
                words
                    .split(' ')
                    .chain(cudnn_path.as_deref())
                    .chain(flags.iter().map(|flag| &**flag)),
            );
            let what = match finding.cause.symptom {
                Symptom::Wrong => "computes a wrong result, against a reference in f64,",
                Symptom::Varies => "gives other bits from run to run",
                Symptom::Crash => "ends the process",
                Symptom::Hang => "never ends",
                Symptom::Error => "fails",
            };
            let who = finding
                .plan
                .as_ref()
                .map_or("the backend API".into(), |tag| format!("the plan {tag}"));
            finding.report = format!(
                "With cuDNN {cudnn}, {place} {device} (sm_{}), {who} {what} for this {} problem: {}. In detail: {}. {} showed it, first for {}.",
                arch.unwrap_or(0),
                task.family,
                task.flags,
                finding.message.lines().map(str::trim).join("; "),
                count(finding.count, "plan"),
                finding.found_on
            );
        }
    }

    pub fn print(&self) {
        let row = |(family, counts): (&String, &Counts)| {
            let numbers = [counts.problems, counts.skipped, counts.plans, counts.checked_plans];
            [family.clone()].into_iter().chain(numbers.map(|number| number.to_string()))
        };
        output::table(
            &["family", ">problems", ">without a plan", ">plans", ">checked"],
            self.families.iter().map(row),
        );
        for (id, plans) in &self.known_defects {
            say!("known    {id}: {}", count(plans, "plan"));
        }
        for (finding, number) in self.failures.iter().zip(1..) {
            say!("\nNew failure {number}. {}\nTo reproduce: {}", finding.report, finding.command);
        }
        if !self.failures.is_empty() && self.is_on_gpu() {
            say!(
                "\nRun each command on another GPU. If it fails there too, the fault is the library's."
            );
        }
    }

    pub fn verdict(&self) -> (Status, String) {
        let untested = if self.is_on_gpu() { "" } else { " No GPU was tested." };
        let text = format!("{}.{untested}", self.progress());
        match &self.stopped {
            _ if !self.failures.is_empty() => (Status::Failed, text),
            Some((status, reason)) if self.total.problems == 0 => (*status, reason.clone()),
            Some((status, reason)) if reason == "interrupted" => {
                (*status, format!("interrupted after {text}"))
            }
            _ if self.total.checked_plans > self.known_defects.values().sum() => {
                (Status::Passed, text)
            }
            _ if self.total.plans > 0 && !self.is_on_gpu() => (Status::Planned, text),
            _ => (Status::Skipped, format!("nothing was verified in that time: {text}")),
        }
    }
}

impl Finding {
    fn new(probe: &Probe, failure: Failure) -> Finding {
        let [command, report] = Default::default();
        Finding {
            count: 1,
            found_on: probe.task.flags.clone(),
            smallest: Probe { only: failure.cause.engine.clone(), ..probe.clone() },
            plan: failure.plan.map(|row| row.tag.to_string()),
            cause: failure.cause,
            message: failure.message,
            command,
            report,
        }
    }

    /// Takes a smaller problem that showed the same.
    pub fn narrow(&mut self, probe: Probe, failure: Failure) {
        (self.smallest, self.plan, self.message) =
            (probe, failure.plan.map(|row| row.tag.to_string()), failure.message);
    }
}
