//! What became of each config that was to be a plan.

use itertools::Itertools;

use crate::{EngineConfig, Error, Graph, Notes, Plan, PlanTag, defects};

const REJECTIONS_SHOWN: usize = 2;

/// Why a config did not become a usable plan.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// A note, or the caller's own test, ruled it out.
    #[error("{0}")]
    Filtered(String),
    /// It needs more workspace than allowed.
    #[error("needs {needed} bytes of workspace, over the limit of {limit}")]
    Workspace {
        /// What the plan asked for.
        needed: u64,
        /// What the filter allows.
        limit: u64,
    },
    /// An errata rule, named here, blocks it.
    #[error("blocked by {0}")]
    Blocked(String),
    /// cuDNN declined to build it.
    #[error(transparent)]
    NotSupported(Error),
    /// Building it failed in a way that points to a fault.
    #[error(transparent)]
    Failed(Error),
    /// On a device profile: cuDNN and the filter accept it, and only a driver could finish it.
    #[error("cuDNN accepts it, and building it needs a driver")]
    Offered {
        /// What its plan would ask for, where cuDNN says.
        workspace: Option<u64>,
    },
    /// It matches a known defect of cuDNN's.
    #[error("blocked by {0}")]
    Defect(defects::Match),
}

/// A config, and what became of it.
#[derive(Debug, Clone)]
pub struct Candidate {
    /// Its name.
    pub tag: PlanTag,
    /// Its engine's notes.
    pub notes: Notes,
    /// The plan, or why there is none.
    pub plan: Result<Plan, Rejection>,
}

impl Candidate {
    /// Whether it is a plan, or on a device profile would be one if there were a driver.
    pub fn is_accepted(&self) -> bool {
        matches!(self.plan, Ok(_) | Err(Rejection::Offered { .. }))
    }

    /// Pairs a config with its outcome.
    pub fn new(config: &EngineConfig, plan: Result<Plan, Rejection>) -> Self {
        Candidate { tag: config.tag().clone(), notes: config.notes().clone(), plan }
    }
}

impl From<Plan> for Candidate {
    fn from(plan: Plan) -> Self {
        Candidate { tag: plan.tag().clone(), notes: plan.notes().clone(), plan: Ok(plan) }
    }
}

/// Configs in the order offered, rejected ones included, so that no refusal is lost.
#[derive(Debug, Clone, Default)]
pub struct Candidates(pub Vec<Candidate>);

impl Candidates {
    /// The usable plans, in order.
    pub fn plans(&self) -> Vec<Plan> {
        self.0.iter().filter_map(|candidate| candidate.plan.clone().ok()).collect()
    }

    /// The first that is a plan, or on a device profile would be one if there were a driver.
    pub fn first_accepted(&self) -> Option<&Candidate> {
        self.0.iter().find(|candidate| candidate.is_accepted())
    }

    /// Why none of these, which are `graph`'s, is a plan, and the way out where one is known.
    pub fn why_none(&self, graph: &Graph) -> String {
        let rejections = self.0.iter().filter_map(|candidate| candidate.plan.as_ref().err());
        let (tag, count) = (graph.tag(), self.0.len());
        let defects = rejections.clone().filter_map(|rejection| match rejection {
            Rejection::Defect(found) => Some(found),
            _ => None,
        });
        let defects = defects.unique_by(|found| found.defect.id).map(|found| {
            format!("\n  It meets {found}. {} {}", found.defect.description, found.defect.remedy)
        });
        let defects: String = defects.collect();
        let ours = rejections.clone().find(|rejection| {
            use Rejection::*;
            matches!(rejection, Filtered(_) | Blocked(_) | Workspace { .. } | Offered { .. })
        });
        let reasons = match ours {
            Some(ours @ Rejection::Offered { .. }) => {
                return format!("{ours}, which a device profile lacks");
            }
            Some(ours) => {
                return format!(
                    "no plan for {tag} gets past the filters and errata ({count} tried; one: {ours}); relax those{defects}"
                );
            }
            None if !defects.is_empty() => {
                return format!(
                    "cuDNN has no plan for this graph that is known to be right.{defects}"
                );
            }
            None if count > 0 => rejections.take(REJECTIONS_SHOWN).join("\n"),
            None => graph.refusals().map_or_else(|error| error.to_string(), |why| why.to_string()),
        };
        let reasons = reasons.lines().map(|line| format!("\n  {line}")).join("");
        format!("cuDNN has no plan for this {tag} on {}:{reasons}", graph.target().name())
    }
}

impl<C: Into<Candidate>> FromIterator<C> for Candidates {
    fn from_iter<I: IntoIterator<Item = C>>(candidates: I) -> Self {
        Candidates(candidates.into_iter().map(Into::into).collect())
    }
}

impl Rejection {
    /// Sorts an error from building one of `graph`'s configs into a refusal or a fault.
    pub fn of(error: Error, graph: &Graph) -> Self {
        match error {
            Error::NeedsDriver(_) => return Rejection::Offered { workspace: None },
            Error::Defect(found) => return Rejection::Defect(found),
            Error::Gpu(error) if error.is_out_of_memory() => {
                return Rejection::Filtered(
                    "needs a trial, for which too little memory is free".into(),
                );
            }
            _ => {}
        }
        // Without a driver, some engines fail in other ways than by refusing.
        let is_profile = graph.target().handle().is_none();
        // The fallback list has configs whose generated source cuDNN itself cannot compile.
        let does_not_compile =
            error.status() == Some(crate::Status::INTERNAL_ERROR_COMPILATION_FAILED);
        let declined = error.is_refusal() || is_profile || does_not_compile;
        if declined { Rejection::NotSupported(error) } else { Rejection::Failed(error) }
    }
}
