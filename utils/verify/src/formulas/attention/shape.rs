//! The sizes of attention, and which keys each query sees.

use std::ops::Range;

use cudnn::{Attention, Mask, Step};

use super::change::Change;
use crate::formulas::formula::input;

/// Where each input is in a step of attention.
#[allow(missing_docs)]
pub mod ports {
    pub const Q: usize = 0;
    pub const K: usize = 1;
    pub const V: usize = 2;
    /// Those of the queries, and then those of the keys.
    pub const LENGTHS: usize = 3;
    pub const BIAS: usize = 5;
    pub const SLOPES: usize = 6;
    pub const SEED: usize = 7;
    pub const OFFSET: usize = 8;
    /// The table of k, and then that of v.
    pub const PAGES: usize = 9;
    pub const SINKS: usize = 11;
    /// The first of FP8's.
    pub const SCALES: usize = 12;
    pub const O: usize = SCALES + cudnn::FP8_SCALES.len();
    pub const STATISTICS: usize = O + 1;
    pub const D_O: usize = O + 2;
    /// The forward pass's mask, which a backward step is given besides its own inputs.
    pub const KEPT: usize = O + 3;
}

#[derive(Clone)]
pub struct Shape {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub scale: f64,
    pub change: Change,
    pub dropout: f64,
    pub is_backward: bool,
    /// How many queries and keys each sequence has, if they differ.
    pub lengths: Option<Vec<[usize; 2]>>,
    mask: Mask,
    window: Option<u32>,
}

impl Shape {
    pub fn new(step: &Step, options: &Attention) -> Shape {
        let size = |port: usize, axis: usize| {
            step.inputs[port].as_ref().map_or(1, |tensor| tensor.spec.dims()[axis] as usize)
        };
        Shape {
            batch: size(ports::Q, 0),
            heads: size(ports::Q, 1),
            kv_heads: size(ports::K, 1),
            queries: size(ports::Q, 2),
            keys: size(ports::K, 2) * size(ports::PAGES, 2).min(size(ports::PAGES + 1, 2)),
            scale: options
                .scale
                .map_or((input(step, ports::Q).spec.dims()[3] as f64).powf(-0.5), f64::from),
            change: Change::new(options.softcap, &step.change),
            dropout: options.dropout.map_or(0.0, |dropout| dropout.probability),
            is_backward: step.inputs.len() > ports::O,
            lengths: None,
            mask: options.mask,
            window: options.window,
        }
    }

    pub fn lengths_of(&self, sequence: usize) -> [usize; 2] {
        self.lengths.as_ref().map_or([self.queries, self.keys], |lengths| lengths[sequence])
    }

    /// cuDNN writes zeros past a sequence's end, and nothing at all for an empty one.
    pub fn is_empty(&self, sequence: usize) -> bool {
        self.lengths_of(sequence).contains(&0)
    }

    /// The keys that a query sees.
    pub fn visible(&self, sequence: usize, query: usize) -> Range<usize> {
        let ([queries, keys], query) =
            (self.lengths_of(sequence).map(|length| length as i64), query as i64);
        let (own, end) = match self.mask {
            Mask::None => (query, keys),
            Mask::Causal => (query, keys.min(query + 1)),
            Mask::BottomRight => (query + keys - queries, query + keys - queries + 1),
        };
        let start = self.window.map_or(0, |window| own + 1 - i64::from(window)).max(0);
        if query < queries && start < end { start as usize..end as usize } else { 0..0 }
    }

    /// The queries of a sequence that see a key.
    pub fn seeing(&self, sequence: usize) -> Vec<usize> {
        (0..self.queries).filter(|&query| !self.visible(sequence, query).is_empty()).collect()
    }

    /// Of those that a mask leaves in play, since the others neither give nor get a gradient.
    pub fn queries_per_key(&self) -> f64 {
        let unpadded = Shape { lengths: None, ..self.clone() };
        let seeing = unpadded.seeing(0);
        let ends = seeing.first().zip(seeing.last());
        let keys = ends.map_or(1, |(&first, &last)| {
            unpadded.visible(0, last).end - unpadded.visible(0, first).start
        });
        (self.heads / self.kv_heads * seeing.len()) as f64 / keys as f64
    }
}
