//! A graph as it was described, for a program that computes or draws it without cuDNN.

use itertools::Itertools;

use super::attention::Call;
use super::builder::GraphBuilder;
use super::node::Node;
use super::op::Op;
use super::tensor::TensorInfo;
use crate::{Error, Result};

/// One operation with its tensors.
#[derive(Debug, Clone)]
pub struct Step {
    /// What it computes.
    pub op: Op,
    /// In the order that [`Op`] gives, with `None` for one that it does without.
    pub inputs: Vec<Option<TensorInfo>>,
    /// In that order too.
    pub outputs: Vec<TensorInfo>,
    /// For attention, the steps of [`crate::Attention::change`], from their input `score` to their last result.
    pub change: Vec<Step>,
}

impl GraphBuilder {
    /// Its operations in order. A pass of attention is one of them.
    pub fn steps(&self) -> Result<Vec<Step>> {
        self.validate()?;
        let of_node = |Node { operation, inputs, outputs, .. }: &Node| {
            let partial =
                || Error::Invalid(format!("{} is only a part of attention", operation.tag()));
            Ok(self.step(
                operation.described().ok_or_else(partial)?,
                inputs.iter().copied(),
                outputs.iter().copied(),
            ))
        };
        let of_call = |Call { qkv, saved, options, scales, results, .. }: &Call| {
            let both = |pair: Option<[_; 2]>| pair.map_or([None; 2], |pair| pair.map(Some));
            let state = options.dropout.map(|dropout| dropout.state);
            let inputs = [
                &qkv.map(Some)[..],
                &both(options.lengths),
                &[options.bias, options.slopes],
                &both(state),
                &both(options.pages),
                &[options.sinks],
                &scales.0,
            ];
            let inputs =
                inputs.concat().into_iter().chain(saved.iter().flatten().copied().map(Some));
            let places = inputs.map(|input| Some(input?.place()));
            let own = self.changes_of(options)?.pop().filter(|_| options.change.is_some());
            let change = own.map_or(Ok(Vec::new()), |change| change.steps())?;
            Ok(Step { change, ..self.step(Op::Attention(*options), places, results.clone()) })
        };
        let steps = self.nodes.iter().map(of_node).chain(self.attentions.iter().map(of_call));
        steps.process_results(|steps| steps.sorted_by_key(|step| step.outputs[0].uid).collect())
    }

    fn step(
        &self,
        op: Op,
        inputs: impl Iterator<Item = Option<usize>>,
        outputs: impl Iterator<Item = usize>,
    ) -> Step {
        let tensor = |index: usize| self.tensors[index].clone();
        Step {
            op,
            inputs: inputs.map(|input| input.map(tensor)).collect(),
            outputs: outputs.map(tensor).collect(),
            change: Vec::new(),
        }
    }
}
