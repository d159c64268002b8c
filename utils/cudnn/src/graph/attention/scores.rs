//! From q·kᵀ to the scores that softmax sees. Both passes take the same steps.

use super::change::Applied;
use super::fp8::Scales;
use super::options::{Attention, Dropout, Mask};
use crate::DataType::{Bool, F32, I32};
use crate::Pointwise::{self, *};
use crate::graph::builder::GraphBuilder;
use crate::graph::tensor::Tensor;

impl GraphBuilder {
    /// The sizes of a tensor of attention. After a mistake they are ones.
    pub(super) fn heads(&self, tensor: Tensor) -> [u64; 4] {
        self.spec(tensor).ok().and_then(|spec| spec.dims().try_into().ok()).unwrap_or([1; 4])
    }

    pub(super) fn score_scale(&mut self, q: Tensor, options: &Attention) -> Tensor {
        let usual = (self.heads(q)[3] as f64).powf(-0.5);
        self.constant_like(q, options.scale.map_or(usual, f64::from), F32)
    }

    /// The scaled product, changed, with the bias and ALiBi, and −∞ past each sequence's end.
    pub(super) fn scores(
        &mut self,
        [q, k_transposed, scale]: [Tensor; 3],
        options: &Attention,
        scales: &Scales,
    ) -> (Tensor, Vec<Applied>) {
        let [queries, keys] = options.each_length();
        let product = self.matmul_within(q, k_transposed, [queries, keys, None]);
        let scores = self.pointwise(Mul, &[product, scale]);
        let (mut scores, mut changes) =
            (self.scaled(scores, scales, &["descale_q", "descale_k"]), Vec::new());
        for change in self.changes_of(options).unwrap_or_default() {
            let (changed, applied) = self.apply_change(change, scores);
            scores = changed;
            changes.push(applied);
        }
        if let Some(bias) = options.bias {
            scores = self.pointwise(Add, &[scores, bias]);
        }
        if let Some(slopes) = options.slopes {
            let [row, column] = self.positions(scores);
            let distance = self.count(Sub, [column, row]);
            let penalty = self.pointwise(Mul, &[distance, slopes]);
            let penalty = self.with_type(penalty, F32);
            scores = self.pointwise(Add, &[scores, penalty]);
        }
        let Some([queries, keys]) = options.lengths else { return (scores, changes) };
        let [row, column] = self.positions(scores);
        let inside = [self.compare(Less, [row, queries]), self.compare(Less, [column, keys])];
        let inside = self.pointwise(And, &inside);
        (self.keep_where(inside, scores), changes)
    }

    /// −∞ wherever the mask or the window hides a key.
    pub(super) fn masked(&mut self, mut scores: Tensor, options: &Attention) -> Tensor {
        // The lengths that move the diagonal to the end, to be added and taken off in that order.
        let ends = (options.mask == Mask::BottomRight).then(|| {
            let [.., queries, keys] = self.heads(scores);
            let fixed =
                || [queries, keys].map(|length| self.constant_like(scores, length as f64, I32));
            options.lengths.unwrap_or_else(fixed)
        });
        if options.mask != Mask::None {
            let [mut row, column] = self.positions(scores);
            if let Some([queries, keys]) = ends {
                row = self.count(Add, [row, keys]);
                row = self.count(Sub, [row, queries]);
            }
            let is_past = self.compare(GreaterOrEqual, [row, column]);
            scores = self.keep_where(is_past, scores);
        }
        if let Some(window) = options.window {
            let ([row, column], window) =
                (self.positions(scores), self.constant_like(scores, window.into(), I32));
            let mut reach = self.count(Add, [column, window]);
            if let Some([queries, keys]) = ends {
                reach = self.count(Sub, [reach, keys]);
                reach = self.count(Add, [reach, queries]);
            }
            let is_recent = self.compare(Greater, [reach, row]);
            scores = self.keep_where(is_recent, scores);
        }
        scores
    }

    /// The mask of the weights that stay, and the factor that makes up for the others.
    pub(super) fn dropout_of(&mut self, weights: Tensor, dropout: Dropout) -> [Tensor; 2] {
        let (stays, dims) = (1.0 - dropout.probability, self.heads(weights));
        [self.bernoulli(stays, &dims, dropout.state), self.constant_like(weights, 1.0 / stays, F32)]
    }

    fn positions(&mut self, scores: Tensor) -> [Tensor; 2] {
        [2, 3].map(|axis| self.position(scores, axis))
    }

    fn count(&mut self, mode: Pointwise, operands: [Tensor; 2]) -> Tensor {
        let result = self.pointwise(mode, &operands);
        self.with_math(result, I32);
        self.with_type(result, I32)
    }

    fn compare(&mut self, mode: Pointwise, operands: [Tensor; 2]) -> Tensor {
        let result = self.pointwise(mode, &operands);
        self.with_math(result, Bool)
    }

    fn keep_where(&mut self, condition: Tensor, scores: Tensor) -> Tensor {
        let hidden = self.constant_like(scores, f64::NEG_INFINITY, F32);
        self.pointwise(Select, &[scores, hidden, condition])
    }
}

impl Attention {
    pub(super) fn each_length(&self) -> [Option<Tensor>; 2] {
        self.lengths.map_or([None; 2], |lengths| lengths.map(Some))
    }
}
