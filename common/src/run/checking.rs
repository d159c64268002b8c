//! What a lesson asks of the check: its plans' verdicts, its inputs, and whether its own result is right.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudnn::{Binding, Candidates, Graph, GraphBuilder, Plan, Sampling, VariantPack};
use gpu::Buffer;
use itertools::Itertools;

use super::state::Run;
use crate::report::status::Outcome;

impl Run {
    /// Lists a graph's candidates in the report, and checks each plan among them. Returns those that are right.
    ///
    /// On a GPU there is at least one, or else the lesson ends here and says why. A device profile checks none.
    pub fn verify(&self, graph: &Graph, candidates: Candidates) -> Result<Vec<Plan>> {
        let plans = self.record(graph, candidates)?;
        if self.gpu().is_none() {
            return Ok(plans);
        }
        let has_passed = |plan: &Plan| self.sheet.row(plan, |row| row.outcome == Outcome::Passed);
        if !plans.iter().all(has_passed) {
            self.check(self.bind_all(&plans, &[])?.into_iter().map(|pack| vec![pack]))?;
            self.rig()?.memory.release_workspace()?;
        }
        Ok(plans.into_iter().filter(has_passed).collect())
    }

    /// The same for graphs that run in order. Each gets the fastest of the heuristics' first `count` plans.
    pub fn verify_chain(&self, graphs: &[GraphBuilder], count: usize) -> Result<Vec<Plan>> {
        let mut choices =
            self.plan_each(graphs, if self.flags.avoid_compiling { 1 } else { count })?;
        if self.gpu().is_some() {
            // From its first timing on, this process may be keeping others waiting.
            self.checker()?.draw_ahead()?;
            for plans in choices.iter_mut().filter(|plans| plans.len() > 1) {
                *plans =
                    vec![self.fastest(&self.bind_all(plans, &[])?, Sampling::Race)?.plan().clone()];
            }
            self.check([self.bind_chain(&choices.concat())?])?;
            self.rig()?.memory.release_workspace()?;
        }
        Ok(choices.concat())
    }

    /// The buffer of an input, with its values on the GPU.
    pub fn input(&self, name: &str) -> Result<Buffer> {
        let rig = self.rig()?;
        rig.run_afresh(&|| Ok(()))?;
        Ok(rig.memory.buffer(name)?)
    }

    /// All that these plans read and do not compute, by name: buffers, scalars and lengths.
    pub fn inputs(&self, plans: &[Plan]) -> Result<Vec<(String, Binding)>> {
        let (rig, mut inputs) = (self.rig()?, Vec::new());
        let computation = &rig.checker.computation;
        rig.run_afresh(&|| Ok(()))?;
        for graph in plans.iter().map(Plan::graph) {
            for tensor in graph.bound_tensors() {
                let is_drawn =
                    computation.tensor(&tensor.name).is_ok_and(|ours| ours.input.is_some());
                if is_drawn || computation.hints.constants.contains_key(&tensor.name) {
                    inputs.push((tensor.name.clone(), rig.memory.binding(graph, tensor)?));
                }
            }
        }
        Ok(inputs)
    }

    /// Compares what these packs have just written with the reference. They become the report's choice,
    /// and are timed. Returns µs.
    pub fn expect<'a>(&self, packs: impl IntoIterator<Item = &'a VariantPack>) -> Result<f64> {
        let packs = &packs.into_iter().cloned().collect_vec();
        let (rig, plans) =
            (self.rig()?, packs.iter().map(|pack| pack.plan().clone()).collect_vec());
        if plans.iter().any(|plan| self.sheet.row(plan, |row| row.outcome == Outcome::Built)) {
            self.check([self.bind_chain(&plans)?])?;
            rig.memory.release_workspace()?;
        }
        self.require_passed(packs)?;
        let job = rig.job(packs, &|| Ok(()))?;
        for name in job.names() {
            let theirs = packs
                .iter()
                .rev()
                .find_map(|pack| pack.buffer(name).ok())
                .context("an output has no buffer")?;
            let ours = rig.memory.buffer(name)?;
            if ours.address() != theirs.address() {
                ours.copy_from(&theirs.slice(0..ours.len())?)?;
            }
        }
        self.sheet.choose(plans.first().context("there is no plan")?);
        self.dump(&job.names())?;
        let verdict = rig.judge(&job.outputs)?;
        ensure!(
            verdict.passed(),
            "the plan is right, and the result in the lesson's own memory is not: {verdict}"
        );
        self.record_time(packs)
    }

    /// The values of a tensor in one of the lesson's buffers, in logical order.
    pub fn read(&self, name: &str, buffer: &Buffer) -> Result<Arc<Vec<f64>>> {
        let storage = &self.checker()?.computation.tensor(name)?.storage;
        Ok(storage.unpack(buffer.slice(0..storage.spec.bytes() as usize)?.read()?))
    }

    /// The relative L2 error that the check found for a plan. It is NaN for one that was not checked.
    pub fn error(&self, plan: &Plan) -> f64 {
        self.sheet.row(plan, |row| row.rel_error.unwrap_or(f64::NAN))
    }
}
