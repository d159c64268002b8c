use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cudnn_sys::cudnnBackendKnobType_t;
use itertools::Itertools;

use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::{EngineConfig, Error, Graph, Heuristic, KnobType, Notes, PlanTag, Result};

/// One tuning parameter of an engine, and its range. cuDNN refuses many combinations in range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Knob {
    /// Which parameter.
    pub kind: KnobType,
    /// The least value.
    pub min: i64,
    /// The greatest value.
    pub max: i64,
    /// The distance between values, at least 1.
    pub step: i64,
}

impl Knob {
    /// Every value, in rising order.
    pub fn values(&self) -> impl Iterator<Item = i64> + Clone + use<> {
        (self.min..=self.max).step_by(self.step as usize)
    }

    /// Whether `value` is one of them.
    pub fn allows(&self, value: i64) -> bool {
        (self.min..=self.max).contains(&value) && (value - self.min) % self.step == 0
    }
}

impl fmt::Display for Knob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}(k{})={}..{}", self.kind, self.kind.0, self.min, self.max)?;
        if self.step > 1 { write!(f, "/{}", self.step) } else { Ok(()) }
    }
}

/// One family of kernels that accepts a graph. With its knobs set it becomes an [`EngineConfig`].
#[derive(Debug, Clone)]
pub struct Engine {
    descriptor: Arc<Descriptor>,
    graph: Graph,
    index: u32,
    notes: Notes,
    knobs: Vec<Knob>,
}

impl Graph {
    /// How many global indices there are for this kind of graph. Most refuse any given graph.
    pub fn engine_count(&self) -> Result<u32> {
        Ok(self.descriptor().get::<i64>(attr!(OPERATIONGRAPH_ENGINE_GLOBAL_COUNT))? as u32)
    }

    /// The engine with a global index, or cuDNN's reason for refusing it.
    pub fn engine(&self, index: u32) -> Result<Engine> {
        let count = self.engine_count()?;
        require!(index < count, "there is no engine {index}: this graph has {count}, from 0");
        let target = self.target();
        let descriptor = Descriptor::new(target.cudnn(), kind!(ENGINE), index)?
            .link(attr!(ENGINE_OPERATION_GRAPH), &[self.descriptor()])?
            .set(attr!(ENGINE_GLOBAL_INDEX), &[i64::from(index)])?;
        target.locked(|| {
            let descriptor =
                target.attach(descriptor, None, Some(attr!(ENGINE_DEVICEPROP)))?.finalize()?;
            let knobs = descriptor.get_descriptors(attr!(ENGINE_KNOB_INFO), kind!(KNOB_INFO))?;
            let knobs = knobs.iter().map(|info| read_knob(info)).try_collect()?;
            Ok(Engine {
                notes: Notes::of(&descriptor)?,
                descriptor,
                graph: self.clone(),
                index,
                knobs,
            })
        })
    }

    /// The config that a tag names.
    pub fn config(&self, tag: &PlanTag) -> Result<EngineConfig> {
        let graph = self.in_form(|graph| tag.has_operations(graph.tag()));
        require!(tag.has_operations(graph.tag()), "{tag} is not a plan for a {} graph", self.tag());
        let direct = graph.engine(tag.engine).and_then(|engine| engine.config(tag.knobs.clone()));
        // The heuristics propose some knob values that the engine's own ranges leave out.
        direct.or_else(|refusal| {
            let same = |config: &EngineConfig| {
                config.tag.engine == tag.engine && config.tag.knobs == tag.knobs
            };
            graph.heuristics(&Heuristic::ALL)?.into_iter().find(same).ok_or(refusal)
        })
    }

    /// Every engine that accepts this graph.
    pub fn engines(&self) -> Result<Vec<Engine>> {
        // Without a driver, some engines fail in other ways than by refusing.
        let declined = |error: &Error| error.is_refusal() || self.target().handle().is_none();
        let engines = (0..self.engine_count()?).map(|index| self.engine(index));
        engines.filter(|engine| !engine.as_ref().is_err_and(declined)).collect()
    }
}

fn read_knob(info: &Descriptor) -> Result<Knob> {
    Ok(Knob {
        kind: KnobType(info.get::<cudnnBackendKnobType_t>(attr!(KNOB_INFO_TYPE))?.0),
        min: info.get(attr!(KNOB_INFO_MINIMUM_VALUE))?,
        max: info.get(attr!(KNOB_INFO_MAXIMUM_VALUE))?,
        step: info.get::<i64>(attr!(KNOB_INFO_STRIDE))?.max(1),
    })
}

impl Engine {
    /// Its global index.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its notes.
    pub fn notes(&self) -> &Notes {
        &self.notes
    }

    /// Its knobs and their ranges.
    pub fn knobs(&self) -> &[Knob] {
        &self.knobs
    }

    /// Sets some knobs, and leaves the rest to cuDNN. A value out of range is [`Error::Invalid`].
    pub fn config(&self, knobs: impl IntoIterator<Item = (KnobType, i64)>) -> Result<EngineConfig> {
        let knobs: BTreeMap<_, _> = knobs.into_iter().collect();
        for (&kind, &value) in &knobs {
            require!(
                self.knobs.iter().any(|knob| knob.kind == kind && knob.allows(value)),
                "engine {} does not allow {kind}={value}; its knobs are: {}",
                self.index,
                if self.knobs.is_empty() { "none".into() } else { self.knobs.iter().join(", ") }
            );
        }
        let (target, operations) = (self.graph.target(), self.graph.tag().to_owned());
        let choice = |(kind, value): (&KnobType, &i64)| {
            Descriptor::new(target.cudnn(), kind!(KNOB_CHOICE), kind)?
                .set(attr!(KNOB_CHOICE_KNOB_TYPE), &[cudnnBackendKnobType_t(kind.0)])?
                .set(attr!(KNOB_CHOICE_KNOB_VALUE), &[*value])?
                .finalize()
        };
        let choices: Vec<_> = knobs.iter().map(choice).try_collect()?;
        let tag = PlanTag { operations, engine: self.index, knobs };

        let mut descriptor = Descriptor::new(target.cudnn(), kind!(ENGINECFG), &tag)?
            .link(attr!(ENGINECFG_ENGINE), &[&self.descriptor])?;
        if !choices.is_empty() {
            descriptor =
                descriptor.link(attr!(ENGINECFG_KNOB_CHOICES), &choices.iter().collect_vec())?;
        }
        let descriptor = target.locked(|| descriptor.finalize())?;
        Ok(EngineConfig { descriptor, graph: self.graph.clone(), tag, notes: self.notes.clone() })
    }
}
