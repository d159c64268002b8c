//! One reason why a node is odd.

use serde::Serialize;

/// Those before `Unhealthy` mean that the node has not passed, and should run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Failed,
    NotTested,
    Missing,
    Unreadable,
    Stale,
    Ambiguous,
    NotComparable,
    Unhealthy,
    Different,
    Slow,
}

common::spelled!(Kind {
    Failed: "failed",
    NotTested: "not_tested",
    Missing: "missing",
    Unreadable: "unreadable",
    Stale: "stale",
    Ambiguous: "ambiguous",
    NotComparable: "not_comparable",
    Unhealthy: "unhealthy",
    Different: "different",
    Slow: "slow"
});

#[derive(Debug, Serialize)]
pub struct Outlier {
    pub host: String,
    pub gpu: Option<usize>,
    pub kind: Kind,
    pub message: String,
    /// What it shares with others of its kind. The summary groups by this.
    pub cause: String,
}

impl Outlier {
    pub fn new(host: &str, kind: Kind, message: String) -> Outlier {
        Outlier { host: host.into(), gpu: None, kind, cause: message.clone(), message }
    }

    pub fn on(self, gpu: Option<usize>) -> Outlier {
        Outlier { gpu, ..self }
    }

    pub fn calls_for_another_run(&self) -> bool {
        self.kind < Kind::Unhealthy
    }
}

/// A few names, and how many more there are.
pub fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
