//! The defects that a plan could show, and keeping such a plan from its caller.

use super::defect::{Defect, Guard, Match, Symptom};
use super::trials;
use crate::{Error, Graph, NumericalNote, Plan, PlanTag, Result, Version};

/// The first known defect that this plan of `graph` could show.
pub fn matching(graph: &Graph, tag: &PlanTag) -> Option<Match> {
    showing(graph, tag, |_| true)
}

/// The first of those whose symptom `fits` what was seen.
pub fn showing(graph: &Graph, tag: &PlanTag, fits: impl Fn(Symptom) -> bool) -> Option<Match> {
    first(graph, tag, |&Defect { guard, symptom, .. }| {
        let is_guarded = guard == Guard::Fence && !graph.allows_defects;
        guard != Guard::Determinism && !is_guarded && fits(symptom)
    })
}

/// The known defect by which this plan's bits could differ between runs, though no note says so.
pub fn varying(graph: &Graph, tag: &PlanTag) -> Option<Match> {
    first(graph, tag, |defect| defect.guard == Guard::Determinism)
}

fn first(graph: &Graph, tag: &PlanTag, counts: impl Fn(&Defect) -> bool) -> Option<Match> {
    let is_of_kind = |guard| {
        graph.engine(tag.engine).ok().is_none_or(|engine| match guard {
            Guard::WinogradEngines => engine.notes().has(NumericalNote::WINOGRAD),
            Guard::EnginesWith(kind) => engine.knobs().iter().any(|knob| knob.kind == kind),
            _ => engine.notes().compiles_at_run_time(),
        })
    };
    let mut counted = graph.defects().iter().filter(|defect| counts(defect));
    counted.find_map(|defect| defect.matches(tag, is_of_kind, graph.place()))
}

impl Graph {
    /// Whether its plans must wait for the work ahead of them.
    pub(crate) fn needs_fence(&self) -> bool {
        !self.allows_defects && self.defects().iter().any(|defect| defect.guard == Guard::Fence)
    }

    /// Refuses a plan that is known to be wrong, before it is built.
    pub(crate) fn refuse_defective(&self, tag: &PlanTag) -> Result<()> {
        let found = (!self.allows_defects).then(|| matching(self, tag)).flatten();
        found.map_or(Ok(()), |found| Err(Error::Defect(found)))
    }

    /// A defect that it meets, and that only a trial on this GPU can rule out.
    pub(crate) fn untried_defect(&self) -> Option<&'static Defect> {
        let is_open =
            |defect: &&Defect| defect.guard == Guard::Trial && !defect.is_seen_at(self.place());
        self.defects().iter().copied().find(is_open).filter(|_| self.target().handle().is_some())
    }

    fn place(&self) -> (Version, u32) {
        (self.target().cudnn().version(), self.target().arch())
    }
}

impl Plan {
    /// Refuses it if it fails a trial, where its graph meets a defect that has not been seen here.
    pub(crate) fn try_out(&self) -> Result<()> {
        let place = self.graph().place();
        match self.graph().untried_defect() {
            Some(defect) if !trials::is_sound(self)? => {
                Err(Error::Defect(Match { defect, is_seen: false, failed_trial: true, place }))
            }
            _ => Ok(()),
        }
    }
}
