//! The one list of families. Through it the tools reach each without naming any.

use std::sync::Arc;

use clap::{ArgMatches, Args, Command, FromArgMatches};
use itertools::Itertools;

use super::dice::Dice;
use super::family::{Case, Family};
use super::workload::Workload;
use crate::Invalid;
use crate::device::finding::Finding;

/// The first is the default.
pub const FAMILIES: &[Entry] = &[
    Entry::of::<super::conv::Problem>(),
    Entry::of::<super::causal::Causal>(),
    Entry::of::<super::matmul::Matmul>(),
    Entry::of::<super::norm::Normalisation>(),
    Entry::of::<super::pooling::Pooled>(),
    Entry::of::<super::attention::Attend>(),
];

/// A problem, and similar ones to suggest if it has no plan.
pub type Asked = (Arc<dyn Workload>, Vec<Arc<dyn Workload>>);

/// A [`Family`] with its type erased.
#[derive(Debug)]
pub struct Entry {
    pub name: &'static str,
    /// Adds its flags to a command.
    pub flags: fn(Command) -> Command,
    /// Its usual problem, as changed by those flags.
    pub read: fn(&ArgMatches) -> Result<Asked, Invalid>,
    pub parse: fn(&str) -> Result<Asked, Invalid>,
    pub cases: fn() -> Vec<Case>,
    pub random: fn(&mut Dice) -> String,
    pub examples: fn() -> Vec<Arc<dyn Workload>>,
    pub findings: fn(cudnn::Build) -> Vec<Finding>,
}

impl Entry {
    const fn of<F: Family>() -> Entry {
        Entry {
            name: F::NAME,
            flags: F::Flags::augment_args,
            read: |matches| {
                let flags = F::Flags::from_arg_matches(matches)
                    .map_err(|error| Invalid(error.to_string()))?;
                F::from_flags(flags, Some(&F::parse(F::USUAL)?)).map(erased)
            },
            parse: |flags| F::parse(flags).map(erased),
            cases: F::cases,
            random: F::random,
            examples: F::examples,
            findings: F::findings,
        }
    }
}

fn erased<F: Family>(problem: F) -> Asked {
    let shared = |problem: F| -> Arc<dyn Workload> { Arc::new(problem) };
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
