//! A problem as the readers give it.

use common::Invalid;
use common::ops::family::Family;
use cudnn::{GraphBuilder, Version, defects};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tools::problems::Task;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Case {
    pub task: Task,
    pub name: String,
    /// How often it occurs.
    pub count: u64,
    /// The GPU's time for all those occurrences, where a trace recorded it.
    pub recorded_us: Option<f64>,
}

impl Case {
    pub fn new(task: Task) -> Case {
        Case { task, name: String::new(), count: 1, recorded_us: None }
    }

    pub fn of<F: Family>(problem: &F) -> Case {
        Case::new(Task { family: F::NAME.into(), flags: problem.flags() })
    }

    /// The problem that these flags of a family describe.
    pub fn parse(family: &str, flags: &str) -> Result<Case, Invalid> {
        let task = Task { family: family.into(), flags: flags.into() };
        let (problem, _) = task.read().map_err(|Invalid(cause)| {
            Invalid(cause.lines().next().unwrap_or_default().trim_start_matches("error: ").into())
        })?;
        Ok(Case::new(Task { flags: problem.flags(), ..task }))
    }

    /// Adds more occurrences of the same problem.
    pub fn absorb(&mut self, other: &Case) {
        self.count = self.count.saturating_add(other.count);
        self.recorded_us =
            self.recorded_us.into_iter().chain(other.recorded_us).reduce(|a, b| a + b);
    }

    /// Its entry in the report's `problems`.
    pub fn json(&self) -> Result<serde_json::Value, Invalid> {
        let mut json = self.task.read()?.0.json();
        (json["name"], json["count"]) = (self.name.as_str().into(), self.count.into());
        (json["recorded_us"], json["defects"]) = (self.recorded_us.into(), self.defects().into());
        Ok(json)
    }

    /// The known defects that it meets on any cuDNN that they were looked for on.
    pub fn defects(&self) -> Vec<String> {
        let versions = defects::KNOWN.iter().filter(|defect| defect.reproducer.is_some());
        let versions = versions.flat_map(|defect| defect.seen).map(|seen| seen.cudnn).unique();
        let graphs = self.task.read().map(|(problem, _)| problem.graphs());
        defects_met(&graphs.unwrap_or_default(), &versions.collect_vec())
    }
}

/// The ids of the known defects that any of these graphs meets on any of these versions.
pub fn defects_met(graphs: &[GraphBuilder], versions: &[Version]) -> Vec<String> {
    let met = graphs
        .iter()
        .cartesian_product(versions)
        .flat_map(|(graph, &cudnn)| defects::met_by(graph, cudnn));
    met.map(|defect| defect.id.to_owned()).unique().collect()
}
