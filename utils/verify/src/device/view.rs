//! A tensor as the kernels are told of it.

use std::ops::Range;

use cudnn::DataType::*;
use cudnn::{Layout, Result, TensorSpec};
use gpu::Buffer;

const AXES: usize = 8;

/// Its buffer holds all that its `spec` reaches, in a type that holds numbers.
#[derive(Clone)]
pub struct View {
    pub buffer: Buffer,
    pub spec: TensorSpec,
}

impl View {
    /// The fields of a view that is not in use.
    pub const NONE: [u64; 2 + 2 * AXES] = [0; 2 + 2 * AXES];

    /// The fields of the kernels' `View`.
    pub fn fields(&self) -> Vec<u64> {
        let dtype = if self.spec.dtype() == ByteBool { U8 } else { self.spec.dtype() };
        let element = [F64, F32, F16, Bf16, F8E4M3, F8E5M2, I8, U8, I32, U32]
            .iter()
            .take_while(|&&known| known != dtype)
            .count();
        let size = |axis: usize| self.spec.dims().get(axis).copied().unwrap_or(1);
        let stride = |axis: usize| if size(axis) == 1 { 0 } else { self.spec.strides()[axis] };
        [self.buffer.address(), element as u64]
            .into_iter()
            .chain((0..AXES).map(size))
            .chain((0..AXES).map(stride))
            .collect()
    }

    /// A range of one axis.
    pub fn part(&self, axis: usize, range: &Range<u64>) -> Result<View> {
        let (mut dims, strides) = (self.spec.dims().to_vec(), self.spec.strides());
        dims[axis] = range.end - range.start;
        let start = (range.start * strides[axis] * self.spec.dtype().bytes()) as usize;
        Ok(View {
            buffer: self.buffer.slice(start..self.buffer.len())?,
            ..self.with(&dims, strides)
        })
    }

    /// With the last two of its four axes swapped.
    pub fn transposed(&self) -> View {
        let swapped = |list: &[u64]| [0, 1, 3, 2].map(|axis| list[axis]);
        self.with(&swapped(self.spec.dims()), &swapped(self.spec.strides()))
    }

    fn with(&self, dims: &[u64], strides: &[u64]) -> View {
        let spec = TensorSpec::new(self.spec.dtype(), dims, Layout::ChannelsFirst);
        View { buffer: self.buffer.clone(), spec: spec.with_strides(strides) }
    }

    /// Whether a kernel that keeps to its sizes and strides stays inside its buffer.
    pub fn is_whole(&self) -> bool {
        self.spec.lanes() == 1
            && self.spec.dtype().holds_numbers()
            && self.spec.bytes() <= self.buffer.len() as u64
    }
}
