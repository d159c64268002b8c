//! A fused graph taken apart.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use super::attention::ANY_VERSION;
use super::builder::GraphBuilder;
use super::node::Node;
use super::pointwise_modes::Pointwise;
use super::tensor::{Tensor, TensorInfo, TensorRole};
use crate::{DataType, TensorSpec};

impl GraphBuilder {
    /// One graph for each operation, in order: the same computation with nothing fused.
    ///
    /// Virtual tensors keep their names, and get memory of type `intermediate`, unless they are
    /// truth values or indices, or a ReLU's gradient depends on their sign. An update gets memory of its own. Only fused engines know
    /// [`Pointwise::ScaledAdd`], so here its factors become the scalars `alpha` and `alpha2`.
    pub fn split(&self, intermediate: DataType) -> Vec<GraphBuilder> {
        let whole = self.lower(ANY_VERSION).graph;
        let alone = |node: &Node| match &whole.mistake {
            None => whole.alone(node, intermediate),
            Some(_) => whole.clone(),
        };
        whole.nodes.iter().map(alone).collect()
    }

    /// Rounding such a term could turn the sum's sign, and with it a whole gradient.
    fn is_summed_to_a_sign(&self, tensor: usize) -> bool {
        let with_mode = |mode: Pointwise| {
            let has_it = move |node: &&Node| {
                (&*node.operation as &dyn Any).downcast_ref::<Pointwise>() == Some(&mode)
            };
            self.nodes.iter().filter(has_it)
        };
        with_mode(Pointwise::Add).filter(|sum| sum.reads().contains(&tensor)).any(|sum| {
            with_mode(Pointwise::ReluBackward).any(|gate| gate.inputs[1] == Some(sum.outputs[0]))
        })
    }

    fn alone(&self, node: &Node, intermediate: DataType) -> GraphBuilder {
        let in_memory = |TensorInfo { spec, role, uid, .. }: &TensorInfo| -> TensorSpec {
            let is_count = matches!(spec.dtype(), DataType::Bool | DataType::I32);
            let keeps_type = is_count
                || *role != TensorRole::Virtual
                || self.is_summed_to_a_sign(*uid as usize - 1);
            if keeps_type { spec.clone() } else { spec.clone().with_dtype(intermediate) }
        };
        let (mut graph, mut added) = (GraphBuilder::new(), HashMap::new());
        let mut add_input = |index: usize| {
            let tensor = &self.tensors[index];
            let is_scalar = tensor.role == TensorRole::Scalar;
            let role = if is_scalar { TensorRole::Scalar } else { TensorRole::Input };
            *added.entry(index).or_insert_with(|| {
                let input = graph.input(&tensor.name, in_memory(tensor), role);
                graph.tensors[input.place()].constant = tensor.constant;
                input
            })
        };
        let mut operands = node.inputs.iter().map(|input| input.map(&mut add_input)).collect_vec();

        let mut operation = node.operation.clone();
        if let Some(Pointwise::ScaledAdd { .. }) = (&*operation as &dyn Any).downcast_ref() {
            let rank = self.tensors[node.outputs[0]].spec.dims().len();
            for (operand, name) in operands.iter_mut().flatten().zip(["alpha", "alpha2"]) {
                let factor = graph.scalar(name, rank);
                *operand = graph.pointwise(Pointwise::Mul, &[*operand, factor]);
            }
            operation = Arc::new(Pointwise::Add);
        }
        let first = graph.tensors.len();
        for output in node.outputs.iter().map(|&index| &self.tensors[index]) {
            graph.push(output.name.clone(), in_memory(output), TensorRole::Output, output.stored);
        }
        graph.nodes.push(Node {
            operation,
            inputs: operands.iter().map(|operand| operand.map(Tensor::place)).collect(),
            outputs: (first..graph.tensors.len()).collect(),
            math: node.math,
        });
        graph
    }
}
