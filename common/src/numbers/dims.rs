//! Padded-dimension math: sizes after dilation and padding, and where an element lies in memory.
//!
//! Sizes are always listed as N, C, spatial sizes. A function that can overflow returns `None`.

use itertools::Itertools;
use rayon::prelude::*;

use super::dtype::DType;
pub use super::sequences::Sequences;
pub use super::tokens::Tokens;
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
    /// The first dimension last.
    Chwn,
}

crate::spelled!(Layout {
    Nchw: "nchw" "ncw" "ncdhw" "channels_first",
    Nhwc: "nhwc" "nwc" "nwh" "ndhwc" "channels_last",
    Nchw4: "nchw4",
    Nchw32: "nchw32",
    Chwn: "chwn",
});

impl Layout {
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
        match self {
            Layout::Nhwc if dims.len() > 1 => order[1..].rotate_left(1),
            Layout::Chwn if dims.len() > 1 => order.rotate_left(1),
            _ => {}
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
    pub const NONE: ChannelPadding = ChannelPadding { groups: 1, multiple: 1 };

    /// The channel count with padding.
    pub fn apply(self, channels: u64) -> Option<u64> {
        let per_group = channels.checked_div(self.groups)?;
        per_group.checked_next_multiple_of(self.multiple)?.checked_mul(self.groups)
    }
}

/// How one tensor lies in memory. The host keeps values in logical order: C order, unpadded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Storage {
    pub dtype: DType,
    pub layout: Layout,
    /// The logical sizes.
    pub dims: Vec<u64>,
    /// The sizes with padded channels.
    pub padded_dims: Vec<u64>,
    /// The group counts of dimensions 0 and 1.
    groups: [u64; 2],
    /// For attention's tensors, this says how they lie, and `layout` does not.
    pub sequences: Option<Sequences>,
    /// The same, for a stream of tokens.
    pub tokens: Option<Tokens>,
}

/// One of the first two dimensions, for converting between logical and padded positions.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    padded: usize,
    per_group: usize,
    padded_per_group: usize,
}

impl Axis {
    fn pad(self, at: usize) -> usize {
        if self.size == self.padded {
            return at;
        }
        at / self.per_group * self.padded_per_group + at % self.per_group
    }

    fn unpad(self, at: usize) -> Option<usize> {
        if self.size == self.padded {
            return Some(at);
        }
        let (group, within) = (at / self.padded_per_group, at % self.padded_per_group);
        (within < self.per_group).then_some(group * self.per_group + within)
    }
}

impl Storage {
    /// A tensor with no padded channels.
    pub fn new(dtype: DType, layout: Layout, dims: &[u64]) -> Storage {
        Storage {
            dtype,
            layout,
            dims: dims.to_vec(),
            padded_dims: dims.to_vec(),
            groups: [1, 1],
            sequences: None,
            tokens: None,
        }
    }

    pub fn of_sequences(self, sequences: Sequences) -> Storage {
        Storage { sequences: Some(sequences), ..self }
    }

    pub fn of_tokens(self, tokens: Tokens) -> Storage {
        Storage { tokens: Some(tokens), ..self }
    }

    /// Pads dimensions 0 and 1. A size that overflows saturates, and so fails every size limit.
    pub fn padded(mut self, padding: [ChannelPadding; 2]) -> Storage {
        for (axis, padding) in padding.into_iter().enumerate() {
            self.padded_dims[axis] = padding.apply(self.dims[axis]).unwrap_or(u64::MAX);
            self.groups[axis] = padding.groups;
        }
        self
    }

    /// The number of logical elements, saturating.
    pub fn elements(&self) -> u64 {
        element_count(&self.dims).unwrap_or(u64::MAX)
    }

    /// The size in memory, saturating.
    pub fn bytes(&self) -> u64 {
        let elements = element_count(&self.padded_dims).unwrap_or(u64::MAX);
        elements.saturating_mul(self.dtype.bytes() as u64)
    }

    /// Turns logical values into the bytes that a GPU reads. Padded channels are zero.
    pub fn pack(&self, values: &[f64]) -> Vec<u8> {
        let ([outer, channels], pixels, lanes) = self.geometry();
        let mut bytes = vec![0; self.bytes() as usize];
        if let Some(sequences) = &self.sequences {
            sequences.pack(self.dtype, &self.dims, values, &mut bytes);
            return bytes;
        }
        if let Some(tokens) = &self.tokens {
            tokens.pack(self.dtype, &self.dims, values, &mut bytes);
            return bytes;
        }
        let elements = bytes.par_chunks_exact_mut(self.dtype.bytes()).with_min_len(1 << 14);
        elements.enumerate().for_each(|(at, element)| {
            let (n, c, pixel) = if self.layout == Layout::Chwn {
                let rest = at / outer.padded;
                (at % outer.padded, rest / pixels, rest % pixels)
            } else {
                let (vector, blocks) = (at / lanes, channels.padded / lanes);
                let block = vector / pixels;
                (block / blocks, block % blocks * lanes + at % lanes, vector % pixels)
            };
            if let (Some(n), Some(c)) = (outer.unpad(n), channels.unpad(c)) {
                self.dtype.encode(values[(n * channels.size + c) * pixels + pixel], element);
            }
        });
        bytes
    }

    /// The inverse of [`Self::pack`].
    pub fn unpack(&self, bytes: &[u8]) -> Vec<f64> {
        let ([outer, channels], pixels, lanes) = self.geometry();
        let mut values = vec![0.0; self.elements() as usize];
        if let Some(sequences) = &self.sequences {
            sequences.unpack(self.dtype, &self.dims, bytes, &mut values);
            return values;
        }
        if let Some(tokens) = &self.tokens {
            tokens.unpack(self.dtype, &self.dims, bytes, &mut values);
            return values;
        }
        let planes = values.par_chunks_mut(pixels).with_min_len((1 << 14) / pixels + 1);
        planes.enumerate().for_each(|(plane, values)| {
            let (n, c) = (outer.pad(plane / channels.size), channels.pad(plane % channels.size));
            let (first, step) = match self.layout {
                Layout::Chwn => (c * pixels * outer.padded + n, outer.padded),
                _ => ((n * channels.padded + c - c % lanes) * pixels + c % lanes, lanes),
            };
            for (pixel, value) in values.iter_mut().enumerate() {
                *value = self.dtype.decode(&bytes[(first + pixel * step) * self.dtype.bytes()..]);
            }
        });
        values
    }

    /// Every layout but CHWN is `[N][C/lanes][pixels][lanes]`, with 1, 4, 32 or all C lanes.
    fn geometry(&self) -> ([Axis; 2], usize, usize) {
        let axes = [0, 1].map(|axis| {
            let size = |dims: &[u64]| dims.get(axis).map_or(1, |&size| size as usize);
            let (size, padded) = (size(&self.dims), size(&self.padded_dims));
            let groups = self.groups[axis] as usize;
            Axis { size, padded, per_group: size / groups, padded_per_group: padded / groups }
        });
        let pixels = self.dims.iter().skip(2).product::<u64>() as usize;
        let all_lanes = self.layout == Layout::Nhwc;
        (axes, pixels, if all_lanes { axes[1].padded } else { self.layout.lanes() as usize })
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
        assert_eq!(strides(Layout::Chwn), [1, 30, 10, 2]);
        assert_eq!(strides(Layout::Nchw4), [30, 15, 5, 1]);
    }

    #[test]
    fn packing_follows_the_strides_and_pads_each_group() {
        let dims = [2, 6, 3, 2];
        let values: Vec<f64> = (1..=72).map(f64::from).collect();
        for &layout in Layout::ALL {
            let lanes = layout.lanes();
            let padding = ChannelPadding { groups: 2, multiple: lanes.max(4) };
            let storage =
                Storage::new(DType::I8, layout, &dims).padded([ChannelPadding::NONE, padding]);
            let (bytes, strides) =
                (storage.pack(&values), layout.strides(&storage.padded_dims).unwrap());
            for (index, value) in values.iter().enumerate() {
                let at = coordinates(index as u64, &dims).unwrap();
                let c = at[1] / 3 * padding.multiple + at[1] % 3;
                let vector = at[0] * strides[0]
                    + c / lanes * strides[1]
                    + at[2] * strides[2]
                    + at[3] * strides[3];
                assert_eq!(
                    f64::from(bytes[(vector * lanes + c % lanes) as usize]),
                    *value,
                    "{layout}"
                );
            }
            assert_eq!(bytes.iter().filter(|&&byte| byte != 0).count(), 72);
            assert_eq!(storage.unpack(&bytes), values);
        }
    }
}
