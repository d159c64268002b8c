//! The forward pass.

use super::fp8::Scales;
use super::options::{Attention, Mask};
use crate::Pointwise::{Add, Div, Exp, Log, Max, Mul, Sub};
use crate::graph::builder::GraphBuilder;
use crate::graph::tensor::Tensor;
use crate::{DataType, Reduction, Version};

/// The results of attention. Each that is there must be made an output.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Attended {
    /// (B, H, S, D), in the order that q has in memory.
    pub o: Tensor,
    /// The logarithm of each row's Σ exp(score), as f32 of (B, H, S, 1).
    pub statistics: Option<Tensor>,
    /// 1 for each weight that dropout kept, as f32. What no query sees may be left unwritten.
    pub kept: Option<Tensor>,
}

impl GraphBuilder {
    /// softmax(q·kᵀ·scale)·v. The three are inputs of the graph, and k serves nothing else in it.
    pub fn attention(&mut self, [q, k, v]: [Tensor; 3], options: &Attention) -> Attended {
        let mut results = self.add_attention([q, k, v], None, options).into_iter();
        let o = results.next().unwrap_or(q);
        let statistics = options.saves_statistics.then(|| results.next()).flatten();
        let shows_mask = options.dropout.is_some_and(|dropout| dropout.shows_mask);
        Attended { o, statistics, kept: results.next_back().filter(|_| shows_mask) }
    }

    pub(super) fn attention_forward_steps(
        &mut self,
        [q, k, v]: [Tensor; 3],
        options: &Attention,
        scales: &Scales,
        cudnn: Version,
    ) -> Vec<Tensor> {
        let scale = self.score_scale(q, options);
        let (o, others) =
            match !scales.are_there() && options.is_one_operation(self.is_ragged(q), cudnn) {
                true => {
                    let (o, statistics) = self.attention_as_one([q, k, v, scale], options);
                    (o, vec![statistics])
                }
                false => self.attention_as_pattern([q, k, v, scale], options, scales),
            };
        let mut like = self.model_of(q);
        like.offsets = options.offsets_of_o.map(Tensor::place).or(like.offsets);
        [self.laid_out_as(o, &like)].into_iter().chain(others.into_iter().flatten()).collect()
    }

    /// o, and the other results in their order.
    fn attention_as_pattern(
        &mut self,
        [q, k, v, scale]: [Tensor; 4],
        options: &Attention,
        scales: &Scales,
    ) -> (Tensor, Vec<Option<Tensor>>) {
        let [queries, keys] = options.each_length();
        let [k, v] = match options.pages.zip(keys) {
            Some(([k_pages, v_pages], keys)) => [
                self.load_pages([k, k_pages, keys], true),
                self.load_pages([v, v_pages, keys], false),
            ],
            None => [self.describe_transposed(k), v],
        };
        let (scores, _) = self.scores([q, k, scale], options, scales);
        let scores = self.masked(scores, options);

        let [batch, heads, rows, _] = self.heads(scores);
        let greatest = self.reduce(Reduction::Max, scores, &[batch, heads, rows, 1]);
        let greatest =
            options.sinks.map_or(greatest, |sinks| self.pointwise(Max, &[greatest, sinks]));
        let lowered = self.pointwise(Sub, &[scores, greatest]);
        let powers = self.pointwise(Exp, &[lowered]);
        let total = self.sum(powers, &[batch, heads, rows, 1]);
        let total = options.sinks.map_or(total, |sinks| {
            let lowered = self.pointwise(Sub, &[sinks, greatest]);
            let power = self.pointwise(Exp, &[lowered]);
            self.pointwise(Add, &[total, power])
        });
        // cuDNN knows the pattern only with the statistics in it, even if nothing reads them.
        let logarithm = self.pointwise(Log, &[total]);
        let statistics = self.pointwise(Add, &[greatest, logarithm]);
        let statistics = self.with_type(statistics, DataType::F32);
        let statistics = options.saves_statistics.then_some(statistics);
        let (mut weights, mut kept) = (self.pointwise(Div, &[powers, total]), None);
        if let Some(dropout) = options.dropout {
            let [mask, factor] = self.dropout_of(weights, dropout);
            weights = self.pointwise(Mul, &[weights, mask]);
            weights = self.pointwise(Mul, &[weights, factor]);
            kept = dropout.shows_mask.then_some(mask);
        }
        let (weights, amax_s) = self.stored(weights, scales, "s");
        let weights = self.typed_like(weights, q);
        let o = self.matmul_within(weights, v, [queries, None, keys]);
        let o = self.scaled(o, scales, &["descale_s", "descale_v"]);
        let (o, amax_o) = self.stored(o, scales, "o");
        (o, vec![statistics, amax_s, amax_o, kept])
    }
}

impl Attention {
    /// The single operation came with 9.13.1, and took lengths and pages from 9.15.
    fn is_one_operation(&self, is_ragged: bool, cudnn: Version) -> bool {
        let changes_scores = self.mask != Mask::None
            || self.window.is_some()
            || self.bias.or(self.slopes).or(self.sinks).is_some()
            || self.softcap.is_some()
            || self.change.is_some()
            || self.dropout.is_some();
        let since = if self.lengths.is_some() { Version(91500) } else { Version(91301) };
        !changes_scores && !is_ragged && cudnn >= since
    }
}
