//! The backward pass. It computes the weights again from the saved statistics.

use super::options::Attention;
use crate::DataType::F32;
use crate::Pointwise::{Exp, Identity, Mul, Sub};
use crate::graph::builder::GraphBuilder;
use crate::graph::tensor::Tensor;

/// The results of attention's backward pass. Each that is there must be made an output.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AttentionGradients {
    /// Those of q, k and v, each in the order that its tensor has in memory.
    pub qkv: [Tensor; 3],
    /// That of the bias.
    pub bias: Option<Tensor>,
}

impl GraphBuilder {
    /// The gradients, from the forward pass's inputs and options, its o and statistics, and dO.
    ///
    /// The graph gets two f32 outputs that are scratch memory, and must be bound like any other:
    /// `row_dots` and, unless it is deterministic or has a learned bias, `dq_sums`.
    pub fn attention_backward(
        &mut self,
        [q, k, v]: [Tensor; 3],
        [o, statistics, d_o]: [Tensor; 3],
        options: &Attention,
    ) -> AttentionGradients {
        let results = self.add_attention([q, k, v], Some([o, statistics, d_o]), options);
        AttentionGradients {
            qkv: [0, 1, 2].map(|at| results[at]),
            bias: options.learned_bias().map(|_| results[3]),
        }
    }

    /// dq, dk, dv, the bias's gradient, and the scratch memory.
    pub(super) fn attention_backward_steps(
        &mut self,
        [q, k, v]: [Tensor; 3],
        [o, statistics, d_o]: [Tensor; 3],
        options: &Attention,
    ) -> Vec<Tensor> {
        let [queries, keys] = options.each_length();
        let scale = self.score_scale(q, options);
        let [k_like, v_like] = [k, v].map(|tensor| self.model_of(tensor));
        let [k_transposed, v_transposed] = [k, v].map(|tensor| self.describe_transposed(tensor));

        // Softmax's gradient takes Σ dO·O off each row.
        let [batch, heads, rows, _] = self.heads(q);
        let stays = options.dropout.map_or(1.0, |dropout| 1.0 - dropout.probability);
        let (products, stays) = (self.pointwise(Mul, &[d_o, o]), self.constant_like(q, stays, F32));
        let row_dots = self.sum(products, &[batch, heads, rows, 1]);
        let row_dots = self.pointwise(Mul, &[row_dots, stays]);
        self.output_as("row_dots", row_dots, F32);

        let scores = self.scores([q, k_transposed, scale], options);
        let lowered = self.pointwise(Sub, &[scores, statistics]);
        let lowered = self.masked(lowered, options);
        let weights = self.pointwise(Exp, &[lowered]);
        let dropout = options.dropout.map(|dropout| self.dropout_of(weights, dropout));
        let [mask, factor] = dropout.map_or([None; 2], |both| both.map(Some));

        let used = self.times(weights, [mask, factor]);
        let dv = self.toward_keys([used, d_o], &v_like, options);

        let d_used = self.matmul_within(d_o, v_transposed, [queries, keys, None]);
        let d_weights = self.times(d_used, [mask]);
        let centred = self.pointwise(Sub, &[d_weights, row_dots]);
        let d_scores = self.times(centred, [Some(weights), factor]);
        let bias = options.learned_bias().map(|bias| {
            let d_bias = self.sum(d_scores, &self.heads(bias));
            self.laid_out_like(d_bias, bias)
        });
        let d_product = self.times(d_scores, [Some(scale)]);
        let dk = self.toward_keys([d_product, q], &k_like, options);

        let k_again = self.transpose(k_transposed, [2, 3]);
        self.copy_raggedness(k_again, k_transposed);
        let mut dq = self.matmul_within(d_product, k_again, [queries, None, keys]);
        // The engine that does this leaves the bias's gradient unwritten.
        let dq_sums = (!options.deterministic && bias.is_none()).then_some(dq);
        if let Some(dq_sums) = dq_sums {
            // Each block of keys adds its share here, in any order.
            self.output_as("dq_sums", dq_sums, F32);
            dq = self.pointwise(Identity, &[dq_sums]);
        }
        let gradients = [self.laid_out_like(dq, q), dk, dv].into_iter().chain(bias);
        gradients.chain([row_dots]).chain(dq_sums).collect()
    }

    fn times<const N: usize>(&mut self, tensor: Tensor, factors: [Option<Tensor>; N]) -> Tensor {
        factors.into_iter().flatten().fold(tensor, |t, factor| self.pointwise(Mul, &[t, factor]))
    }

    /// weightsᵀ·values, summed over the heads that share a KV head.
    fn toward_keys(
        &mut self,
        [weights, values]: [Tensor; 2],
        like: &crate::TensorInfo,
        options: &Attention,
    ) -> Tensor {
        let [queries, keys] = options.each_length();
        let transposed = self.transpose(weights, [2, 3]);
        let transposed = self.typed_like(transposed, values);
        let mut result = self.matmul_within(transposed, values, [keys, None, queries]);
        if self.heads(result) != like.spec.dims() {
            self.typed_like(result, values);
            result = self.sum_in_groups(result, like.spec.dims());
        }
        self.laid_out_as(result, like)
    }
}
