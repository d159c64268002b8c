//! Saying why a graph has no plan, and what would have one.

use std::sync::Arc;

use cudnn::{Candidates, Graph, GraphBuilder, Heuristic, PlanFilter, Rejection, Target};
use itertools::Itertools;

use super::stop::Stop;
use crate::ops::problem::AnyProblem;

pub const USUAL_HEURISTICS: [Heuristic; 2] = [Heuristic::A, Heuristic::Fallback];

pub fn why(graph: &Graph, candidates: &Candidates) -> Stop {
    let rejections =
        candidates.0.iter().filter_map(|candidate| candidate.plan.as_ref().err()).collect_vec();
    let needed = rejections.iter().filter_map(|rejection| match rejection {
        Rejection::Workspace { needed, .. } => Some(*needed),
        _ => None,
    });
    if let Some(least) = needed.min() {
        return Stop::Skipped(format!(
            "every plan needs more workspace than allowed; --max-workspace {least} admits one"
        ));
    }
    Stop::NoPlan(candidates.why_none(graph))
}

/// A sentence that names the first of these workloads whose every graph has a plan.
pub fn nearest(
    neighbours: impl IntoIterator<Item = (Arc<dyn AnyProblem>, Vec<GraphBuilder>)>,
    target: &Target,
    filter: &PlanFilter,
) -> String {
    let has_plan = |graph: &GraphBuilder| {
        let configs =
            filter.build_graph(graph, target).and_then(|graph| graph.heuristics(&USUAL_HEURISTICS));
        configs.is_ok_and(|configs| filter.build_first(&configs).first_accepted().is_some())
    };
    match neighbours
        .into_iter()
        .find(|(_, graphs)| !graphs.is_empty() && graphs.iter().all(has_plan))
    {
        Some((other, _)) => format!("The nearest problem with a plan is: {}", other.flags()),
        None => "No similar problem has a plan either; another GPU or cuDNN may.".to_owned(),
    }
}
