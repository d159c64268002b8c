//! Questions about what a graph holds, which errata and known defects ask.

use itertools::Itertools;

use super::builder::GraphBuilder;
use super::tensor::TensorInfo;

impl GraphBuilder {
    /// Its operations in order, such as `ConvFwd_ADD_RELU_FWD`.
    pub fn tag(&self) -> String {
        self.nodes.iter().map(|node| node.operation.tag()).join("_")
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
