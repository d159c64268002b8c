//! What to compute: tensors and the operations between them.

mod builder;
mod lower;
mod operation;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use itertools::Itertools;

pub use builder::GraphBuilder;
use operation::Operation;
pub use operation::{Conv, ConvMode, Pointwise};

use crate::descriptor::Descriptor;
use crate::{Error, Result, Target, TensorId, TensorSpec};

/// A token for one tensor of one graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tensor {
    graph: u64,
    uid: i64,
}

impl Tensor {
    /// The number that cuDNN knows it by. Uids count from 1 in the order of creation.
    pub fn uid(self) -> i64 {
        self.uid
    }
}

/// Where a tensor's values live.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorRole {
    /// In a buffer that the plan reads.
    Input,
    /// In a host number that is passed by value.
    Scalar,
    /// Only inside the plan's kernels.
    Virtual,
    /// In a buffer that the plan writes.
    Output,
}

/// What a graph knows about one tensor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The caller's name for it, or a generated one.
    pub name: String,
    /// cuDNN's number for it.
    pub uid: i64,
    /// Its type, shape and strides, as given or inferred.
    pub spec: TensorSpec,
    /// Where its values live.
    pub role: TensorRole,
}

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

    fn lower(source: &GraphBuilder, target: &Target) -> Result<Graph> {
        let tag = source.operations.iter().map(Operation::tag).join("_");
        let descriptor = lower::lower(source, target, &tag)?;
        let (source, target, key) = (source.clone(), target.clone(), source.key());
        Ok(Graph(Arc::new(Lowered { descriptor, source, target, tag, key })))
    }

    /// The same graph, not yet built, with each tensor of type `from` changed to `to`.
    pub fn retyped(&self, from: crate::DataType, to: crate::DataType) -> GraphBuilder {
        let mut graph = self.0.source.clone();
        for tensor in graph.tensors.iter_mut().filter(|tensor| tensor.spec.dtype() == from) {
            tensor.spec = tensor.spec.clone().with_dtype(to);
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
        self.tensors().iter().filter(|tensor| tensor.role != TensorRole::Virtual)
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
        let indices = self.0.source.operations.iter().find_map(Operation::conv_tensors)?;
        Some(indices.map(|index| &self.tensors()[index]))
    }

    /// The backend descriptor, valid while this graph lives.
    pub fn as_raw(&self) -> cudnn_sys::cudnnBackendDescriptor_t {
        self.0.descriptor.raw()
    }

    pub(crate) fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0.descriptor
    }
}
