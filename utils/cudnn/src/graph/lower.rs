//! From the graph that was described to the one that cuDNN is given.

use std::sync::Arc;

use super::builder::GraphBuilder;
use super::node::Node;
use super::tensor::{Tensor, TensorInfo};
use crate::Version;
use crate::descriptor::Descriptor;
use crate::{Cudnn, Result};

/// A graph of cuDNN's own operations.
#[derive(Debug)]
pub(crate) struct Lowered {
    pub graph: GraphBuilder,
    /// Its token for each tensor of the described graph.
    pub tokens: Vec<Tensor>,
}

impl GraphBuilder {
    /// Spells attention out for a cuDNN. Stored keys depend on the order that this gives.
    pub(crate) fn lower(&self, cudnn: Version) -> Lowered {
        let mut graph = GraphBuilder::new();
        (graph.dynamic_shapes, graph.mistake) = (self.dynamic_shapes, self.mistake.clone());
        (graph.changes, graph.described_in) = (self.changes.clone(), self.described_in);
        let mut tokens: Vec<Tensor> = Vec::new();
        let mut nodes = self.nodes.iter().peekable();
        for (index, tensor) in self.tensors.iter().enumerate() {
            let call = self.attentions.iter().find(|call| call.results.start == index);
            if let Some(call) = call.filter(|_| self.mistake.is_none()) {
                let call = call.map(|operand| tokens[operand.place()]);
                tokens.extend(graph.spell_out(&call, cudnn));
            } else if tokens.len() == index {
                tokens.push(graph.push(
                    String::new(),
                    tensor.spec.clone(),
                    tensor.role,
                    tensor.stored,
                ));
            }
            let place = |index: usize| tokens[index].place();
            graph.tensors[place(index)] = TensorInfo {
                uid: tokens[index].uid,
                offsets: tensor.offsets.map(place),
                overwrites: tensor.overwrites.map(|uid| tokens[uid as usize - 1].uid),
                ..tensor.clone()
            };
            if let Some(node) = nodes.next_if(|node| node.outputs.last() == Some(&index)) {
                graph.nodes.push(Node {
                    inputs: node.inputs.iter().map(|input| input.map(place)).collect(),
                    outputs: node.outputs.iter().copied().map(place).collect(),
                    ..node.clone()
                });
            }
        }
        if self.allows_zero_bias && self.attentions.is_empty() {
            graph.insert_zero_bias();
        }
        Lowered { graph, tokens }
    }
}

impl GraphBuilder {
    /// A descriptor for each operation of a lowered graph. Each holds those of its tensors.
    pub(crate) fn descriptors(&self, cudnn: Cudnn) -> Result<Vec<Arc<Descriptor>>> {
        let mut tensors = Vec::new();
        for tensor in &self.tensors {
            tensors.push(tensor.lower(cudnn, &tensors)?);
        }
        self.nodes.iter().map(|node| node.lower(cudnn, &self.tensors, &tensors)).collect()
    }
}
