use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use cudnn_sys::{cudnnBackendHeurMode_t as RawMode, cudnnBackendKnobType_t};
use itertools::Itertools;

use crate::descriptor::{Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Error, Graph, KnobType, Notes, PlanTag, Result};

/// A way to ask cuDNN for engine configs without running any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Heuristic {
    /// A quick ranking by expected speed.
    A,
    /// A slower ranking that is meant to be more accurate.
    B,
    /// Configs that are likely to work, in no order of speed.
    Fallback,
}

impl Heuristic {
    /// Every mode.
    pub const ALL: [Heuristic; 3] = [Heuristic::A, Heuristic::B, Heuristic::Fallback];

    fn raw(self) -> Named<RawMode> {
        match self {
            Heuristic::A => Named(RawMode::CUDNN_HEUR_MODE_A, "A"),
            Heuristic::B => Named(RawMode::CUDNN_HEUR_MODE_B, "B"),
            Heuristic::Fallback => Named(RawMode::CUDNN_HEUR_MODE_FALLBACK, "FALLBACK"),
        }
    }
}

impl fmt::Display for Heuristic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.raw().1.to_ascii_lowercase())
    }
}

impl FromStr for Heuristic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|mode| mode.raw().1.eq_ignore_ascii_case(text));
        found.ok_or_else(|| Error::Invalid("the heuristic modes are a, b and fallback".into()))
    }
}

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
    pub fn heuristics(&self, modes: &[Heuristic]) -> Result<Vec<EngineConfig>> {
        let mut configs = Vec::new();
        for &mode in modes.iter().unique() {
            match self.target().in_turn(|| self.ask(mode)) {
                Ok(proposed) => configs.extend(proposed),
                Err(error) if error.is_not_supported() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(configs.into_iter().unique_by(|config| config.tag.clone()).collect())
    }

    /// The config that a tag names.
    pub fn config(&self, tag: &PlanTag) -> Result<EngineConfig> {
        require!(tag.has_operations(self.tag()), "{tag} is not a plan for a {} graph", self.tag());
        let direct = self.engine(tag.engine).and_then(|engine| engine.config(tag.knobs.clone()));
        // The heuristics propose some knob values that the engine's own ranges leave out.
        direct.or_else(|refusal| {
            let same = |config: &EngineConfig| {
                config.tag.engine == tag.engine && config.tag.knobs == tag.knobs
            };
            self.heuristics(&Heuristic::ALL)?.into_iter().find(same).ok_or(refusal)
        })
    }

    fn ask(&self, mode: Heuristic) -> Result<Vec<EngineConfig>> {
        let query = Descriptor::new(self.target().cudnn(), kind!(ENGINEHEUR), mode)?
            .link(attr!(ENGINEHEUR_OPERATION_GRAPH), &[self.descriptor()])?
            .set_named(attr!(ENGINEHEUR_MODE), mode.raw())?;
        let query =
            self.target().attach(query, None, Some(attr!(ENGINEHEUR_DEVICEPROP)))?.finalize()?;
        let results = query.get_descriptors(attr!(ENGINEHEUR_RESULTS), kind!(ENGINECFG))?;
        results.into_iter().map(|descriptor| self.read_config(descriptor)).collect()
    }

    fn read_config(&self, descriptor: Arc<Descriptor>) -> Result<EngineConfig> {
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
        Ok(EngineConfig { descriptor, graph: self.clone(), tag, notes: Notes::of(&engine)? })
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
}
