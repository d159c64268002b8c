use crate::defects::Match;
use crate::{InstallError, Status};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. [`Error::is_not_supported`] tells a refusal from a fault.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The install cannot be used.
    #[error(transparent)]
    Install(#[from] InstallError),
    /// cuDNN returned a status other than success.
    #[error("{call}: CUDNN_STATUS_{status}{}{detail}", if detail.is_empty() { "" } else { ": " })]
    Cudnn {
        /// The call, or the descriptor that was being finalized.
        call: String,
        /// What it returned.
        status: Status,
        /// cuDNN's last error text, which may be empty.
        detail: String,
    },
    /// This cuDNN lacks the function, or the request is outside what it can do safely.
    #[error("{0}")]
    NotSupported(String),
    /// The arguments were refused before cuDNN saw them.
    #[error("{0}")]
    Invalid(String),
    /// A file cannot be read or written.
    #[error(transparent)]
    File(#[from] files::Error),
    /// A CUDA call failed.
    #[error(transparent)]
    Gpu(gpu::Error),
    /// cuDNN compiled this plan for a device profile, and no driver here can load the result.
    #[error("{0} is compiled at run time, and only a driver for that GPU can finish it")]
    NeedsDriver(String),
    /// The plan matches a known defect of cuDNN's.
    #[error("the plan is blocked by {}. {}", .0, .0.defect.remedy)]
    Defect(Match),
    /// A graph has no plan that the filter accepts, for the reasons given.
    #[error("{0}")]
    NoPlan(String),
    /// Plans of one graph give different results, and neither side has more engines.
    #[error("{0}")]
    Disagreement(String),
}

impl Error {
    /// Whether nothing is broken, and this GPU or cuDNN cannot do what was asked.
    pub fn is_not_supported(&self) -> bool {
        matches!(
            self,
            Error::NotSupported(_) | Error::NeedsDriver(_) | Error::Defect(_) | Error::NoPlan(_)
        ) || self.category() == Some(Status::NOT_SUPPORTED)
    }

    /// Whether cuDNN declined an engine, its knobs or a config. It does so with `BAD_PARAM` too.
    ///
    /// From building a graph, `BAD_PARAM` means a mistake: use [`Self::is_not_supported`] there.
    pub fn is_refusal(&self) -> bool {
        self.is_not_supported() || self.category() == Some(Status::BAD_PARAM)
    }

    /// The status, if cuDNN returned one.
    pub fn status(&self) -> Option<Status> {
        match self {
            Error::Cudnn { status, .. } => Some(*status),
            _ => None,
        }
    }

    fn category(&self) -> Option<Status> {
        self.status().map(Status::category)
    }
}

impl From<gpu::Error> for Error {
    fn from(error: gpu::Error) -> Self {
        match error {
            gpu::Error::Invalid(message) => Error::Invalid(message),
            other => Error::Gpu(other),
        }
    }
}

/// Returns [`Error::Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
