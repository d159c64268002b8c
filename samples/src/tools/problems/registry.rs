//! The one list of families. Through it the tools reach each without naming any.

use std::sync::Arc;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::dice::Dice;
use super::drawn::{Case, Drawn, Form};
use common::Invalid;
use common::device::finding::Finding;
use common::ops::family::Family;
use common::ops::problem::AnyProblem;
use common::ops::{attention, causal, conv, matmul, norm, pooling};

/// The first is the default.
pub const FAMILIES: &[Entry] = &[
    Entry::of::<conv::Problem>(),
    Entry::of::<causal::Causal>(),
    Entry::of::<matmul::Matmul>(),
    Entry::of::<norm::Normalisation>(),
    Entry::of::<pooling::Pooled>(),
    Entry::of::<attention::Attend>(),
];

/// A problem, and similar ones to suggest if it has no plan.
pub type Asked = (Arc<dyn AnyProblem>, Vec<Arc<dyn AnyProblem>>);

/// A `Drawn` with its type erased.
#[derive(Debug)]
pub struct Entry {
    pub name: &'static str,
    /// Adds its flags to a command.
    pub flags: fn(Command) -> Command,
    /// Its usual problem, as changed by those flags.
    pub read: fn(&ArgMatches) -> Result<Asked, Invalid>,
    pub parse: fn(&str) -> Result<Asked, Invalid>,
    pub parse_alone: fn(&str) -> Result<Arc<dyn AnyProblem>, Invalid>,
    pub cases: fn() -> Vec<Case>,
    pub random: fn(&mut Dice) -> String,
    pub findings: fn(cudnn::Build) -> Vec<Finding>,
    /// These two take a problem's flags.
    pub forms: fn(&str) -> Vec<Form>,
    pub yardstick: fn(&str) -> Option<Arc<dyn AnyProblem>>,
}

impl Entry {
    const fn of<F: Drawn>() -> Entry {
        Entry {
            name: F::NAME,
            flags: F::Flags::augment_args,
            read: |matches| {
                let flags = F::Flags::from_arg_matches(matches)
                    .map_err(|error| Invalid(error.to_string()))?;
                F::from_flags(flags, Some(&F::parse(F::USUAL)?)).map(erased)
            },
            parse: |flags| F::parse(flags).map(erased),
            parse_alone: |flags| Ok(Arc::new(F::parse(flags)?)),
            cases: F::cases,
            random: F::random,
            findings: F::findings,
            forms: |flags| F::parse(flags).map_or(Vec::new(), |problem| problem.forms()),
            yardstick: |flags| F::parse(flags).ok()?.yardstick(),
        }
    }
}

fn erased<F: Family>(problem: F) -> Asked {
    let shared = |problem: F| -> Arc<dyn AnyProblem> { Arc::new(problem) };
    let neighbours = problem.neighbours().into_iter().map(shared).collect();
    (shared(problem), neighbours)
}

/// The family with this name.
pub fn family(name: &str) -> Result<&'static Entry, Invalid> {
    let found = FAMILIES.iter().find(|family| family.name.eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| {
        Invalid(format!("expected one of {}", FAMILIES.iter().map(|family| family.name).join(", ")))
    })
}

/// One problem, of any family.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Task {
    pub family: String,
    pub flags: String,
}

impl Task {
    /// The problem, and similar ones.
    pub fn read(&self) -> Result<Asked, Invalid> {
        (family(&self.family)?.parse)(&self.flags)
    }

    pub fn problem(&self) -> Result<Arc<dyn AnyProblem>, Invalid> {
        (family(&self.family)?.parse_alone)(&self.flags)
    }

    pub fn forms(&self) -> Vec<Form> {
        family(&self.family).map_or(Vec::new(), |family| (family.forms)(&self.flags))
    }

    pub fn yardstick(&self) -> Option<Arc<dyn AnyProblem>> {
        (family(&self.family).ok()?.yardstick)(&self.flags)
    }
}
