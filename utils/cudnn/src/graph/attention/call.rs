//! One pass of attention, as its caller described it. It becomes cuDNN's operations only when the
//! graph is built, since the best ones depend on the version.

use std::ops::Range;

use super::fp8::Scales;
use super::options::{Attention, Dropout};
use crate::Version;
use crate::graph::tensor::Tensor;

/// Every cuDNN takes the operations that are chosen for this version.
pub(crate) const ANY_VERSION: Version = Version(0);

#[derive(Debug, Clone)]
pub(crate) struct Call {
    pub qkv: [Tensor; 3],
    /// o, its statistics and dO, if this is the backward pass.
    pub saved: Option<[Tensor; 3]>,
    pub options: Attention,
    pub scales: Scales,
    /// Its results' places in the graph's list of tensors. o comes first, or dq, dk and dv.
    pub results: Range<usize>,
    /// Whether cuDNN is given lengths though the caller has none, each of them the full one.
    pub states_full_lengths: bool,
}

impl Call {
    /// The same call with other tokens.
    pub fn map(&self, mut new: impl FnMut(Tensor) -> Tensor) -> Call {
        let mut call = self.clone();
        let Attention { lengths, bias, slopes, sinks, offsets_of_o, dropout, pages, .. } =
            &mut call.options;
        let state = dropout.iter_mut().map(|Dropout { state, .. }| state);
        let pairs = lengths.iter_mut().chain(pages).chain(state).flatten();
        let all = call.qkv.iter_mut().chain(call.saved.iter_mut().flatten()).chain(pairs);
        all.chain(bias)
            .chain(slopes)
            .chain(sinks)
            .chain(offsets_of_o)
            .chain(call.scales.0.iter_mut().flatten())
            .for_each(|tensor| *tensor = new(*tensor));
        call
    }

    pub fn operands(&self) -> Vec<Tensor> {
        let mut operands = Vec::new();
        self.map(|tensor| {
            operands.push(tensor);
            tensor
        });
        operands
    }

    pub fn has_lengths(&self) -> bool {
        self.options.lengths.is_some() || self.states_full_lengths
    }
}
