//! Describing the same memory without a batch on the first of three axes.

use itertools::Itertools;

use super::builder::GraphBuilder;
use crate::TensorSpec;

impl GraphBuilder {
    /// Folds the batch of a pointwise graph of three axes into its rows, or else its rows into its
    /// columns. Failing both, its tensors become images, if cuDNN can broadcast them as such.
    pub(crate) fn fold_batch(&mut self) {
        let specs = || self.tensors.iter().map(|tensor| &tensor.spec);
        let is_plain = specs()
            .all(|spec| spec.dims().len() == 3 && spec.lanes() == 1 && spec.validate("").is_ok());
        let Some(largest) = specs().rev().max_by_key(|spec| spec.elements()) else { return };
        // An index would count other positions afterwards.
        if !is_plain || self.inputs_of("GEN_INDEX", "").is_some() {
            return;
        }
        let folded = |axis: usize| -> Option<Vec<TensorSpec>> {
            let full = [axis, axis + 1]
                .map(|axis| specs().map(|spec| spec.dims()[axis]).fold(1, u64::max));
            specs().map(|spec| spec.merged(axis, full)).collect()
        };
        let as_images = || {
            let [c, h, n] =
                (0..3).sorted_by_key(|&axis| largest.strides()[axis]).collect_array()?;
            let is_taken = |spec: &TensorSpec| {
                spec.dims() == largest.dims() || spec.elements() == spec.dims()[c]
            };
            specs().map(|spec| is_taken(spec).then(|| spec.as_image([n, c, h]))).collect()
        };
        let specs = folded(0).or_else(|| folded(1)).or_else(as_images).unwrap_or_default();
        self.tensors.iter_mut().zip(specs).for_each(|(tensor, spec)| tensor.spec = spec);
    }
}
