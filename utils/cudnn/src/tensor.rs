use crate::error::require;
use crate::{DataType, Result};

/// The order of a packed tensor in memory. Dimensions are always given as N, C, spatial sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// NCHW, at any rank.
    ChannelsFirst,
    /// NHWC, at any rank.
    ChannelsLast,
    /// `[N][C/V][H][W][V]`, for int8 with V of 4 or 32. C must be a multiple of V.
    Vectors(u64),
}

/// The type, shape and strides of a tensor. It holds no data.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorSpec {
    dtype: DataType,
    dims: Vec<u64>,
    strides: Vec<u64>,
    layout: Layout,
    alignment: u64,
    reordered: bool,
}

impl TensorSpec {
    /// A packed tensor. Mistakes are reported when the graph is built.
    pub fn new(dtype: DataType, dims: &[u64], layout: Layout) -> Self {
        let (dims, strides) = (dims.to_vec(), Vec::new());
        let mut spec = TensorSpec { dtype, dims, strides, layout, alignment: 16, reordered: false };
        let mut order: Vec<usize> = (0..spec.dims.len()).collect();
        if layout == Layout::ChannelsLast && order.len() > 2 {
            order[1..].rotate_left(1);
        }
        let (sizes, mut stride) = (spec.described_dims(), 1u64);
        spec.strides = vec![0; order.len()];
        for &axis in order.iter().rev() {
            spec.strides[axis] = stride;
            stride = stride.saturating_mul(sizes[axis]);
        }
        spec
    }

    /// Replaces the packed strides. Tensors inferred from this one are still packed in its layout.
    pub fn with_strides(self, strides: &[u64]) -> Self {
        TensorSpec { strides: strides.to_vec(), ..self }
    }

    /// Promises another alignment than 16 bytes. A smaller one rules out the fastest engines.
    pub fn with_alignment(self, alignment: u64) -> Self {
        TensorSpec { alignment, ..self }
    }

    /// Marks a filter whose data went through [`crate::reorder_int8x32_filter`], or FP8 scales of blocks
    /// that lie in tiles of 128 by 4, as Blackwell's tensor cores read them.
    pub fn reordered(self) -> Self {
        TensorSpec { reordered: true, ..self }
    }

    /// The element type.
    pub fn dtype(&self) -> DataType {
        self.dtype
    }

    /// The sizes, counted in elements.
    pub fn dims(&self) -> &[u64] {
        &self.dims
    }

    /// The sizes as cuDNN is told them: in a vector layout, dimension 1 counts vectors.
    pub fn described_dims(&self) -> Vec<u64> {
        let per_axis = |axis| if axis == 1 { self.lanes().max(1) } else { 1 };
        self.dims.iter().enumerate().map(|(axis, size)| size / per_axis(axis)).collect()
    }

    /// The strides, counted in elements, or in vectors in a vector layout.
    pub fn strides(&self) -> &[u64] {
        &self.strides
    }

    /// The layout.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Elements in a vector: 1 outside vector layouts.
    pub fn lanes(&self) -> u64 {
        if let Layout::Vectors(lanes) = self.layout { lanes } else { 1 }
    }

    /// The alignment that its buffer must have.
    pub fn alignment(&self) -> u64 {
        self.alignment
    }

    /// Whether it was marked [`Self::reordered`].
    pub fn is_reordered(&self) -> bool {
        self.reordered
    }

    /// The size that its buffer must have, or `u64::MAX` if that overflows.
    pub fn bytes(&self) -> u64 {
        let axes = self.described_dims().into_iter().zip(&self.strides);
        let reach = axes.map(|(size, stride)| size.saturating_sub(1).saturating_mul(*stride));
        let span = reach.fold(1, u64::saturating_add);
        let bits = u128::from(span.saturating_mul(self.lanes())) * u128::from(self.dtype.bits());
        if span == u64::MAX { span } else { bits.div_ceil(8).try_into().unwrap_or(u64::MAX) }
    }

    /// The same memory with two axes exchanged. Both must exist.
    pub(crate) fn transposed(mut self, [a, b]: [usize; 2]) -> Self {
        self.dims.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    /// The same memory of three axes as (1, a, b), with `axis` and the next made one. Along those two
    /// it must be evenly spaced and of the `full` sizes, or else be broadcast along both.
    pub(crate) fn merged(&self, axis: usize, full: [u64; 2]) -> Option<Self> {
        let (mut dims, mut strides) = (self.dims.clone(), self.strides.clone());
        let sizes = [dims[axis], dims[axis + 1]];
        let (outer, inner) = (strides.remove(axis), strides[axis]);
        let is_even = sizes.contains(&1) || Some(outer) == inner.checked_mul(sizes[1]);
        strides[axis] = if sizes[0] > 1 && sizes[1] == 1 { outer } else { inner };
        dims.splice(axis..axis + 2, [sizes[0] * sizes[1]]);
        let whole = (dims[0] * strides[0]).max(dims[1] * strides[1]);
        let (dims, strides) = ([&[1], &dims[..]].concat(), [&[whole], &strides[..]].concat());
        let merged = TensorSpec { dims, strides, ..self.clone() };
        let is_exact = is_even && [full, [1, 1]].contains(&sizes);
        (is_exact && merged.validate("").is_ok()).then_some(merged)
    }

    /// The same memory as an image one pixel wide, whose N, C and H are these axes.
    pub(crate) fn as_image(&self, axes: [usize; 3]) -> Self {
        let [n, c, h] = axes.map(|axis| self.dims[axis]);
        let packed = TensorSpec::new(self.dtype, &[n, c, h, 1], Layout::ChannelsLast);
        let mut strides = packed.strides;
        // cuDNN tells a layout by all strides, so an axis of size 1 keeps the packed one.
        for (stride, axis) in strides.iter_mut().zip(axes).filter(|(_, axis)| self.dims[*axis] > 1)
        {
            *stride = self.strides[axis];
        }
        TensorSpec { dims: packed.dims, strides, ..self.clone() }
    }

    /// The number of elements, which strides may spread over more memory.
    pub fn elements(&self) -> u64 {
        self.dims.iter().copied().fold(1, u64::saturating_mul)
    }

    /// The same sizes and strides, with elements of another type.
    pub fn with_dtype(self, dtype: DataType) -> Self {
        TensorSpec { dtype, ..self }
    }

    pub(crate) fn validate(&self, name: &str) -> Result<()> {
        let TensorSpec { dims, strides, alignment, .. } = self;
        require!(
            self.dtype != DataType::FastF32ForF8,
            "{name} is FastF32ForF8, which only math can be"
        );
        require!((1..=8).contains(&dims.len()), "{name} has {} dimensions, not 1 to 8", dims.len());
        let fits = |size: &u64| (1..=i32::MAX as u64).contains(size);
        require!(dims.iter().all(fits), "{name} is {dims:?}: sizes run from 1 to {}", i32::MAX);
        require!(self.bytes() <= i64::MAX as u64, "{name} is {dims:?}: its size overflows 64 bits");
        let positive = strides.iter().all(|stride| (1..=i64::MAX as u64).contains(stride));
        require!(
            strides.len() == dims.len() && positive,
            "{name} is {dims:?} with strides {strides:?}: there must be one positive stride for each dimension"
        );
        require!(
            alignment.is_power_of_two() && (self.dtype.bytes()..=4096).contains(alignment),
            "{name} has alignment {alignment}, not a power of two from its element size to 4096"
        );
        if let Layout::Vectors(lanes) = self.layout {
            require!(
                [4, 32].contains(&lanes) && dims.get(1).is_some_and(|c| c % lanes == 0),
                "{name} is {dims:?} in vectors of {lanes}: they hold 4 or 32 channels and must be full"
            );
        }
        let is_scale = matches!(self.dtype, DataType::F8E4M3 | DataType::F8E8M0);
        require!(
            !self.reordered || self.lanes() == 32 || is_scale,
            "{name} is reordered but not int8x32"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_strides_follow_the_layout() {
        let spec = |layout| TensorSpec::new(DataType::I8, &[2, 8, 3, 5], layout);
        assert_eq!(spec(Layout::ChannelsFirst).strides(), [120, 15, 5, 1]);
        assert_eq!(spec(Layout::ChannelsLast).strides(), [120, 1, 40, 8]);
        assert_eq!(spec(Layout::Vectors(4)).strides(), [30, 15, 5, 1]);
        assert_eq!(spec(Layout::Vectors(4)).described_dims(), [2, 2, 3, 5]);
        assert_eq!(spec(Layout::Vectors(4)).bytes(), 240);
    }

    #[test]
    fn types_under_a_byte_are_packed() {
        let bytes = |dtype| TensorSpec::new(dtype, &[3, 3], Layout::ChannelsFirst).bytes();
        assert_eq!([DataType::I4, DataType::F4E2M1, DataType::I64].map(bytes), [5, 5, 72]);
    }

    #[test]
    fn a_strided_tensor_needs_its_whole_span() {
        let spec = TensorSpec::new(DataType::F32, &[2, 3], Layout::ChannelsFirst);
        assert_eq!(spec.with_strides(&[10, 2]).bytes(), 15 * 4);
    }
}
