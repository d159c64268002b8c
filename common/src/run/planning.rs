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

    /// Records the first plan of each graph in a chain.
    pub fn plan_chain(&self, graphs: &[GraphBuilder]) -> Result<Vec<Plan>> {
        Ok(self.plan_each(graphs, 1)?.concat())
    }

    /// Records the heuristics' best `count` plans of each graph, or else the first that builds.
    /// They are built on threads, since each may compile.
    pub(super) fn plan_each(
        &self,
        graphs: &[GraphBuilder],
        count: usize,
    ) -> Result<Vec<Vec<Plan>>> {
        let (filter, threads) = (&self.filter, rayon::current_num_threads());
        let built = self.device().on_threads(threads, graphs, |target, graph| {
            let graph = filter.build_graph(graph, target)?;
            let configs = graph.heuristics(&USUAL_HEURISTICS)?;
            let (best, rest) = configs.split_at(count.min(configs.len()));
            let mut candidates = filter.build_on_threads(best, threads)?;
            if candidates.first_accepted().is_none() {
                candidates.0.extend(filter.build_first(rest).0);
            }
            cudnn::Result::Ok((graph, candidates))
        })?;
        let (mut plans, mut first) = (Vec::new(), None);
        for (graph, candidates) in built.into_iter().collect::<cudnn::Result<Vec<_>>>()? {
            plans.push(self.record(&graph, candidates)?);
            self.sheet.section(|section| {
                section.chosen = first.get_or_insert(section.chosen.take()).clone()
            });
        }
        Ok(plans)
    }
}
