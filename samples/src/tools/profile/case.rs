//! A problem as the readers give it.

use std::sync::LazyLock;

use common::Invalid;
use common::ops::family::Family;
use cudnn::{GraphBuilder, Version, defects};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tools::problems::Task;

/// How `--list` marks a problem whose source computed it in full f32.
pub const WITHOUT_TF32: &str = "without TF32";
const MOST_NAMES: usize = 100;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Case {
    pub task: Task,
    pub name: String,
    /// How often it occurs.
    pub count: u64,
    /// The GPU's time for all those occurrences, where a trace recorded it.
    pub recorded_us: Option<f64>,
    pub origin: Origin,
}

/// What a model says of a problem, beyond its sizes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The other layers that have this problem.
    pub other_names: Vec<String>,
    /// Whether the model computes it in separate steps.
    pub is_spelled_out: bool,
    /// The part of a matmul's recorded time that such attention has too.
    pub shared_us: f64,
    pub no_tf32: bool,
    /// Whether its plans compute with less precision than the model did.
    pub costs_precision: bool,
    /// What would make PyTorch run the best plan.
    pub in_pytorch: Option<String>,
}

impl Case {
    pub fn new(task: Task) -> Case {
        Case { task, name: String::new(), count: 1, recorded_us: None, origin: Origin::default() }
    }

    pub fn of<F: Family>(problem: &F) -> Case {
        Case::new(Task { family: F::NAME.into(), flags: problem.flags() })
    }

    /// The problem that these flags of a family describe.
    pub fn parse(family: &str, flags: &str) -> Result<Case, Invalid> {
        let task = Task { family: family.into(), flags: flags.into() };
        let problem = task.problem().map_err(|Invalid(cause)| {
            Invalid(cause.lines().next().unwrap_or_default().trim_start_matches("error: ").into())
        })?;
        Ok(Case::new(Task { flags: problem.flags(), ..task }))
    }

    /// Adds more occurrences of the same problem.
    pub fn absorb(&mut self, other: &Case) {
        self.count = self.count.saturating_add(other.count);
        self.recorded_us =
            self.recorded_us.into_iter().chain(other.recorded_us).reduce(|a, b| a + b);
        self.origin.shared_us += other.origin.shared_us;
        let names = &mut self.origin.other_names;
        for name in [&other.name].into_iter().chain(&other.origin.other_names) {
            if self.name.is_empty() {
                self.name.clone_from(name);
            } else if !["", &self.name].contains(&&**name)
                && names.len() < MOST_NAMES
                && !names.contains(name)
            {
                names.push(name.clone());
            }
        }
    }

    pub fn is_f32(&self, family: &str) -> bool {
        self.task.family == family && self.task.flags.contains("--dtype f32")
    }

    /// Its entry in the report's `problems`.
    pub fn json(&self) -> Result<serde_json::Value, Invalid> {
        let problem = self.task.problem()?;
        let mut json = problem.json();
        (json["name"], json["count"]) = (self.name.as_str().into(), self.count.into());
        json["other_names"] = self.origin.other_names.clone().into();
        json["recorded_us"] = self.recorded_us.into();
        json["defects"] = defects_met(&problem.graphs(), &TESTED).into();
        Ok(json)
    }
}

/// Every cuDNN on which defects were looked for.
static TESTED: LazyLock<Vec<Version>> = LazyLock::new(|| {
    let defects = defects::KNOWN.iter().filter(|defect| defect.reproducer.is_some());
    defects.flat_map(|defect| defect.seen).map(|seen| seen.cudnn).unique().collect()
});

/// The ids of the known defects that any of these graphs meets on any of these versions.
pub fn defects_met(graphs: &[GraphBuilder], versions: &[Version]) -> Vec<String> {
    let met = graphs
        .iter()
        .cartesian_product(versions)
        .flat_map(|(graph, &cudnn)| defects::met_by(graph, cudnn));
    met.map(|defect| defect.id.to_owned()).unique().collect()
}
