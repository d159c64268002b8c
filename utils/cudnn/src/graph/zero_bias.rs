//! Channels first, cuDNN fuses a ReLU into a convolution only if a bias comes between them.

use super::builder::GraphBuilder;
use super::pointwise_modes::Pointwise;
use crate::TensorSpec;

impl GraphBuilder {
    /// Lets a channels-first convolution and its ReLU be planned with a bias of zeros, which the plan holds.
    /// Without one, cuDNN has no plan for the two.
    pub fn allow_zero_bias(&mut self) -> &mut Self {
        self.allows_zero_bias = true;
        self
    }

    /// For a lowered graph, whose tensors may come in any order.
    pub(super) fn insert_zero_bias(&mut self) {
        let ([conv, relu], "ConvFwd_RELU_FWD") = (&self.nodes[..], &*self.tag()) else { return };
        let (sums, y) = (&self.tensors[conv.outputs[0]], &self.tensors[relu.outputs[0]].spec);
        if self.mistake.is_some()
            || relu.inputs[0] != Some(conv.outputs[0])
            || y.layout() != crate::Layout::ChannelsFirst
        {
            return;
        }
        let dims =
            y.dims().iter().enumerate().map(|(axis, &size)| if axis == 1 { size } else { 1 });
        let spec = TensorSpec::new(y.dtype(), &Vec::from_iter(dims), y.layout());
        let (sums, mut relu) = (self.token(sums), self.nodes.remove(1));
        let bias = self.tensor("zeros", spec);
        self.tensors[bias.place()].constant = Some(0.0);
        relu.inputs[0] = Some(self.pointwise(Pointwise::Add, &[sums, bias]).place());
        self.nodes.push(relu);
    }
}
