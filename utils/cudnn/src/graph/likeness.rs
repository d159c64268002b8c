//! How a tensor lies in memory, beyond its sizes: ragged, transposed, or like another.

use itertools::Itertools;

use super::builder::GraphBuilder;
use super::tensor::{Tensor, TensorInfo, TensorRole};
use crate::error::require;
use crate::{DataType, TensorSpec};

impl GraphBuilder {
    /// Adds an input whose batch entries have uneven lengths, and lie one straight after another.
    ///
    /// `offsets` is an i32 input of (B + 1, 1, 1, 1), which counts the elements before each entry.
    /// `spec` has the longest length. Where the offsets and lengths are bound as values, the buffer
    /// need hold only the tokens that there are. Results of
    /// [`Self::attention`] are ragged like their inputs.
    pub fn ragged(&mut self, name: &str, spec: TensorSpec, offsets: Tensor) -> Tensor {
        let found = self.test_offsets(name, spec.dims(), offsets);
        let (tensor, offsets) = (self.tensor(name, spec), self.keep_mistake(found));
        self.tensors[tensor.place()].offsets = offsets;
        tensor
    }

    /// The place of the offsets, if they suit a tensor of these sizes.
    pub(super) fn test_offsets(
        &self,
        name: &str,
        dims: &[u64],
        offsets: Tensor,
    ) -> crate::Result<usize> {
        self.index(offsets).and_then(|index| {
            let TensorInfo { name: theirs, spec: given, role, .. } = &self.tensors[index];
            let entries = dims.first().map_or(0, |batch| batch.saturating_add(1));
            require!(
                *role == TensorRole::Input
                    && matches!(given.dtype(), DataType::I32 | DataType::I64)
                    && given.dims().first() == Some(&entries)
                    && given.bytes() == entries * given.dtype().bytes(),
                "{theirs} must be a packed integer input of {entries} offsets, for {name}"
            );
            Ok(index)
        })
    }

    pub(super) fn is_ragged(&self, tensor: Tensor) -> bool {
        self.index(tensor).is_ok_and(|index| self.tensors[index].is_ragged())
    }

    /// What the graph knows of a tensor now. After a mistake it is some other tensor.
    pub(super) fn model_of(&mut self, tensor: Tensor) -> TensorInfo {
        let found = self.index(tensor);
        let index = self.keep_mistake(found);
        let index = index.unwrap_or_else(|| self.constant(0.0, 4, DataType::F32).place());
        self.tensors[index].clone()
    }

    /// Tells cuDNN of an input with its last two axes exchanged, as attention's pattern wants k.
    pub(super) fn describe_transposed(&mut self, input: Tensor) -> Tensor {
        let changed = self.index(input).and_then(|index| {
            let is_read = self.is_read(index);
            let TensorInfo { name, spec, role, .. } = &mut self.tensors[index];
            require!(*role == TensorRole::Input && !is_read, "{name} must be an input of its own");
            require!(spec.dims().len() == 4 && spec.strides().len() == 4, "{name} needs four axes");
            *spec = spec.clone().transposed([2, 3]);
            Ok(())
        });
        self.keep_mistake(changed);
        input
    }

    pub(super) fn typed_like(&mut self, result: Tensor, other: Tensor) -> Tensor {
        let dtype = self.model_of(other).spec.dtype();
        self.with_type(result, dtype)
    }

    pub(super) fn copy_raggedness(&mut self, result: Tensor, other: Tensor) {
        let offsets = self.model_of(other).offsets;
        self.change_result(result, |tensor| {
            tensor.offsets = offsets;
            Ok(())
        });
    }

    pub(super) fn laid_out_like(&mut self, result: Tensor, other: Tensor) -> Tensor {
        let model = self.model_of(other);
        self.laid_out_as(result, &model)
    }

    /// Packs a result with its axes in the model's order, and gives it the model's type and offsets.
    pub(super) fn laid_out_as(&mut self, result: Tensor, model: &TensorInfo) -> Tensor {
        self.with_type(result, model.spec.dtype());
        self.change_result(result, |tensor| {
            let (dims, order) = (tensor.spec.dims(), model.spec.strides());
            require!(
                dims.len() == order.len(),
                "{} and {} differ in rank",
                tensor.name,
                model.name
            );
            let (mut strides, mut stride) = (vec![1; dims.len()], 1u64);
            // An axis of size 1 has the stride of the next larger one, and lies inside that.
            let place = |&axis: &usize| (order[axis], model.spec.dims()[axis] > 1);
            for axis in (0..dims.len()).rev().sorted_by_key(place) {
                (strides[axis], stride) = (stride, stride.saturating_mul(dims[axis]));
            }
            (tensor.spec, tensor.offsets) =
                (tensor.spec.clone().with_strides(&strides), model.offsets);
            Ok(())
        })
    }
}
