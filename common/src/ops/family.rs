//! What a family of operations gives the lessons and the tools.

use std::sync::Arc;

use clap::{Args, Command, FromArgMatches};

use super::workload::Workload;
use crate::Invalid;
use crate::catalogue::Least;
use crate::device::finding::Finding;

/// A family's problem: a workload that flags describe.
pub trait Family: Workload + Clone + 'static {
    /// The report's `problem.family`.
    const NAME: &'static str;
    /// The problem that a tool runs when it is given none, as flags.
    const USUAL: &'static str = "";

    type Flags: Args;

    /// The problem that `flags` make of `base`, or of nothing.
    fn from_flags(flags: Self::Flags, base: Option<&Self>) -> Result<Self, Invalid>;

    /// Similar problems to suggest when this one has no plan, nearest first.
    fn neighbours(&self) -> Vec<Self> {
        Vec::new()
    }

    /// What the smoke test runs, besides the lessons.
    fn cases() -> Vec<Case> {
        Vec::new()
    }

    /// A small workload of every kind and type in the family. The check is tested on each.
    fn examples() -> Vec<Arc<dyn Workload>> {
        Vec::new()
    }

    /// What the doctor should say of this family on a machine with this cuDNN.
    fn findings(_: cudnn::Build) -> Vec<Finding> {
        Vec::new()
    }

    /// Reads what [`Workload::flags`] writes.
    fn parse(flags: &str) -> Result<Self, Invalid> {
        let command = Self::Flags::augment_args(Command::new(Self::NAME).no_binary_name(true));
        let matches =
            command.args_override_self(true).try_get_matches_from(flags.split_whitespace());
        let flags = matches.and_then(|matches| Self::Flags::from_arg_matches(&matches));
        Self::from_flags(flags.map_err(|error| Invalid(error.to_string()))?, None)
    }
}

/// A problem of the smoke test.
#[derive(Debug, Clone)]
pub struct Case {
    pub name: String,
    pub flags: String,
    pub purpose: Purpose,
    /// Where it must have a plan. `None` if cuDNN may refuse it anywhere.
    pub least: Option<Least>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its first plan is timed at every level, and compared between GPUs.
    Load,
    /// All its plans are checked at the full level.
    Sweep,
    /// Its first plan runs for as long as `--soak` says.
    Soak,
}
