//! Questions about what a graph holds.

use itertools::Itertools;

use super::attention::ANY_VERSION;
use super::builder::GraphBuilder;
use super::tensor::{TensorId, TensorInfo, TensorRole};
use crate::{Error, Result};

impl GraphBuilder {
    /// Its operations in order, such as `ConvFwd_ADD_RELU_FWD`. Attention is spelled out as a pattern.
    pub fn tag(&self) -> String {
        match self.attentions.is_empty() {
            true => self.nodes.iter().map(|node| node.operation.tag()).join("_"),
            false => self.lower(ANY_VERSION).graph.tag(),
        }
    }

    pub(crate) fn bound_tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors.iter().filter(|TensorInfo { role, overwrites, constant, .. }| {
            *role != TensorRole::Virtual && overwrites.is_none() && constant.is_none()
        })
    }

    pub(crate) fn writes(&self, tensor: &TensorInfo) -> bool {
        tensor.role == TensorRole::Output
            || self.tensors.iter().any(|other| other.overwrites == Some(tensor.uid))
    }

    /// Whether `id` names this one of the graph's tensors.
    pub(crate) fn is(&self, tensor: &TensorInfo, id: TensorId) -> bool {
        match id {
            TensorId::Tensor(token) => token.uid == tensor.uid && token.graph == self.id,
            TensorId::Uid(uid) => uid == tensor.uid,
            TensorId::Name(name) => name == tensor.name,
        }
    }

    pub(crate) fn find(&self, id: TensorId) -> Result<&TensorInfo> {
        if let TensorId::Tensor(token) = id {
            self.index(token)?;
        }
        let found = self.tensors.iter().find(|tensor| self.is(tensor, id));
        found.ok_or_else(|| Error::Invalid(format!("the graph has no tensor with {id:?}")))
    }

    /// The operands of its convolutions and matmuls, and attention's q, k and v.
    pub(crate) fn factors(&self) -> impl Iterator<Item = &TensorInfo> {
        let products = self.nodes.iter().filter(|node| node.operation.multiplies());
        let attended =
            self.attentions.iter().flat_map(|call| call.qkv.map(|tensor| tensor.place()));
        products.flat_map(|node| node.reads()).chain(attended).map(|index| &self.tensors[index])
    }

    /// What the first operation reads that has this tag, and this text among its settings.
    pub(crate) fn inputs_of(&self, tag: &str, setting: &str) -> Option<Vec<&TensorInfo>> {
        let node = self.nodes.iter().find(|node| {
            node.operation.tag() == tag && node.operation.settings().contains(setting)
        })?;
        Some(node.reads().map(|index| &self.tensors[index]).collect())
    }

    /// Only pointwise operations have tags in capitals.
    pub(crate) fn is_pointwise(&self) -> bool {
        !self.tag().contains(char::is_lowercase)
    }
}
