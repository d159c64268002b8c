//! A graph that cuDNN has accepted.

use std::sync::Arc;

use itertools::Itertools;

use super::builder::GraphBuilder;
use super::tensor::{Tensor, TensorId, TensorInfo, TensorRole};
use crate::descriptor::{Descriptor, attr, kind};
use crate::{DataType, Error, Result, Target, TensorSpec, Version};

/// A graph that cuDNN has accepted for one target. It names no kernel and holds no memory.
#[derive(Debug, Clone)]
pub struct Graph(Arc<Lowered>);

#[derive(Debug)]
struct Lowered {
    // Before `target`, so that it is destroyed while its handle still exists.
    descriptor: Arc<Descriptor>,
    source: GraphBuilder,
    target: Target,
    tag: String,
    key: String,
}

impl GraphBuilder {
    /// Validates the graph and hands it to cuDNN.
    pub fn build(&self, target: &Target) -> Result<Graph> {
        self.validate()?;
        let (cudnn, tag) = (target.cudnn(), self.tag());
        let mut tensors = Vec::new();
        for tensor in &self.tensors {
            tensors.push(tensor.lower(cudnn, &tensors)?);
        }
        let operations: Vec<_> = self
            .nodes
            .iter()
            .map(|node| node.lower(cudnn, &self.tensors, &tensors))
            .try_collect()?;

        let mut descriptor = Descriptor::new(cudnn, kind!(OPERATIONGRAPH), &tag)?
            .link(attr!(OPERATIONGRAPH_OPS), &operations.iter().collect_vec())?;
        if self.dynamic_shapes {
            cudnn.require_version(Version(90400), "a graph with dynamic shapes")?;
            descriptor = descriptor.set(attr!(OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED), &[true])?;
        }
        let descriptor = target.locked(|| {
            target.attach(descriptor, Some(attr!(OPERATIONGRAPH_HANDLE)), None)?.finalize()
        })?;
        let (source, target, key) = (self.clone(), target.clone(), self.key());
        Ok(Graph(Arc::new(Lowered { descriptor, source, target, tag, key })))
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

    /// The same graph, not yet built, with each tensor of type `from` changed to `to`.
    pub fn retyped(&self, from: DataType, to: DataType) -> GraphBuilder {
        let mut graph = self.0.source.clone();
        for tensor in &mut graph.tensors {
            if tensor.spec.dtype() == from {
                tensor.spec = tensor.spec.clone().with_dtype(to);
            }
            if tensor.stored.dtype == from {
                tensor.stored.dtype = to;
            }
        }
        graph
    }

    /// What it was built for.
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Its operations in order, such as `ConvFwd_ADD_RELU_FWD`.
    pub fn tag(&self) -> &str {
        &self.0.tag
    }

    /// See [`GraphBuilder::key`].
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// Every tensor, in the order of creation.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.0.source.tensors
    }

    /// The tensors that execution needs a buffer or a value for.
    pub fn bound_tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        let has_memory = |tensor: &&TensorInfo| tensor.role != TensorRole::Virtual;
        self.tensors()
            .iter()
            .filter(has_memory)
            .filter(|tensor| tensor.overwrites.is_none() && tensor.constant.is_none())
    }

    /// Whether an operation reads this tensor. An output that is read may be just scratch memory.
    pub fn reads(&self, tensor: &TensorInfo) -> bool {
        self.0.source.nodes.iter().any(|node| node.reads().contains(&(tensor.uid as usize - 1)))
    }

    /// Whether execution writes to this tensor's buffer.
    pub fn writes(&self, tensor: &TensorInfo) -> bool {
        tensor.role == TensorRole::Output
            || self.tensors().iter().any(|other| other.overwrites == Some(tensor.uid))
    }

    /// Finds a tensor by token, uid or name.
    pub fn tensor<'name>(&self, id: impl Into<TensorId<'name>>) -> Result<&TensorInfo> {
        let id = id.into();
        let found = match id {
            TensorId::Tensor(tensor) => self.tensors().get(self.0.source.index(tensor)?),
            TensorId::Uid(uid) => self.tensors().iter().find(|tensor| tensor.uid == uid),
            TensorId::Name(name) => self.tensors().iter().find(|tensor| tensor.name == name),
        };
        found.ok_or_else(|| Error::Invalid(format!("the graph has no tensor with {id:?}")))
    }

    /// The x, w and y of its first convolution.
    pub fn convolution(&self) -> Option<[&TensorInfo; 3]> {
        self.0.source.first_convolution()
    }

    /// Whether it sums products of f32 operands, which tensor cores would round to TF32.
    pub fn multiplies_f32(&self) -> bool {
        let products = self.0.source.nodes.iter().filter(|node| node.operation.multiplies());
        let mut operands = products.flat_map(|node| node.reads());
        operands.any(|index| self.tensors()[index].stored.dtype == DataType::F32)
    }

    /// The backend descriptor, valid while this graph lives.
    pub fn as_raw(&self) -> cudnn_sys::cudnnBackendDescriptor_t {
        self.0.descriptor.raw()
    }

    pub(crate) fn source(&self) -> &GraphBuilder {
        &self.0.source
    }

    pub(crate) fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0.descriptor
    }
}
