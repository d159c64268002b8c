//! A change to attention's scores that is written in pointwise operations, and its gradient.

use std::collections::HashMap;

use crate::DataType::{F32, I32};
use crate::Pointwise::{self, *};
use crate::error::require;
use crate::graph::builder::GraphBuilder;
use crate::graph::node::Node;
use crate::graph::op::Op;
use crate::graph::tensor::{Tensor, TensorRole};
use crate::{Error, Layout, Result, TensorSpec};

/// A token for what [`GraphBuilder::score_change`] recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ScoreChange {
    graph: u64,
    place: usize,
}

/// A change that has been applied, with the graph's token for each of its tensors.
pub(super) struct Applied {
    change: GraphBuilder,
    tokens: Vec<Tensor>,
}

impl GraphBuilder {
    /// Records a function of one scaled score, for [`crate::Attention::change`].
    ///
    /// `change` gets a builder of its own, and may use its pointwise operations, its constants of
    /// rank 4 and [`Self::position`]. The backward pass works out the gradient.
    pub fn score_change(
        &mut self,
        change: impl FnOnce(&mut GraphBuilder, Tensor) -> Tensor,
    ) -> ScoreChange {
        let inner = Self::recorded(change);
        let tested = inner.steps().and_then(|steps| {
            let is_pointwise = steps.iter().all(|step| matches!(step.op, Op::Pointwise(_)));
            let is_own = |tensor: &crate::TensorInfo| {
                tensor.constant.is_some()
                    || !matches!(tensor.role, TensorRole::Input | TensorRole::Scalar)
            };
            require!(
                is_pointwise && inner.tensors[1..].iter().all(is_own),
                "a change of the scores takes only pointwise operations and constants"
            );
            Ok(())
        });
        self.keep_mistake(tested);
        self.changes.push(inner);
        ScoreChange { graph: self.id, place: self.changes.len() - 1 }
    }

    /// Each element's place along an axis of `tensor`, as i32. Those of the scores are the sequence,
    /// the head, the query and the key.
    pub fn position(&mut self, tensor: Tensor, axis: u8) -> Tensor {
        let index = self.pointwise(Index { axis }, &[tensor]);
        self.with_math(index, I32)
    }

    fn recorded(change: impl FnOnce(&mut GraphBuilder, Tensor) -> Tensor) -> GraphBuilder {
        let mut inner = GraphBuilder::new();
        let score = inner.tensor("score", TensorSpec::new(F32, &[1; 4], Layout::ChannelsFirst));
        let changed = change(&mut inner, score);
        inner.output_as("changed", changed, F32);
        inner
    }

    /// The soft cap and then the caller's change, each as a graph from one score to another.
    pub(in crate::graph) fn changes_of(
        &self,
        options: &super::Attention,
    ) -> Result<Vec<GraphBuilder>> {
        let capped = options.softcap.map(|cap| {
            require!(
                cap.is_normal() && cap > 0.0,
                "a soft cap of {cap} is not above 0, and finite"
            );
            Ok(Self::recorded(|graph, score| {
                let cap = graph.constant(cap.into(), 4, F32);
                let share = graph.pointwise(Div, &[score, cap]);
                let bent = graph.pointwise(Tanh, &[share]);
                graph.pointwise(Mul, &[bent, cap])
            }))
        });
        let own = options.change.map(|ScoreChange { graph, place }| {
            let change = self.changes.get(place).filter(|_| graph == self.described_in);
            change
                .cloned()
                .ok_or(Error::Invalid("the change of the scores belongs to another graph".into()))
        });
        capped.into_iter().chain(own).collect()
    }

    pub(super) fn apply_change(
        &mut self,
        change: GraphBuilder,
        scores: Tensor,
    ) -> (Tensor, Applied) {
        let (mut tokens, mut nodes) = (vec![scores], change.nodes.iter());
        for tensor in &change.tensors[1..] {
            let dtype = tensor.spec.dtype();
            let token = match (
                tensor.constant,
                tensor.constant.is_none().then(|| nodes.next()).flatten(),
            ) {
                (_, Some(node)) => {
                    let operands: Vec<_> = node.reads().map(|at| tokens[at]).collect();
                    let result = self.pointwise(mode(node), &operands);
                    node.math.map(|math| self.with_math(result, math));
                    self.with_type(result, dtype)
                }
                (value, None) => self.constant(value.unwrap_or_default(), 4, dtype),
            };
            tokens.push(token);
        }
        (tokens[tokens.len() - 1], Applied { change, tokens })
    }

    /// From the gradient of the changed scores to that of the scores, one operation back at a time.
    pub(super) fn change_backward(
        &mut self,
        Applied { change, tokens }: &Applied,
        d_changed: Tensor,
    ) -> Tensor {
        let mut varies = vec![false; tokens.len()];
        varies[0] = true;
        for node in &change.nodes {
            let is_real = change.tensors[node.outputs[0]].spec.dtype() == F32;
            varies[node.outputs[0]] = is_real && node.reads().any(|at| varies[at]);
        }
        let mut gradients = HashMap::from([(tokens.len() - 1, d_changed)]);
        for node in change.nodes.iter().rev() {
            let Some(d) = gradients.remove(&node.outputs[0]) else { continue };
            let all: Vec<_> =
                node.reads().chain(node.outputs.clone()).map(|at| tokens[at]).collect();
            for (port, at) in node.reads().enumerate().filter(|(_, at)| varies[*at]) {
                let own = self.passed_back(mode(node), port, &all, d);
                let own = self.keep_mistake(own).unwrap_or(d);
                let sum =
                    gradients.get(&at).map_or(own, |&earlier| self.pointwise(Add, &[earlier, own]));
                gradients.insert(at, sum);
            }
        }
        gradients.remove(&0).unwrap_or_else(|| {
            let zero = self.constant(0.0, 4, F32);
            self.pointwise(Mul, &[d_changed, zero])
        })
    }

    /// The gradient at one operand. `all` has the operands, and then the result.
    fn passed_back(
        &mut self,
        mode: Pointwise,
        port: usize,
        all: &[Tensor],
        d: Tensor,
    ) -> Result<Tensor> {
        Ok(match (mode, port) {
            (Add | Identity, _) | (Sub, 0) => d,
            (Neg | Sub, _) => self.pointwise(Neg, &[d]),
            (Mul, _) => self.pointwise(Mul, &[d, all[1 - port]]),
            (Div, 0) => self.pointwise(Div, &[d, all[1]]),
            (Div, _) => {
                let product = self.pointwise(Mul, &[d, all[2]]);
                let quotient = self.pointwise(Div, &[product, all[1]]);
                self.pointwise(Neg, &[quotient])
            }
            (Exp, _) => self.pointwise(Mul, &[d, all[1]]),
            (Log, _) => self.pointwise(Div, &[d, all[0]]),
            (Tanh, _) => self.pointwise(TanhBackward, &[d, all[0]]),
            (Sigmoid, _) => self.pointwise(SigmoidBackward, &[d, all[0]]),
            (Relu, _) => self.pointwise(ReluBackward, &[d, all[0]]),
            (Select, _) => {
                let zero = self.constant(0.0, 4, F32);
                self.pointwise(
                    Select,
                    &if port == 0 { [d, zero, all[2]] } else { [zero, d, all[2]] },
                )
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "the backward pass has no gradient for {mode:?} of a score"
                )));
            }
        })
    }
}

fn mode(node: &Node) -> Pointwise {
    match node.operation.described() {
        Some(Op::Pointwise(mode)) => mode,
        _ => Identity,
    }
}
