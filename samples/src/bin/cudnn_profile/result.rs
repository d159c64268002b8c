//! What profiling found, as data.

use common::Invalid;
use common::ops::registry;
use common::ops::workload::{Work, Workload};
use common::report::json::{Comparison, Environment, PlanRow, Section};
use common::report::status::Status;
use cudnn::PlanTag;
use serde::{Deserialize, Serialize};

/// One problem to profile, of any family.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub family: String,
    pub flags: String,
    pub name: String,
    /// How often it occurs.
    pub count: u64,
}

impl Task {
    /// Its workload, and similar ones.
    pub fn read(&self) -> Result<registry::Asked, Invalid> {
        (registry::family(&self.family)?.parse)(&self.flags)
    }
}

/// The ceilings of this GPU for one type, as measured in this run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Roofline {
    /// Of a large problem of the same family.
    pub tflops: f64,
    /// Of a large copy, counting bytes read and written.
    pub gb_per_s: f64,
}

/// An equivalent form of a problem, checked against the original's reference.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Advice {
    pub form: String,
    pub flags: String,
    pub time_us: f64,
    pub with_conversion_us: f64,
    pub gain: f64,
    pub gain_with_conversion: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CaseResult {
    pub name: String,
    pub count: u64,
    pub flags: String,
    pub status: Status,
    pub reason: Option<String>,
    #[serde(flatten)]
    pub section: Section,
    /// The heuristics' first plan that is right.
    pub first: Option<PlanTag>,
    /// Timed in the same rounds as the best plan's `time_us`.
    pub first_time_us: Option<f64>,
    pub first_kernels: Vec<String>,
    pub kernels: Vec<String>,
    pub tflops: Option<f64>,
    pub flops_per_byte: f64,
    pub roofline: Option<Roofline>,
    pub roofline_share: Option<f64>,
    /// `host` or `device`.
    pub reference: Option<String>,
    /// How many plans the tuner timed.
    pub tuned_plans: u64,
    pub advice: Vec<Advice>,
    pub comparisons: Vec<Comparison>,
    /// On a profile, every engine that accepts the problem.
    pub engines: Vec<serde_json::Value>,
    pub warnings: Vec<String>,
}

impl CaseResult {
    /// A result that stays `failed` until something says otherwise.
    pub fn new(Task { name, count, .. }: &Task, problem: &dyn Workload) -> CaseResult {
        let flops = if let Work::Flops(flops) = problem.work() { flops } else { 0.0 };
        CaseResult {
            name: name.clone(),
            count: *count,
            flags: problem.flags(),
            status: Status::Failed,
            reason: None,
            section: Section { problem: problem.json(), ..Section::default() },
            first: None,
            first_time_us: None,
            first_kernels: Vec::new(),
            kernels: Vec::new(),
            tflops: None,
            flops_per_byte: flops / problem.bytes() as f64,
            roofline: None,
            roofline_share: None,
            reference: None,
            tuned_plans: 0,
            advice: Vec::new(),
            comparisons: Vec::new(),
            engines: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn best(&self) -> Option<&PlanRow> {
        self.section.plans.iter().find(|row| Some(&row.tag) == self.section.chosen.as_ref())
    }

    /// The first choice's time over the best plan's.
    pub fn gain(&self) -> Option<f64> {
        Some(self.first_time_us? / self.section.time_us?)
    }

    /// Its name and operation, or its sizes if it has no name.
    pub fn label(&self) -> String {
        let field =
            |name: &str| self.section.problem[name].to_string().replace(['"', '[', ']'], "");
        let name = if self.name.is_empty() {
            format!("{} / {}", field("input"), field("filter"))
        } else {
            self.name.replace(char::is_control, " ")
        };
        format!("{name} {}", field("op"))
    }
}

/// A plan of one graph. An equivalent form of the problem may have a plan with the same tag.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspect {
    pub tag: PlanTag,
    /// The form that it is for, if not the problem itself.
    pub form: Option<String>,
}

/// What a worker tells its parent, one line each.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Opened(Environment),
    /// If the worker dies or stalls now, this plan is to blame. `None` clears that.
    Trying(Option<Suspect>),
    Finished(Box<CaseResult>),
    /// The run cannot go on.
    Stopped(Status, String),
}
