use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::slots::Pack;
use crate::{EngineConfig, Error, Graph, Notes, Origin, PlanTag, Result, Status, Target, Version};

/// A built config: its kernels are chosen or compiled, and its workspace is known. Clones share it.
#[derive(Debug, Clone)]
pub struct Plan(pub(crate) Arc<Built>);

#[derive(Debug)]
pub(crate) struct Built {
    pub descriptor: Arc<Descriptor>,
    /// cuDNN does not promise that one plan may execute on two threads at once. Whoever has the
    /// turn keeps the last pack of raw pointers too.
    pub turn: Mutex<Pack>,
    pub needs_fence: bool,
    pub was_timed_on_a_busy_gpu: AtomicBool,
    graph: Graph,
    /// The descriptor refers to this target's handle, which may not be the graph's.
    _builder: Target,
    tag: PlanTag,
    notes: Notes,
    workspace_bytes: u64,
    build_time: Duration,
}

/// Compiled kernels that plans share when their graphs differ only in shape.
///
/// Each graph must be built with [`crate::GraphBuilder::dynamic_shapes`].
#[derive(Debug, Clone)]
pub struct KernelCache {
    /// Building writes to the cache, and clones share it, so they take turns.
    descriptor: Arc<Mutex<Arc<Descriptor>>>,
    graph: Graph,
}

impl KernelCache {
    /// An empty cache for graphs with the operations of `graph`.
    pub fn new(graph: &Graph) -> Result<Self> {
        let cudnn = graph.target().cudnn();
        cudnn.require_version(Version(90500), "a kernel cache")?;
        let descriptor = Descriptor::new(cudnn, kind!(KERNEL_CACHE), "")?
            .link(attr!(KERNEL_CACHE_OPERATION_GRAPH), &[graph.descriptor()])?
            .finalize()?;
        Ok(KernelCache { descriptor: Arc::new(Mutex::new(descriptor)), graph: graph.clone() })
    }

    /// Builds `config`, compiling only if no kernel in the cache serves it.
    pub fn build(&mut self, config: &EngineConfig) -> Result<Plan> {
        let (ours, theirs) = (self.graph.tag(), config.graph.tag());
        require!(ours == theirs, "a kernel cache for {ours} cannot serve {theirs}");
        let kernels = self.descriptor.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        config.build_plan(config.graph.target(), Some(&kernels))
    }
}

impl EngineConfig {
    /// Builds the plan. That takes under a millisecond, or about a second if it compiles a kernel.
    ///
    /// One that matches a [known defect](crate::defects) is [`Error::Defect`].
    pub fn build(&self) -> Result<Plan> {
        self.build_plan(self.graph.target(), None)
    }

    /// Like [`Self::build`], with a target from [`Target::for_another_thread`].
    pub fn build_on(&self, target: &Target) -> Result<Plan> {
        let difference = Origin::of(target).difference(&Origin::of(self.graph.target()));
        require!(difference.is_none(), "{} was planned for another device", self.tag);
        self.build_plan(target, None)
    }

    fn build_plan(&self, target: &Target, kernels: Option<&Arc<Descriptor>>) -> Result<Plan> {
        Plan::finalize(&self.graph, target, &self.tag, &self.notes, |plan| {
            let plan = plan.link(attr!(EXECUTION_PLAN_ENGINE_CONFIG), &[&self.descriptor])?;
            match kernels {
                Some(kernels) => plan.link(attr!(EXECUTION_PLAN_KERNEL_CACHE), &[kernels]),
                None => Ok(plan),
            }
        })
    }
}

impl Plan {
    /// Creates a plan descriptor for `target`, lets `fill` say what it runs, and finalizes it.
    /// Every plan is made here, so none gets past the known defects.
    pub(crate) fn finalize(
        graph: &Graph,
        target: &Target,
        tag: &PlanTag,
        notes: &Notes,
        fill: impl FnOnce(Descriptor) -> Result<Descriptor>,
    ) -> Result<Plan> {
        graph.refuse_defective(tag)?;
        let started = Instant::now();
        let descriptor = target.locked(|| {
            let plan = Descriptor::new(target.cudnn(), kind!(EXECUTION_PLAN), tag)?;
            let (handle, profile) =
                (attr!(EXECUTION_PLAN_HANDLE), attr!(EXECUTION_PLAN_DEVICEPROP));
            fill(target.attach(plan, Some(handle), Some(profile))?)?.finalize()
        });
        let is_compiled_for_profile = target.handle().is_none() && notes.compiles_at_run_time();
        let descriptor =
            descriptor.map_err(|error| match error.status().map(Status::category) {
                Some(Status::EXECUTION_FAILED) if is_compiled_for_profile => {
                    Error::NeedsDriver(tag.to_string())
                }
                _ => error,
            })?;
        let plan = Plan(Arc::new(Built {
            workspace_bytes: descriptor.get::<i64>(attr!(EXECUTION_PLAN_WORKSPACE_SIZE))? as u64,
            descriptor,
            turn: Mutex::default(),
            was_timed_on_a_busy_gpu: AtomicBool::new(false),
            needs_fence: graph.needs_fence(),
            graph: graph.clone(),
            _builder: target.clone(),
            tag: tag.clone(),
            notes: notes.clone(),
            build_time: started.elapsed(),
        }));
        if !graph.allows_defects {
            plan.try_out()?;
        }
        Ok(plan)
    }

    /// The graph that it computes.
    pub fn graph(&self) -> &Graph {
        &self.0.graph
    }

    /// Its operations, engine and knobs.
    pub fn tag(&self) -> &PlanTag {
        &self.0.tag
    }

    /// Its engine's notes.
    pub fn notes(&self) -> &Notes {
        &self.0.notes
    }

    /// The scratch memory that it needs while it runs.
    pub fn workspace_bytes(&self) -> u64 {
        self.0.workspace_bytes
    }

    /// How long it took to build or load.
    pub fn build_time(&self) -> Duration {
        self.0.build_time
    }

    /// The backend descriptor, valid while this plan lives.
    pub fn as_raw(&self) -> cudnn_sys::cudnnBackendDescriptor_t {
        self.0.descriptor.raw()
    }

    /// Whether another process was using the GPU when [`crate::find`] last timed it. Such a win
    /// does not count in a [`crate::PlanCache`].
    pub fn was_timed_on_a_busy_gpu(&self) -> bool {
        self.0.was_timed_on_a_busy_gpu.load(Ordering::Relaxed)
    }
}
