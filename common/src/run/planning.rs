//! Getting plans, and listing every candidate in the report.

use anyhow::{Result, bail};
use cudnn::{Candidates, Graph, GraphBuilder, Plan};

use super::no_plan::{self, USUAL_HEURISTICS};
use super::state::Run;

impl Run {
    /// Adds `graph`'s candidates to the report, and returns the plans among them.
    ///
    /// On a GPU there is at least one, or else the lesson ends here and says why. On a device profile there
    /// may be none, where cuDNN accepts only configs that it would have to compile.
    pub fn record(&self, graph: &Graph, candidates: Candidates) -> Result<Vec<Plan>> {
        self.sheet.list(&candidates);
        let Some(accepted) = candidates.first_accepted() else {
            bail!(no_plan::why(graph, &candidates))
        };
        let plans = candidates.plans();
        let first = plans.first().map_or(&accepted.tag, Plan::tag);
        self.sheet.section(|section| section.chosen = Some(first.clone()));
        Ok(plans)
    }

    /// Records the first plan of each graph in a chain. They are built on threads, since each may compile.
    pub fn plan_chain(&self, graphs: &[GraphBuilder]) -> Result<Vec<Plan>> {
        let filter = &self.filter;
        let built =
            self.device().on_threads(rayon::current_num_threads(), graphs, |target, graph| {
                let graph = filter.build_graph(graph, target)?;
                let candidates = filter.build_first(&graph.heuristics(&USUAL_HEURISTICS)?);
                cudnn::Result::Ok((graph, candidates))
            })?;
        let (mut plans, mut first) = (Vec::new(), None);
        for (graph, candidates) in built.into_iter().collect::<cudnn::Result<Vec<_>>>()? {
            plans.extend(self.record(&graph, candidates)?);
            self.sheet.section(|section| {
                section.chosen = first.get_or_insert(section.chosen.take()).clone()
            });
        }
        Ok(plans)
    }

    /// Records up to `count` plans of a graph, the heuristics' best, built on threads.
    pub(super) fn plan_some(&self, graph: &GraphBuilder, count: usize) -> Result<Vec<Plan>> {
        let graph = self.filter.build_graph(graph, self.device())?;
        let configs = graph.heuristics(&USUAL_HEURISTICS)?;
        let (best, rest) = configs.split_at(count.min(configs.len()));
        let mut candidates = self.filter.build_on_threads(best, rayon::current_num_threads())?;
        if candidates.first_accepted().is_none() {
            candidates.0.extend(self.filter.build_first(rest).0);
        }
        self.record(&graph, candidates)
    }
}
