//! Why a run ended early, and which status that is.

use crate::Invalid;
use crate::device::finding::Finding;
use crate::report::status::Status;

/// Ends that are no fault of cuDNN's or the user's.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Stop {
    /// cuDNN has no usable plan. A similar problem that has one is then looked for.
    #[error("{0}")]
    NoPlan(String),
    /// It cannot run here, and the text says what would.
    #[error("{0}")]
    Skipped(String),
    /// The report already holds the fault.
    #[error("a plan was wrong or failed")]
    Recorded,
}

/// Whether cuDNN declined, as opposed to failing. `BAD_PARAM` on a descriptor of ours is a failure.
pub fn is_no_plan(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Stop::NoPlan(_)))
        || error.downcast_ref().is_some_and(cudnn::Error::is_not_supported)
}

/// The status for an error, and the finding if the machine is to blame.
pub fn classify(error: &anyhow::Error) -> (Status, Option<Finding>) {
    let from_cudnn = error.downcast_ref::<cudnn::Error>();
    let from_gpu = if let Some(cudnn::Error::Gpu(inner)) = from_cudnn {
        Some(inner)
    } else {
        error.downcast_ref()
    };
    let out_of_memory = from_gpu.filter(|error| error.is_out_of_memory()).map(Finding::of_driver);
    let is_bad_input = error.is::<Invalid>()
        || error.is::<files::Error>()
        || matches!(from_cudnn, Some(cudnn::Error::Invalid(_) | cudnn::Error::File(_)));
    match error.downcast_ref::<Finding>().cloned().or(out_of_memory) {
        Some(finding) => (Status::Unavailable, Some(finding)),
        None if is_bad_input => (Status::Invalid, None),
        None if is_no_plan(error) || matches!(error.downcast_ref(), Some(Stop::Skipped(_))) => {
            (Status::Skipped, None)
        }
        None => (Status::Failed, None),
    }
}
