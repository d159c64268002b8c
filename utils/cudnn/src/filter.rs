//! Which plans the caller accepts.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use itertools::Itertools;

use crate::defects;
use crate::errata::{Errata, Subject};
use crate::{
    BehaviorNote, Candidate, Candidates, EngineConfig, Error, Graph, GraphBuilder, Heuristic,
    Notes, NumericalNote, Plan, PlanTag, Rejection, Target,
};

static DRIVER_WORKS: LazyLock<bool> =
    LazyLock::new(|| gpu::Driver::load().and_then(|driver| driver.start()).is_ok());

/// Which plans the caller accepts. A new filter accepts all that match no [known defect](defects).
#[derive(Debug, Clone, Default)]
pub struct PlanFilter {
    numerical: BTreeSet<NumericalNote>,
    behavior: BTreeSet<BehaviorNote>,
    no_tf32: bool,
    avoid_compiling: bool,
    allows_defects: bool,
    only_offers: bool,
    max_workspace: Option<u64>,
    errata: Errata,
    /// The answers of `has_precompiled`, each of which builds a plan.
    precompiled: Arc<Mutex<HashMap<String, bool>>>,
}

impl GraphBuilder {
    /// The heuristics' best plan that is not known to be wrong, or [`Error::NoPlan`] with the reasons.
    pub fn plan(&self, target: &Target) -> crate::Result<Plan> {
        PlanFilter::new().plan(self, target)
    }
}

impl PlanFilter {
    /// A filter that rejects only what is known to be wrong.
    pub fn new() -> Self {
        Self::default()
    }

    /// Rejects engines with a numerical note, such as `NONDETERMINISTIC`.
    pub fn without(mut self, note: NumericalNote) -> Self {
        self.numerical.insert(note);
        self
    }

    /// Rejects engines with a behaviour note, such as `RUNTIME_COMPILATION`.
    pub fn without_behavior(mut self, note: BehaviorNote) -> Self {
        self.behavior.insert(note);
        self
    }

    /// Rejects engines that would round f32 inputs to TF32 or less. Other types are unaffected.
    ///
    /// cuBLAS rounds with no note, so on a GPU each plan of a matmul is tried once to find out.
    pub fn without_tf32(self) -> Self {
        PlanFilter { no_tf32: true, ..self }
    }

    /// Rejects run-time compiled engines, unless the heuristics offer the graph no other plan.
    pub fn avoid_compiling(self) -> Self {
        PlanFilter { avoid_compiling: true, ..self }
    }

    /// Accepts plans that match a [known defect](defects), and runs them with nothing to guard them.
    /// They may compute wrong results, overwrite other memory on the GPU or crash.
    pub fn allow_defects(self) -> Self {
        PlanFilter { allows_defects: true, precompiled: Arc::default(), ..self }
    }

    /// Undoes [`Self::allow_defects`].
    pub fn avoid_defects(self) -> Self {
        PlanFilter { allows_defects: false, precompiled: Arc::default(), ..self }
    }

    /// Compiles nothing for a device profile, even where a driver might load the result.
    pub fn without_compiling_for_profiles(self) -> Self {
        PlanFilter { only_offers: true, ..self }
    }

    /// Rejects plans that need more workspace. Of two limits the lower holds.
    pub fn max_workspace(self, bytes: u64) -> Self {
        PlanFilter { max_workspace: Some(bytes.min(self.max_workspace.unwrap_or(bytes))), ..self }
    }

    /// Rejects what these errata block, in place of any given before.
    pub fn with_errata(self, errata: Errata) -> Self {
        PlanFilter { errata, precompiled: Arc::default(), ..self }
    }

    /// The errata that it applies.
    pub fn errata(&self) -> &Errata {
        &self.errata
    }

    /// The workspace limit, if there is one.
    pub fn workspace_limit(&self) -> Option<u64> {
        self.max_workspace
    }

    /// Like [`GraphBuilder::build`]. A filter that allows defects rewrites nothing to avoid one.
    pub fn build_graph(&self, graph: &GraphBuilder, target: &Target) -> crate::Result<Graph> {
        let built = match self.allows_defects {
            true => graph.build_as(graph, target.cudnn().version(), target),
            false => graph.build(target),
        };
        Ok(built?.allowing_defects(self.allows_defects))
    }

    /// The heuristics' best plan that this filter accepts, or [`Error::NoPlan`] with the reasons.
    pub fn plan(&self, graph: &GraphBuilder, target: &Target) -> crate::Result<Plan> {
        self.plan_built(&self.build_graph(graph, target)?)
    }

    pub(crate) fn plan_built(&self, graph: &Graph) -> crate::Result<Plan> {
        let candidates = self.build_first(&graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?);
        candidates.plans().pop().ok_or_else(|| Error::NoPlan(candidates.why_none(graph)))
    }

    /// Builds one config, unless its notes or the errata rule it out first.
    ///
    /// Where no driver works, one that [needs a driver](EngineConfig::needs_driver) is not compiled,
    /// and ends as [`Rejection::Offered`].
    pub fn build(&self, config: &EngineConfig) -> Candidate {
        self.build_with(config, EngineConfig::build)
    }

    /// Like [`Self::build`], where `build` makes the plan: on another thread's handle, say.
    pub fn build_with(
        &self,
        config: &EngineConfig,
        build: impl FnOnce(&EngineConfig) -> crate::Result<Plan>,
    ) -> Candidate {
        let graph = config.graph.allowing_defects(self.allows_defects);
        let config = &EngineConfig { graph, ..config.clone() };
        let plan = self.screen(config.graph(), config.tag(), config.notes()).and_then(|()| {
            if config.needs_driver() && (self.only_offers || !*DRIVER_WORKS) {
                let workspace = config.workspace_bytes().ok();
                self.admit_workspace(workspace.unwrap_or(0))?;
                return Err(Rejection::Offered { workspace });
            }
            if self.max_workspace.is_some() && config.graph.untried_defect().is_some() {
                // Building would run a trial, which allocates the workspace.
                self.admit_workspace(config.workspace_bytes().unwrap_or(0))?;
            }
            let plan = build(config).map_err(|error| Rejection::of(error, config.graph()))?;
            self.admit(plan)
        });
        Candidate::new(config, plan)
    }

    /// Builds every config.
    pub fn build_all(&self, configs: &[EngineConfig]) -> Candidates {
        configs.iter().map(|config| self.build(config)).collect()
    }

    /// Like [`Self::build_all`], with the configs that compile spread over up to `threads` threads.
    pub fn build_on_threads(
        &self,
        configs: &[EngineConfig],
        threads: usize,
    ) -> crate::Result<Candidates> {
        let compiles = |config: &&EngineConfig| config.notes().compiles_at_run_time();
        let slow = configs.iter().filter(compiles).collect_vec();
        let Some(target) = slow.first().map(|config| config.graph().target()) else {
            return Ok(self.build_all(configs));
        };
        let build = |own: &Target, config: &&EngineConfig| {
            self.build_with(config, |config| config.build_on(own))
        };
        let mut compiled = target.on_threads(threads, &slow, build)?.into_iter();
        let in_order = configs.iter().filter_map(|config| match compiles(&config) {
            true => compiled.next(),
            false => Some(self.build(config)),
        });
        Ok(in_order.collect())
    }

    /// Builds configs in order until one is usable.
    pub fn build_first(&self, configs: &[EngineConfig]) -> Candidates {
        self.build_first_with(configs, EngineConfig::build)
    }

    /// Like [`Self::build_first`], where `build` makes each plan: through a kernel cache, say.
    pub fn build_first_with(
        &self,
        configs: &[EngineConfig],
        mut build: impl FnMut(&EngineConfig) -> crate::Result<Plan>,
    ) -> Candidates {
        let candidates = configs.iter().map(|config| self.build_with(config, &mut build));
        candidates.take_while_inclusive(|candidate| candidate.plan.is_err()).collect()
    }

    /// Tests a plan that was built or loaded some other way.
    pub fn admit(&self, plan: Plan) -> Result<Plan, Rejection> {
        self.screen(plan.graph(), plan.tag(), plan.notes())?;
        self.admit_workspace(plan.workspace_bytes())?;
        let (graph, rejection) = (plan.graph(), |error| Rejection::of(error, plan.graph()));
        if graph.allows_defects && !self.allows_defects {
            if graph.allowing_defects(false).needs_fence() {
                return Err(Rejection::Filtered(
                    "was built to run with no guard against a race".into(),
                ));
            }
            plan.try_out().map_err(rejection)?;
        }
        let may_hide_tf32 = self.no_tf32 && graph.multiplies_f32() && graph.convolution().is_none();
        if may_hide_tf32
            && graph.handle().is_ok()
            && defects::rounds_to_tf32(&plan).map_err(rejection)?
        {
            return Err(Rejection::Filtered(
                "rounds f32 inputs to TF32, though it has no such note. A 1×1 convolution computes the same product in full f32".into(),
            ));
        }
        Ok(plan)
    }

    fn admit_workspace(&self, needed: u64) -> Result<(), Rejection> {
        match self.max_workspace {
            Some(limit) if needed > limit => Err(Rejection::Workspace { needed, limit }),
            _ => Ok(()),
        }
    }

    fn screen(&self, graph: &Graph, tag: &PlanTag, notes: &Notes) -> Result<(), Rejection> {
        if let Some(rule) = self.errata.blocks(&Subject::of(graph, tag)) {
            return Err(Rejection::Blocked(rule.to_string()));
        }
        if let Some(found) = (!self.allows_defects).then(|| defects::matching(graph, tag)).flatten()
        {
            return Err(Rejection::Defect(found));
        }
        let must_repeat =
            self.numerical.contains(&NumericalNote::NONDETERMINISTIC) && !self.allows_defects;
        if let Some(found) = must_repeat.then(|| defects::varying(graph, tag)).flatten() {
            return Err(Rejection::Defect(found));
        }
        let numerical = notes.numerical.iter().filter(|note| self.numerical.contains(note));
        let behavior = notes.behavior.iter().filter(|note| self.behavior.contains(note));
        let excluded = numerical.map(ToString::to_string).chain(behavior.map(ToString::to_string));
        if let Some(note) = excluded.into_iter().next() {
            return Err(Rejection::Filtered(format!("has the note {note}")));
        }
        if self.avoid_compiling && notes.compiles_at_run_time() && self.has_precompiled(graph) {
            return Err(Rejection::Filtered(
                "would be compiled, and a precompiled plan exists".into(),
            ));
        }
        let is_f32 = graph.multiplies_f32();
        let rounds = [NumericalNote::TENSOR_CORE, NumericalNote::DOWN_CONVERT_INPUTS];
        match rounds.into_iter().find(|&note| self.no_tf32 && is_f32 && notes.has(note)) {
            Some(note) => Err(Rejection::Filtered(format!("rounds f32 inputs to TF32 ({note})"))),
            None => Ok(()),
        }
    }

    fn has_precompiled(&self, graph: &Graph) -> bool {
        let question = format!("{} {} {}", graph.key(), graph.target().name(), self.key());
        let mut answers = self.precompiled.lock().unwrap_or_else(PoisonError::into_inner);
        *answers.entry(question).or_insert_with(|| {
            let modes = [Heuristic::A, Heuristic::Fallback];
            let mut configs = graph.heuristics(&modes).unwrap_or_default();
            configs.retain(|config| !config.notes().compiles_at_run_time());
            let same_otherwise = PlanFilter { avoid_compiling: false, ..self.clone() };
            !same_otherwise.build_first(&configs).plans().is_empty()
        })
    }

    /// The part of a cache key that stands for this filter. Errata and defects are tested on each hit instead.
    pub(crate) fn key(&self) -> String {
        format!(
            "numerical={} behavior={} tf32={} workspace={}{}",
            self.numerical.iter().map(|note| note.0).join(","),
            self.behavior.iter().map(|note| note.0).join(","),
            !self.no_tf32,
            self.max_workspace.map_or("any".to_owned(), |bytes| bytes.to_string()),
            if self.avoid_compiling { " avoid_compiling" } else { "" },
        )
    }
}
