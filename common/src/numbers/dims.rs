//! Padded-dimension math: sizes after dilation and padding, and where an element lies in memory.
//!
//! Sizes are always listed as N, C, spatial sizes. A function that can overflow returns `None`.

use cudnn::TensorSpec;
use itertools::Itertools;

use super::dtype::DType;
use crate::Invalid;

/// Sizes as the flags take them.
pub fn commas(sizes: &[u64]) -> String {
    sizes.iter().join(",")
}

/// Whole numbers separated by commas or `x`.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Sizes(pub Vec<u64>);

impl std::fmt::Display for Sizes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&commas(&self.0))
    }
}

impl std::str::FromStr for Sizes {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let size = |part: &str| {
            part.trim().parse().map_err(|_| {
                Invalid(format!("{part:?} is not a size; expected whole numbers like 8,32,28,28"))
            })
        };
        text.split([',', 'x', 'X', '×']).map(size).collect::<Result<_, _>>().map(Sizes)
    }
}

/// The span of a filter whose taps are `dilation` apart.
pub fn dilated_size(filter: u64, dilation: u64) -> Option<u64> {
    filter.checked_sub(1)?.checked_mul(dilation)?.checked_add(1)
}

/// The size of an image with its padding.
pub fn padded_size(image: u64, before: u64, after: u64) -> Option<u64> {
    image.checked_add(before)?.checked_add(after)
}

/// How often a dilated filter fits into a padded image. `None` if it never does.
pub fn output_size(padded: u64, dilated: u64, stride: u64) -> Option<u64> {
    padded.checked_sub(dilated)?.checked_div(stride)?.checked_add(1)
}

/// The number of elements.
pub fn element_count(dims: &[u64]) -> Option<u64> {
    dims.iter().try_fold(1u64, |count, &size| count.checked_mul(size))
}

/// The position of `coordinates` in C order. `None` if they lie outside `dims`.
pub fn linear_index(coordinates: &[u64], dims: &[u64]) -> Option<u64> {
    let start = (coordinates.len() == dims.len()).then_some(0u64)?;
    coordinates.iter().zip(dims).try_fold(start, |index, (&at, &size)| {
        index.checked_mul(size)?.checked_add(at).filter(|_| at < size)
    })
}

/// The inverse of [`linear_index`].
pub fn coordinates(mut index: u64, dims: &[u64]) -> Option<Vec<u64>> {
    let mut coordinates = vec![0; dims.len()];
    for (at, &size) in coordinates.iter_mut().zip(dims).rev() {
        (*at, index) = (index.checked_rem(size)?, index / size);
    }
    (index == 0).then_some(coordinates)
}

/// The order of a packed tensor in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Channels first, at any rank.
    Nchw,
    /// Channels last, at any rank.
    Nhwc,
    /// `[N][C/4][H][W][4]`
    Nchw4,
    /// `[N][C/32][H][W][32]`
    Nchw32,
}

crate::spelled!(Layout {
    Nchw: "nchw" "ncw" "ncdhw" "channels_first",
    Nhwc: "nhwc" "nwc" "nwh" "ndhwc" "channels_last",
    Nchw4: "nchw4",
    Nchw32: "nchw32",
});

impl Layout {
    /// A packed tensor in this layout.
    pub fn spec(self, dtype: DType, dims: &[u64]) -> TensorSpec {
        let layout = match self {
            Layout::Nchw => cudnn::Layout::ChannelsFirst,
            Layout::Nhwc => cudnn::Layout::ChannelsLast,
            Layout::Nchw4 | Layout::Nchw32 => cudnn::Layout::Vectors(self.lanes()),
        };
        TensorSpec::new(dtype.into(), dims, layout)
    }

    /// The channels in one vector.
    pub fn lanes(self) -> u64 {
        match self {
            Layout::Nchw4 => 4,
            Layout::Nchw32 => 32,
            _ => 1,
        }
    }

    /// The strides of a packed tensor. In a vector layout they count vectors, as does dimension 1.
    pub fn strides(self, dims: &[u64]) -> Option<Vec<u64>> {
        let mut order: Vec<usize> = (0..dims.len()).collect();
        if self == Layout::Nhwc && dims.len() > 1 {
            order[1..].rotate_left(1);
        }
        let (mut strides, mut stride) = (vec![0; dims.len()], 1u64);
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            let size = if axis == 1 { dims[1].div_ceil(self.lanes()) } else { dims[axis] };
            stride = stride.checked_mul(size)?;
        }
        Some(strides)
    }
}

/// Zero channels added to one dimension, so that each group holds a multiple of some number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ChannelPadding {
    pub groups: u64,
    pub multiple: u64,
}

impl ChannelPadding {
    /// The channel count with padding.
    pub fn apply(self, channels: u64) -> Option<u64> {
        let per_group = channels.checked_div(self.groups)?;
        per_group.checked_next_multiple_of(self.multiple)?.checked_mul(self.groups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_checked() {
        assert_eq!(dilated_size(3, 2), Some(5));
        assert_eq!(output_size(padded_size(28, 1, 0).unwrap(), 3, 2), Some(14));
        assert_eq!(dilated_size(0, 1).or(dilated_size(u64::MAX, 2)), None);
        assert_eq!(output_size(2, 3, 1).or(output_size(3, 3, 0)), None);
        assert_eq!(padded_size(u64::MAX, 1, 0).or(element_count(&[1 << 32, 1 << 32])), None);
        assert_eq!(Layout::Nchw.strides(&[1 << 32, 1 << 32, 2]), None);
    }

    #[test]
    fn indices_convert_past_32_bits() {
        let dims = [3, 514, 2048, 2048];
        assert_eq!(linear_index(&[2, 513, 2047, 2046], &dims), Some(6_467_616_766));
        assert_eq!(coordinates(6_467_616_766, &dims).unwrap(), [2, 513, 2047, 2046]);
        assert_eq!(linear_index(&[0, 514, 0, 0], &dims), None);
        assert_eq!(coordinates(6_467_616_768, &dims), None);
    }

    #[test]
    fn strides_of_each_layout() {
        let strides = |layout: Layout| layout.strides(&[2, 8, 3, 5]).unwrap();
        assert_eq!(strides(Layout::Nchw), [120, 15, 5, 1]);
        assert_eq!(strides(Layout::Nhwc), [120, 1, 40, 8]);
        assert_eq!(strides(Layout::Nchw4), [30, 15, 5, 1]);
    }
}
