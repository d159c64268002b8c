//! How a run, and each plan in it, ended.

use std::process::ExitCode;

/// How a run ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Status {
    /// A GPU computed, and every result was right.
    Passed,
    /// cuDNN planned for a device profile.
    Planned,
    HostOnly,
    #[default]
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
    /// Accepted on a device profile, where building it would need a driver.
    Offered,
    Blocked,
    Filtered,
    NotSupported,
}

crate::spelled!(Outcome {
    Incorrect: "incorrect",
    Failed: "failed",
    Passed: "passed",
    Built: "built",
    Offered: "offered",
    Blocked: "blocked",
    Filtered: "filtered",
    NotSupported: "not_supported",
});

impl Outcome {
    pub fn is_fault(self) -> bool {
        matches!(self, Outcome::Incorrect | Outcome::Failed)
    }
}
