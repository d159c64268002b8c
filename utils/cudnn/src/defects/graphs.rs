//! The defects that a described graph meets.

use std::borrow::Cow;

use super::defect::{Defect, Guard};
use super::known::KNOWN;
use crate::{GraphBuilder, PlanTag, Version};

/// The known defects that the heuristics' plans for a graph could show, in a program that takes no
/// care. That leaves out races, which depend on what runs before, and bits that only vary. It needs no library.
pub fn met_by(graph: &GraphBuilder, cudnn: Version) -> Vec<&'static Defect> {
    let untuned = PlanTag { operations: String::new(), engine: 0, knobs: Default::default() };
    let mut defects = conditions_met(graph, cudnn);
    defects.retain(|defect| {
        !matches!(defect.guard, Guard::Fence | Guard::Determinism) && (defect.knobs)(&untuned)
    });
    defects
}

pub(crate) fn conditions_met(graph: &GraphBuilder, cudnn: Version) -> Vec<&'static Defect> {
    let is_valid = graph.mistake.is_none();
    KNOWN.iter().filter(|defect| is_valid && defect.is_met_by(graph, cudnn)).collect()
}

/// The defect with this id.
pub fn by_id(id: &str) -> Option<&'static Defect> {
    KNOWN.iter().find(|defect| defect.id == id)
}

/// The graph, or an equal one that meets fewer defects.
pub(crate) fn rewritten(graph: &GraphBuilder, cudnn: Version) -> Cow<'_, GraphBuilder> {
    let mut form = Cow::Borrowed(graph);
    for rewrite in met_by(graph, cudnn).into_iter().filter_map(|defect| defect.rewrite) {
        rewrite(form.to_mut());
    }
    form
}
