//! A convolution as the readers give it.

use common::ops::conv::Problem;
use common::ops::family::Family;
use common::ops::workload::Workload;

use crate::result::Task;

#[derive(Debug, Clone)]
pub struct Case {
    pub problem: Problem,
    pub name: String,
    /// How often it occurs.
    pub count: u64,
}

impl Case {
    pub fn task(&self) -> Task {
        let Case { problem, name, count } = self.clone();
        Task { family: Problem::NAME.into(), flags: problem.flags(), name, count }
    }

    /// Its entry in the report's `problems`.
    pub fn json(&self) -> serde_json::Value {
        let mut json = self.problem.json();
        (json["name"], json["count"]) = (self.name.as_str().into(), self.count.into());
        json
    }
}
