//! A graph that cuDNN has accepted.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use itertools::Itertools;

use crate::defects::{Defect, conditions_met, rewritten};
use crate::descriptor::{Descriptor, attr, kind};
use crate::graph::{ANY_VERSION, GraphBuilder, Lowered, Tensor, TensorId, TensorInfo};
use crate::slots::Slots;
use crate::{
    DataType, Error, Handle, Heuristic, Notes, PlanTag, Result, Target, TensorSpec, Version,
};

/// A graph that cuDNN has accepted for one target. It names no kernel and holds none of your memory.
#[derive(Debug, Clone)]
pub struct Graph {
    shared: Arc<Shared>,
    /// Whether its plans are handed out and run even where they meet a known defect.
    pub(crate) allows_defects: bool,
}

/// An engine config without its graph, which may therefore own it.
pub(crate) type Proposal = (Arc<Descriptor>, PlanTag, Notes);

#[derive(Debug)]
struct Shared {
    // These two come before `target`, so that they are destroyed while its handle still exists.
    proposals: Mutex<HashMap<Heuristic, Vec<Proposal>>>,
    descriptor: Arc<Descriptor>,
    source: GraphBuilder,
    lowered: Lowered,
    slots: Slots,
    defects: Vec<&'static Defect>,
    target: Target,
    tag: String,
    key: String,
}

impl GraphBuilder {
    /// Validates the graph and hands it to cuDNN.
    ///
    /// Where it would meet a [known defect](crate::defects) that an equal graph avoids, cuDNN is given that one.
    pub fn build(&self, target: &Target) -> Result<Graph> {
        let cudnn = target.cudnn().version();
        self.build_as(&rewritten(self, cudnn), cudnn, target)
    }

    /// Builds `form`, which is this graph or an equal one, from the operations that suit `version`.
    pub(crate) fn build_as(&self, form: &Self, version: Version, target: &Target) -> Result<Graph> {
        self.validate()?;
        let (cudnn, lowered) = (target.cudnn(), form.lower(version));
        let graph = &lowered.graph;
        graph.mistake.clone().map_or(Ok(()), Err)?;
        let (operations, tag) = (graph.descriptors(cudnn)?, graph.tag());
        let mut descriptor = Descriptor::new(cudnn, kind!(OPERATIONGRAPH), &tag)?
            .link(attr!(OPERATIONGRAPH_OPS), &operations.iter().collect_vec())?;
        if self.dynamic_shapes {
            cudnn.require_version(Version(90400), "a graph with dynamic shapes")?;
            descriptor = descriptor.set(attr!(OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED), &[true])?;
        }
        let descriptor = target.locked(|| {
            target.attach(descriptor, Some(attr!(OPERATIONGRAPH_HANDLE)), None)?.finalize()
        })?;
        let shared = Shared {
            proposals: Mutex::default(),
            descriptor,
            source: self.clone(),
            slots: Slots::new(graph.tensors(), &lowered.tokens, target)?,
            defects: conditions_met(form, cudnn.version()),
            target: target.clone(),
            tag,
            key: graph.digest(),
            lowered,
        };
        Ok(Graph { shared: Arc::new(shared), allows_defects: false })
    }
}

impl Graph {
    /// Starts an empty graph.
    pub fn builder() -> GraphBuilder {
        GraphBuilder::new()
    }

    /// A graph with these named inputs, and one output that `operations` computes from them.
    pub fn function<const N: usize>(
        output: &str,
        inputs: [&(impl AsRef<str>, TensorSpec); N],
        operations: impl FnOnce(&mut GraphBuilder, [Tensor; N]) -> Tensor,
    ) -> GraphBuilder {
        let mut graph = Graph::builder();
        let inputs = inputs.map(|(name, spec)| graph.tensor(name.as_ref(), spec.clone()));
        let result = operations(&mut graph, inputs);
        graph.output(output, result);
        graph
    }

    /// What it was built for.
    pub fn target(&self) -> &Target {
        &self.shared.target
    }

    /// The operations that cuDNN was given, in order, such as `ConvFwd_ADD_RELU_FWD`.
    pub fn tag(&self) -> &str {
        &self.shared.tag
    }

    /// Like [`GraphBuilder::key`], for the tensors and operations that cuDNN was given.
    pub fn key(&self) -> &str {
        &self.shared.key
    }

    /// Every tensor that was described, in the order of creation.
    pub fn tensors(&self) -> &[TensorInfo] {
        self.source().tensors()
    }

    /// The tensors that execution needs a buffer or a value for.
    pub fn bound_tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.source().bound_tensors()
    }

    /// Whether an operation reads this tensor. An output that is read may be just scratch memory.
    pub fn reads(&self, tensor: &TensorInfo) -> bool {
        let Lowered { graph, tokens } = &self.shared.lowered;
        tokens.get(tensor.uid as usize - 1).is_some_and(|token| graph.is_read(token.place()))
    }

    /// Whether execution writes to this tensor's buffer.
    pub fn writes(&self, tensor: &TensorInfo) -> bool {
        self.source().writes(tensor)
    }

    /// Whether this tensor holds lengths, offsets or a page table: see [`crate::Binding`].
    pub fn steers(&self, tensor: &TensorInfo) -> bool {
        self.source().steers(tensor)
    }

    /// Finds a tensor by token, uid or name.
    pub fn tensor<'name>(&self, id: impl Into<TensorId<'name>>) -> Result<&TensorInfo> {
        self.source().find(id.into())
    }

    /// The size that a tensor's buffer must have.
    pub fn bytes<'name>(&self, id: impl Into<TensorId<'name>>) -> Result<usize> {
        Ok(self.tensor(id)?.spec.bytes() as usize)
    }

    /// The x, w and y of its first convolution.
    pub fn convolution(&self) -> Option<[&TensorInfo; 3]> {
        self.source().first_convolution()
    }

    /// Whether it sums products of f32 operands, which tensor cores would round to TF32.
    pub fn multiplies_f32(&self) -> bool {
        self.source().factors().any(|factor| factor.stored.dtype == DataType::F32)
    }

    /// The backend descriptor, valid while this graph lives.
    pub fn as_raw(&self) -> cudnn_sys::cudnnBackendDescriptor_t {
        self.descriptor().raw()
    }

    /// This graph, or the same one as it was described, if `fits` holds only of that. A stored plan
    /// may be of any form that cuDNN could have been given.
    pub(crate) fn in_form(&self, fits: impl Fn(&Graph) -> bool) -> Graph {
        let (source, target) = (self.source(), self.target());
        let versions = [target.cudnn().version(), ANY_VERSION].into_iter();
        let others = versions.filter_map(|version| source.build_as(source, version, target).ok());
        let found = [self.clone()].into_iter().chain(others).find(fits);
        found.as_ref().unwrap_or(self).allowing_defects(self.allows_defects)
    }

    pub(crate) fn allowing_defects(&self, allows_defects: bool) -> Graph {
        Graph { shared: self.shared.clone(), allows_defects }
    }

    /// The known defects whose condition it meets.
    pub(crate) fn defects(&self) -> &[&'static Defect] {
        &self.shared.defects
    }

    pub(crate) fn handle(&self) -> Result<&Handle> {
        let no_gpu = || Error::Invalid("a plan for a device profile cannot execute".into());
        self.target().handle().ok_or_else(no_gpu)
    }

    /// What the heuristics have answered so far.
    pub(crate) fn proposals(&self) -> MutexGuard<'_, HashMap<Heuristic, Vec<Proposal>>> {
        self.shared.proposals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn slots(&self) -> &Slots {
        &self.shared.slots
    }

    /// The graph as it was described.
    pub fn source(&self) -> &GraphBuilder {
        &self.shared.source
    }

    pub(crate) fn descriptor(&self) -> &Arc<Descriptor> {
        &self.shared.descriptor
    }
}
