//! What the profiler asks of a worker.

use common::report::json::PlanRow;
use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::result::Roofline;

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// How many bytes of the GPU further workers could share. The answer is a number.
    Room,
    /// Do what the next problem needs of the host, which is mostly compiling. The answer is null.
    Prepare(Case),
    /// The answer is a `CaseResult`.
    Profile(Turn),
}

/// A problem whose worker now has the GPU to itself.
#[derive(Serialize, Deserialize)]
pub struct Turn {
    pub case: Case,
    /// What workers that crashed on it had found.
    pub earlier: Vec<PlanRow>,
    /// Its roofline, if another problem has had the same.
    pub roofline: Option<Roofline>,
}
