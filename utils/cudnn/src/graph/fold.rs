//! Describing the same memory with a batch of one.

use super::builder::GraphBuilder;
use crate::TensorSpec;

impl GraphBuilder {
    /// Folds the batch of a pointwise graph of three axes into its rows, or else its rows into its
    /// columns. The graph stays as it is where neither computes the same.
    pub(crate) fn fold_batch(&mut self) {
        let folded = |axis: usize| -> Option<Vec<TensorSpec>> {
            let specs = || self.tensors.iter().map(|tensor| &tensor.spec);
            let size =
                |axis: usize| specs().filter_map(|spec| spec.dims().get(axis)).max().copied();
            let full = [size(axis)?, size(axis + 1)?];
            specs().map(|spec| spec.merged(axis, full)).collect()
        };
        let counts_positions = self.inputs_of("GEN_INDEX", "").is_some();
        let specs = folded(0).or_else(|| folded(1)).filter(|_| !counts_positions);
        for (tensor, spec) in self.tensors.iter_mut().zip(specs.unwrap_or_default()) {
            tensor.spec = spec;
        }
    }
}
