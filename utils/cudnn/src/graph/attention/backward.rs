//! The backward pass. It computes the weights again from the saved statistics.

use super::fp8::Scales;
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
    /// That of a learned bias, in q's type.
    pub bias: Option<Tensor>,
    /// That of the sinks.
    pub sinks: Option<Tensor>,
}

impl GraphBuilder {
    /// The gradients, from the forward pass's inputs and options, its o and statistics, and dO.
    ///
    /// The graph gets two f32 outputs that are scratch memory, and must be bound like any other:
    /// `row_dots` and, unless it is deterministic or has a learned bias, `dq_sums`. In FP8 it gets neither.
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
            sinks: options
                .sinks
                .map(|_| results[3 + usize::from(options.learned_bias().is_some())]),
        }
    }

    /// dq, dk, dv, the other gradients, the largest magnitudes, and the scratch memory.
    pub(super) fn attention_backward_steps(
        &mut self,
        [q, k, v]: [Tensor; 3],
        [o, statistics, d_o]: [Tensor; 3],
        options: &Attention,
        scales: &Scales,
    ) -> Vec<Tensor> {
        let [queries, keys] = options.each_length();
        let scale = self.score_scale(q, options);
        let [k_like, v_like] = [k, v].map(|tensor| self.model_of(tensor));
        let [k_transposed, v_transposed] = [k, v].map(|tensor| self.describe_transposed(tensor));

        // Softmax's gradient takes Σ dO·O off each row.
        let [batch, heads, rows, _] = self.heads(q);
        let stays = options.dropout.map_or(1.0, |dropout| 1.0 - dropout.probability);
        let products = self.pointwise(Mul, &[d_o, o]);
        let needs_factor =
            !scales.are_there() || options.dropout.is_some() || options.sinks.is_some();
        let stays = needs_factor.then(|| self.constant_like(q, stays, F32));
        let row_dots = self.sum(products, &[batch, heads, rows, 1]);
        let row_dots = self.scaled(row_dots, scales, &["descale_do", "descale_o"]);
        let sinks = options.sinks.map(|sinks| {
            // This sum is the gradient's negative. cuDNN knows the pattern, and turns the sign.
            let lowered = self.pointwise(Sub, &[sinks, statistics]);
            let weights = self.pointwise(Exp, &[lowered]);
            let terms = self.pointwise(Mul, &[weights, row_dots]);
            let d_sinks = self.sum(terms, &self.heads(sinks));
            self.laid_out_like(d_sinks, sinks)
        });
        let row_dots = self.times(row_dots, [stays]);
        let stored_dots = (!scales.are_there()).then_some(row_dots);
        stored_dots.map(|row_dots| self.output_as("row_dots", row_dots, F32));

        let (scores, changes) = self.scores([q, k_transposed, scale], options, scales);
        let lowered = match scales.are_there() {
            // The engine for FP8 wants the mask first.
            true => {
                let scores = self.masked(scores, options);
                self.pointwise(Sub, &[scores, statistics])
            }
            false => {
                let lowered = self.pointwise(Sub, &[scores, statistics]);
                self.masked(lowered, options)
            }
        };
        let weights = self.pointwise(Exp, &[lowered]);
        let dropout = options.dropout.map(|dropout| self.dropout_of(weights, dropout));
        let [mask, factor] = dropout.map_or([None; 2], |both| both.map(Some));

        let used = self.times(weights, [mask, factor]);
        let used = self.scaled(used, scales, &["scale_s"]);
        scales.are_there().then(|| self.typed_like(used, q));
        let dv = self.toward_keys([used, d_o], &v_like, options);
        let (dv, amax_dv) = self.gradient(dv, &v_like, scales, ["descale_s", "descale_do", "dv"]);

        let d_used = self.matmul_within(d_o, v_transposed, [queries, keys, None]);
        let d_used = self.scaled(d_used, scales, &["descale_do", "descale_v"]);
        let d_weights = self.times(d_used, [mask]);
        let centred = self.pointwise(Sub, &[d_weights, row_dots]);
        let d_scores = self.times(centred, [Some(weights), factor]);
        let bias = options.learned_bias().map(|bias| {
            let d_bias = self.sum(d_scores, &self.heads(bias));
            // cuDNN gives it only in 16 bits, whatever the bias has.
            let d_bias = self.laid_out_like(d_bias, bias);
            self.typed_like(d_bias, q)
        });
        let d_scores = changes.iter().rfold(d_scores, |d, change| self.change_backward(change, d));
        let d_product = self.times(d_scores, [Some(scale)]);
        let (d_product, amax_dp) = self.stored(d_product, scales, "dp");
        scales.are_there().then(|| self.typed_like(d_product, d_o));
        let dk = self.toward_keys([d_product, q], &k_like, options);
        let (dk, amax_dk) = self.gradient(dk, &k_like, scales, ["descale_dp", "descale_q", "dk"]);

        let k_again = self.transpose(k_transposed, [2, 3]);
        self.copy_raggedness(k_again, k_transposed);
        let mut dq = self.matmul_within(d_product, k_again, [queries, None, keys]);
        // The engine that does this leaves the bias's gradient unwritten.
        let dq_sums = stored_dots.and((!options.deterministic && bias.is_none()).then_some(dq));
        if let Some(dq_sums) = dq_sums {
            // Each block of keys adds its share here, in any order.
            self.output_as("dq_sums", dq_sums, F32);
            dq = self.pointwise(Identity, &[dq_sums]);
        }
        let q_like = self.model_of(q);
        let (dq, amax_dq) = self.gradient(dq, &q_like, scales, ["descale_dp", "descale_k", "dq"]);
        let others = [bias, sinks, amax_dp, amax_dq, amax_dk, amax_dv, stored_dots, dq_sums];
        [dq, dk, dv].into_iter().chain(others.into_iter().flatten()).collect()
    }

    /// A product as it is stored, and in FP8 its largest magnitude.
    fn gradient(
        &mut self,
        product: Tensor,
        like: &crate::TensorInfo,
        scales: &Scales,
        [first, second, name]: [&str; 3],
    ) -> (Tensor, Option<Tensor>) {
        let real = self.scaled(product, scales, &[first, second]);
        let (stored, amax) = self.stored(real, scales, name);
        (self.laid_out_as(stored, like), amax)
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
            (like.spec.dtype().bits() > 8).then(|| self.typed_like(result, values));
            result = self.sum_in_groups(result, like.spec.dims());
        }
        result
    }
}
