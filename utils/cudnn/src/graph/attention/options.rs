//! What attention may do besides softmax(q·kᵀ·scale)·v.

use super::change::ScoreChange;
use crate::graph::tensor::Tensor;

/// Which keys a query sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mask {
    /// All of them.
    #[default]
    None,
    /// Query i sees keys 0 to i.
    Causal,
    /// The same, counted from the ends: the last query sees every key.
    BottomRight,
}

/// Zeroes each weight with some probability, and scales up the rest.
#[derive(Debug, Clone, Copy)]
pub struct Dropout {
    /// From 0 to under 1.
    pub probability: f64,
    /// A seed and an offset, of one i64 each. The backward pass needs the forward pass's values.
    pub state: [Tensor; 2],
    /// Whether to give the mask that was drawn, for a test. It is as large as the scores.
    pub shows_mask: bool,
}

/// The options of attention on q (B, H, S, D) and k and v (B, KV heads, KV length, D).
/// v may have another D than q and k. If q is FP8, the graph gets the inputs [`crate::FP8_SCALES`], and
/// f32 outputs for choosing the next scales: `amax_s` and `amax_o`, or `amax_dp`, `amax_dq`, `amax_dk` and `amax_dv`.
///
/// With fewer KV heads than H, consecutive heads share one. A query that sees no key gives zeros,
/// but the results of a sequence of length 0 are left unwritten.
/// Lengths and page tables steer the kernel's addresses, and [`crate::Binding`] says how to bind them.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Attention {
    /// The scores' factor. The default is 1/√D.
    pub scale: Option<f32>,
    /// Makes each scaled score s into C·tanh(s/C), before anything else changes it.
    pub softcap: Option<f32>,
    /// Changes each score after that, and before the bias: see [`crate::GraphBuilder::score_change`].
    pub change: Option<ScoreChange>,
    /// For each head one more score, as f32 of (1, H, 1, 1), which joins the softmax and has no value.
    pub sinks: Option<Tensor>,
    /// Which keys a query sees.
    pub mask: Mask,
    /// A query sees only so many keys, ending on the mask's diagonal.
    pub window: Option<u32>,
    /// How many queries and keys each sequence has, as i32 tensors of (B, 1, 1, 1).
    pub lengths: Option<[Tensor; 2]>,
    /// Added to the scores. It is (B or 1, H or 1, S or 1, KV length).
    pub bias: Option<Tensor>,
    /// Whether the bias is one that is not learned, such as a mask, and so gets no gradient.
    pub bias_is_fixed: bool,
    /// ALiBi: each head's f32 slope, times the key's position less the query's, is added too.
    pub slopes: Option<Tensor>,
    /// Dropout of the weights.
    pub dropout: Option<Dropout>,
    /// For k and for v, the i32 numbers of each sequence's pages, as (B, 1, pages, 1). k and v are
    /// then (all pages, KV heads, page size, D). It needs `lengths`, and has no backward pass.
    pub pages: Option<[Tensor; 2]>,
    /// Where each sequence of a ragged o starts. It is needed only if v has another D than q.
    pub offsets_of_o: Option<Tensor>,
    /// Whether the forward pass gives the statistics that the backward pass needs.
    pub saves_statistics: bool,
    /// Whether the backward pass must be one that can repeat its bits.
    pub deterministic: bool,
}

impl Attention {
    /// The bias, if the backward pass gives its gradient.
    pub fn learned_bias(&self) -> Option<Tensor> {
        self.bias.filter(|_| !self.bias_is_fixed)
    }
}
