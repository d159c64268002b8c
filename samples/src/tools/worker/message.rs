//! What a parent and its worker say to each other, as one line of JSON each.

use std::time::Duration;

use cudnn::PlanTag;
use serde::{Deserialize, Serialize};

use common::report::json::Environment;
use common::report::status::Status;

/// Set in a worker, whose standard input is then its line to the parent.
pub const IS_WORKER: &str = "CUDNN_SAMPLES_WORKER";

/// A plan of one graph. An equivalent form of the problem may have a plan with the same tag.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspect {
    pub tag: PlanTag,
    /// The form that it is for, if not the problem itself.
    pub form: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Assignment<Q> {
    pub question: Q,
    /// Plans that killed an earlier worker on this question.
    pub quarantined: Vec<Suspect>,
    /// Those among them that only outlasted its patience.
    pub abandoned: Vec<Suspect>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event<R> {
    Opened(Environment),
    /// If the worker dies or stalls now, this plan is to blame. `None` clears that.
    Trying(Option<Suspect>),
    /// The plan that is being tried is not worth waiting for any longer than this.
    Patience(Duration),
    /// The answer so far.
    Partial(R),
    Finished(R),
    /// No question can be answered.
    Stopped(Status, String),
}
