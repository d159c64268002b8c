use std::collections::hash_map::Entry;
use std::sync::Arc;

use cudnn_sys::cudnnBackendKnobType_t;
use itertools::Itertools;

use crate::built::Proposal;
use crate::descriptor::{Descriptor, attr, kind};
use crate::{Error, Graph, Heuristic, KnobType, Notes, PlanTag, Refusals, Result, Version};

/// An engine with its knobs set. It is a proposal: building it as a [`crate::Plan`] can still fail.
#[derive(Debug, Clone)]
pub struct EngineConfig {
    pub(crate) descriptor: Arc<Descriptor>,
    pub(crate) graph: Graph,
    pub(crate) tag: PlanTag,
    pub(crate) notes: Notes,
}

impl Graph {
    /// The configs that each mode proposes, in order and without repeats. There may be none.
    ///
    /// A mode can take most of a second for a norm, so the graph remembers its answer.
    pub fn heuristics(&self, modes: &[Heuristic]) -> Result<Vec<EngineConfig>> {
        let (mut known, mut all) = (self.proposals(), Vec::new());
        for &mode in modes {
            all.extend_from_slice(match known.entry(mode) {
                Entry::Occupied(answer) => answer.into_mut(),
                Entry::Vacant(place) => place.insert(self.ask(mode)?.0),
            });
        }
        let config =
            |(descriptor, tag, notes)| EngineConfig { descriptor, graph: self.clone(), tag, notes };
        Ok(all.into_iter().unique_by(|(_, tag, _)| tag.clone()).map(config).collect())
    }

    /// Why the heuristics' engines turned this graph down, in cuDNN's own words.
    ///
    /// Ask when [`Self::heuristics`] gives nothing. Some engines refuse any graph, so there are
    /// reasons even where others accept it.
    pub fn refusals(&self) -> Result<Refusals> {
        let mut log = String::new();
        for mode in [Heuristic::A, Heuristic::Fallback] {
            log += &self.ask(mode)?.1;
        }
        Ok(Refusals::from_log(&log))
    }

    /// The configs that one mode proposes, and cuDNN's log of those that it ruled out.
    fn ask(&self, mode: Heuristic) -> Result<(Vec<Proposal>, String)> {
        // This keeps clear of the defect matmul-ranking-crashes.
        let is_matmul = self.tag().matches("Matmul").count() == 1;
        let is_old_profile = self.target().handle().is_none()
            && self.target().cudnn().version() < crate::Version(91900);
        if is_matmul && is_old_profile && mode != Heuristic::Fallback {
            return Ok(Default::default());
        }
        // And this of wgrad-ranking-crashes. Any convolution's ranking may size its output that way.
        let is_risky = mode == Heuristic::B && self.source().needs_its_end_padding();
        let mode = if is_risky { Heuristic::A } else { mode };
        match self.target().locked(|| self.query(mode)) {
            // Left there, the log would be taken for the cause of the next error.
            Ok(configs) => Ok((configs, self.target().cudnn().take_last_error())),
            Err(error) if error.is_not_supported() => Ok((Vec::new(), log_of(&error))),
            Err(error) => Err(error),
        }
    }

    fn query(&self, mode: Heuristic) -> Result<Vec<Proposal>> {
        let query = Descriptor::new(self.target().cudnn(), kind!(ENGINEHEUR), mode)?
            .link(attr!(ENGINEHEUR_OPERATION_GRAPH), &[self.descriptor()])?
            .set_named(attr!(ENGINEHEUR_MODE), mode.raw())?;
        let query =
            self.target().attach(query, None, Some(attr!(ENGINEHEUR_DEVICEPROP)))?.finalize()?;
        let results = query.get_descriptors(attr!(ENGINEHEUR_RESULTS), kind!(ENGINECFG))?;
        results.into_iter().map(|descriptor| self.read_config(descriptor)).collect()
    }

    fn read_config(&self, descriptor: Arc<Descriptor>) -> Result<Proposal> {
        let engine = descriptor.get_descriptors(attr!(ENGINECFG_ENGINE), kind!(ENGINE))?.pop();
        let engine = engine.ok_or_else(|| Error::NotSupported("a config has no engine".into()))?;
        let read_choice = |choice: Arc<Descriptor>| -> Result<_> {
            let kind: cudnnBackendKnobType_t = choice.get(attr!(KNOB_CHOICE_KNOB_TYPE))?;
            Ok((KnobType(kind.0), choice.get(attr!(KNOB_CHOICE_KNOB_VALUE))?))
        };
        let choices =
            descriptor.get_descriptors(attr!(ENGINECFG_KNOB_CHOICES), kind!(KNOB_CHOICE))?;
        let tag = PlanTag {
            operations: self.tag().to_owned(),
            engine: engine.get::<i64>(attr!(ENGINE_GLOBAL_INDEX))? as u32,
            knobs: choices.into_iter().map(read_choice).try_collect()?,
        };
        Ok((descriptor, tag, Notes::of(&engine)?))
    }
}

/// A refusal of the whole query, in the form of one engine's.
fn log_of(error: &Error) -> String {
    match error {
        Error::Cudnn { status, detail, .. } => {
            format!("CUDNN_STATUS_{status}; Reason: {detail}\n\n")
        }
        _ => String::new(),
    }
}

impl EngineConfig {
    /// The graph that it computes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Its operations, engine and knobs.
    pub fn tag(&self) -> &PlanTag {
        &self.tag
    }

    /// Its engine's notes.
    pub fn notes(&self) -> &Notes {
        &self.notes
    }

    /// The workspace that its plan would need, without building that.
    pub fn workspace_bytes(&self) -> Result<u64> {
        let target = self.graph.target();
        target.cudnn().require_version(Version(90200), "a config's workspace")?;
        Ok(target.locked(|| self.descriptor.get::<i64>(attr!(ENGINECFG_WORKSPACE_SIZE)))? as u64)
    }

    /// Whether only a driver could finish its plan: it is compiled at run time, for a device profile.
    pub fn needs_driver(&self) -> bool {
        self.graph.target().handle().is_none() && self.notes.compiles_at_run_time()
    }
}
