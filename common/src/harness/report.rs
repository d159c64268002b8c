//! What a run found, as data. docs/interface.md describes its JSON.

use std::process::ExitCode;

use cudnn::{Candidate, NumericalNote, PlanTag, Rejection, Target};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::device::finding::Finding;
use super::timing::Timing;
use crate::host::check::Verdict;

/// The version of every report's JSON.
pub const SCHEMA: u32 = 1;

/// How a run ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// A GPU computed, and every result was right.
    Passed,
    /// cuDNN planned for a device profile.
    Planned,
    HostOnly,
    Failed,
    Invalid,
    Unavailable,
    Skipped,
}

crate::spelled!(Status {
    Passed: "passed",
    Planned: "planned",
    HostOnly: "host_only",
    Failed: "failed",
    Invalid: "invalid",
    Unavailable: "unavailable",
    Skipped: "skipped",
});

impl Status {
    pub fn code(self) -> u8 {
        match self {
            Status::Passed | Status::Planned | Status::HostOnly => 0,
            Status::Failed => 1,
            Status::Invalid => 2,
            Status::Unavailable => 3,
            Status::Skipped => 77,
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> ExitCode {
        status.code().into()
    }
}

/// What became of one plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Incorrect,
    Failed,
    Passed,
    /// Built, and not executed.
    Built,
    Blocked,
    Filtered,
    NotSupported,
}

crate::spelled!(Outcome {
    Incorrect: "incorrect",
    Failed: "failed",
    Passed: "passed",
    Built: "built",
    Blocked: "blocked",
    Filtered: "filtered",
    NotSupported: "not_supported",
});

impl Outcome {
    pub fn is_fault(self) -> bool {
        matches!(self, Outcome::Incorrect | Outcome::Failed)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlanRow {
    pub tag: PlanTag,
    pub engine: u32,
    pub knobs: Map<String, Value>,
    pub notes: Vec<String>,
    pub workspace_bytes: Option<u64>,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub time_us: Option<f64>,
    pub rel_error: Option<f64>,
    /// Half the interquartile range of the timings, over their median.
    pub time_spread: Option<f64>,
    pub build_us: Option<f64>,
}

impl From<&Candidate> for PlanRow {
    fn from(Candidate { tag, notes, plan }: &Candidate) -> PlanRow {
        let (outcome, workspace_bytes) = match plan {
            Ok(plan) => (Outcome::Built, Some(plan.workspace_bytes())),
            Err(Rejection::Workspace { needed, .. }) => (Outcome::Filtered, Some(*needed)),
            Err(Rejection::Filtered(_)) => (Outcome::Filtered, None),
            Err(Rejection::Blocked(_)) => (Outcome::Blocked, None),
            Err(Rejection::NotSupported(_)) => (Outcome::NotSupported, None),
            Err(_) => (Outcome::Failed, None),
        };
        let mut notes = notes.clone();
        if plan.as_ref().is_ok_and(super::describe::has_narrow_sums)
            && !notes.has(NumericalNote::REDUCED_PRECISION_REDUCTION)
        {
            notes.numerical.push(NumericalNote::REDUCED_PRECISION_REDUCTION);
        }
        PlanRow {
            tag: tag.clone(),
            engine: tag.engine,
            knobs: tag
                .knobs
                .iter()
                .map(|(knob, value)| (knob.0.to_string(), Value::from(*value)))
                .collect(),
            notes: notes.names(),
            workspace_bytes,
            outcome,
            reason: plan.as_ref().err().map(ToString::to_string),
            time_us: None,
            rel_error: None,
            time_spread: None,
            build_us: plan.as_ref().ok().map(|plan| plan.build_time().as_secs_f64() * 1e6),
        }
    }
}

impl PlanRow {
    /// Sets the outcome, unless the plan already has a fault: a later pass does not undo one.
    pub fn conclude(&mut self, outcome: Outcome, reason: Option<String>) {
        if !self.outcome.is_fault() {
            (self.outcome, self.reason) = (outcome, reason);
        }
    }

    pub fn set_verdict(&mut self, verdict: &Verdict) {
        if !self.outcome.is_fault() {
            self.rel_error = Some(verdict.rel_error);
        }
        self.conclude(
            if verdict.passed() { Outcome::Passed } else { Outcome::Incorrect },
            verdict.fault.clone(),
        );
    }

    pub fn set_timing(&mut self, timing: Timing) {
        (self.time_us, self.time_spread) = (Some(timing.micros), Some(timing.spread));
    }
}

/// One graph, or one chain of graphs, and its plans.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Section {
    pub problem: Value,
    pub plans: Vec<PlanRow>,
    pub chosen: Option<PlanTag>,
    /// The time of the chosen plan, or of the whole chain.
    pub time_us: Option<f64>,
    pub rel_error: Option<f64>,
}

impl Section {
    /// The row for a candidate, added at the end if its tag is new.
    pub fn row(&mut self, candidate: &Candidate) -> &mut PlanRow {
        let known = self.plans.iter().position(|row| row.tag == candidate.tag);
        let index = known.unwrap_or_else(|| {
            self.plans.push(candidate.into());
            self.plans.len() - 1
        });
        &mut self.plans[index]
    }
}

/// A graph that is there for comparison with the main one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Comparison {
    pub name: String,
    /// Why it has no plan.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub section: Section,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Environment {
    pub device: Option<String>,
    /// `gpu`, `profile` or `host`.
    pub kind: Option<String>,
    pub arch: Option<u32>,
    pub cudnn_version: Option<u32>,
    pub cudnn_path: Option<String>,
    /// The CUDA libraries that the process had mapped.
    pub libraries: Vec<String>,
}

impl Environment {
    pub fn of(target: Option<&Target>) -> Environment {
        let kind = target
            .map_or("host", |target| if target.handle().is_some() { "gpu" } else { "profile" });
        Environment {
            device: Some(target.map_or("host", Target::name).to_owned()),
            kind: Some(kind.to_owned()),
            arch: target.map(Target::arch),
            cudnn_version: target.map(|target| target.cudnn().version().0),
            cudnn_path: target.map(|target| target.cudnn().folder().display().to_string()),
            libraries: cuda_libraries(),
        }
    }
}

/// The paths of the driver, cuDNN and its companions, as this process has them mapped.
pub fn cuda_libraries() -> Vec<String> {
    let paths = cudnn::mapped_libraries().into_iter().map(|file| file.display().to_string());
    let is_cuda = |path: &String| {
        ["/libcuda.", "/libcudnn", "/libcublas", "/libnvrtc"].iter().any(|name| path.contains(name))
    };
    itertools::sorted(paths.filter(is_cuda)).collect()
}

/// A lesson's whole result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub schema: u32,
    pub sample: String,
    pub status: Status,
    pub reason: Option<String>,
    pub environment: Environment,
    #[serde(flatten)]
    pub main: Section,
    pub comparisons: Vec<Comparison>,
    /// `hit` or `miss`, for the first look-up.
    pub cache: Option<String>,
    /// Who computed the result: `cudnn`, `graph`, `native` or `host`.
    pub provider: Option<String>,
    /// Each direction of each provider, in the causal lessons.
    pub rows: Vec<super::causal::Row>,
    /// How many GPU results were checked and right.
    pub verified: u64,
    pub warnings: Vec<String>,
    pub findings: Vec<Finding>,
    /// Figures that only this lesson has.
    pub details: Map<String, Value>,
}

impl Report {
    /// A report that stays `failed` until something says otherwise.
    pub fn new(sample: &str) -> Report {
        Report {
            schema: SCHEMA,
            sample: sample.to_owned(),
            status: Status::Failed,
            reason: None,
            environment: Environment::default(),
            main: Section::default(),
            comparisons: Vec::new(),
            cache: None,
            provider: None,
            rows: Vec::new(),
            verified: 0,
            warnings: Vec::new(),
            findings: Vec::new(),
            details: Map::new(),
        }
    }

    /// Each incorrect or failed plan, with its cause.
    pub fn faults(&self) -> Vec<String> {
        let compared =
            self.comparisons.iter().map(|other| (format!(" in {}", other.name), &other.section));
        let mut faults = Vec::new();
        for (place, section) in [(String::new(), &self.main)].into_iter().chain(compared) {
            let rows = section.plans.iter().filter(|row| row.outcome.is_fault());
            faults.extend(rows.map(|row| {
                format!("{}{place}: {}", row.tag, row.reason.as_deref().unwrap_or_default())
            }));
        }
        faults
    }
}
