//! What profiling found, as data.

use common::Invalid;
use common::ops::problem::Work;
use common::report::json::{Comparison, Section};
use common::report::plan_table::short;
use common::report::status::{Outcome, Status};
use cudnn::PlanTag;
use cudnn::defects::{self, Defect};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::case::{Case, Origin};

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
    pub in_pytorch: String,
    /// Whether a whole model can stay in this form, so that no layer converts.
    pub converts_once: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NotTried {
    pub form: String,
    pub reason: String,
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
    /// The GPU's time for all its occurrences, where a trace recorded it.
    pub recorded_us: Option<f64>,
    #[serde(flatten)]
    pub origin: Origin,
    /// The known defects whose condition it meets on this cuDNN.
    pub defects: Vec<String>,
    /// The heuristics' first choice among the plans that the filters accept, be it right or wrong.
    pub first: Option<PlanTag>,
    pub first_is_wrong: bool,
    /// Timed in the same rounds as the best plan's `time_us`.
    pub first_time_us: Option<f64>,
    pub first_kernels: Vec<String>,
    pub kernels: Vec<String>,
    pub tflops: Option<f64>,
    /// For a family that memory limits.
    pub gb_per_s: Option<f64>,
    pub flops_per_byte: f64,
    pub roofline: Option<Roofline>,
    pub roofline_share: Option<f64>,
    /// `host` or `device`.
    pub reference: Option<String>,
    /// How many plans the tuner timed.
    pub tuned_plans: u64,
    pub advice: Vec<Advice>,
    pub not_tried: Vec<NotTried>,
    pub comparisons: Vec<Comparison>,
    /// On a profile, every engine that accepts the problem.
    pub engines: Vec<serde_json::Value>,
    pub warnings: Vec<String>,
}

impl CaseResult {
    /// A result that stays `failed` until something says otherwise.
    pub fn new(
        Case { task, name, count, recorded_us, origin }: &Case,
    ) -> Result<CaseResult, Invalid> {
        let problem = task.problem()?;
        let flops = if let Work::Flops(flops) = problem.work() { flops } else { 0.0 };
        Ok(CaseResult {
            name: name.clone(),
            count: *count,
            flags: problem.flags(),
            status: Status::Failed,
            reason: None,
            section: Section { problem: problem.json(), ..Section::default() },
            recorded_us: *recorded_us,
            origin: origin.clone(),
            defects: Vec::new(),
            first: None,
            first_is_wrong: false,
            first_time_us: None,
            first_kernels: Vec::new(),
            kernels: Vec::new(),
            tflops: None,
            gb_per_s: None,
            flops_per_byte: flops
                / problem.computation().map_err(|error| Invalid(error.to_string()))?.bytes() as f64,
            roofline: None,
            roofline_share: None,
            reference: None,
            tuned_plans: 0,
            advice: Vec::new(),
            not_tried: Vec::new(),
            comparisons: Vec::new(),
            engines: Vec::new(),
            warnings: Vec::new(),
        })
    }

    /// The first choice's time over the best plan's.
    pub fn gain(&self) -> Option<f64> {
        Some(self.first_time_us? / self.section.time_us?)
    }

    /// How many times as fast the best plan or form is as what a trace recorded.
    pub fn gain_over_trace(&self) -> Option<f64> {
        Some(self.recorded_us? / self.count as f64 / self.least_micros()?)
    }

    /// The time of the best plan or form, and the form if it is one. A conversion counts unless a
    /// whole model would make it once.
    pub fn fastest_way(&self) -> Option<(f64, Option<&Advice>)> {
        let forms = self.advice.iter().map(|it| {
            (if it.converts_once { it.time_us } else { it.with_conversion_us }, Some(it))
        });
        [(self.section.time_us?, None)].into_iter().chain(forms).min_by(|a, b| a.0.total_cmp(&b.0))
    }

    pub fn least_micros(&self) -> Option<f64> {
        Some(self.fastest_way()?.0)
    }

    /// The µs of all its occurrences: as a trace recorded them, or else with the first choice.
    pub fn weight(&self) -> f64 {
        let each = self.first_time_us.or(self.section.time_us).unwrap_or(0.0);
        self.recorded_us.unwrap_or(each * self.count as f64)
    }

    /// What must be said first, if the heuristics' first choice is wrong.
    pub fn headline(&self) -> Option<String> {
        let first = self
            .section
            .plans
            .iter()
            .find(|row| self.first_is_wrong && Some(&row.tag) == self.first.as_ref())?;
        let why = first
            .defect
            .as_ref()
            .map_or(String::new(), |id| format!(", through the known defect {id}"));
        Some(format!(
            "the heuristics' first choice for {}, {}, is {}{why}. A program that takes it without checking is affected",
            self.label(),
            short(&first.tag),
            if first.outcome == Outcome::Incorrect { "wrong" } else { "one that fails" }
        ))
    }

    /// What is to be said of each known defect that it meets.
    pub fn defect_notes(&self) -> Vec<String> {
        let first = self.section.plans.iter().unique_by(|row| &row.tag.operations);
        let note = |defect: &Defect| {
            let blocked = first.clone().find(|row| row.defect.as_deref() == Some(defect.id));
            let affected = blocked.map_or(String::new(), |row| {
                format!(" The heuristics' first choice, {}, matches it, so a program that takes that plan is at risk.", short(&row.tag))
            });
            let Defect { id, description, remedy, .. } = defect;
            format!(
                "{} meets the known defect {id}. {description}{affected} {remedy}",
                self.label()
            )
        };
        self.defects.iter().filter_map(|id| defects::by_id(id)).map(note).collect()
    }

    /// Its name and operation, or its sizes if it has no name.
    pub fn label(&self) -> String {
        let problem = &self.section.problem;
        let fields = |keys: &[&str], between: &str| {
            keys.iter()
                .filter_map(|key| problem.get(key))
                .map(|value| value.to_string().replace(['"', '[', ']'], ""))
                .join(between)
        };
        let name = match problem.get("filter") {
            _ if !self.name.is_empty() => self.name.replace(char::is_control, " "),
            Some(_) => fields(&["input", "filter"], " / "),
            None => {
                let sizes =
                    fields(&["input", "batch", "m", "n", "k", "heads", "seq_len", "head_dim"], ",");
                format!("{} {sizes}", fields(&["kind", "family"], " "))
            }
        };
        format!("{name} {}", fields(&["op"], "")).trim_end().to_owned()
    }
}
