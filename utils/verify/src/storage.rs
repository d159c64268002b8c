//! A tensor in device memory, and as its user sees it.

use std::ops::Range;
use std::sync::Arc;

use cudnn::{DataType, TensorSpec};
use itertools::iproduct;

use crate::layout;

/// Compiles a loop apart for each usual type, so that no element pays for asking which it is.
macro_rules! with_known_type {
    ($given:expr, $dtype:ident => $body:block) => {
        with_known_type!($given, $dtype => $body, F64 F32 F16 Bf16)
    };
    ($given:expr, $dtype:ident => $body:block, $($usual:ident)+) => {
        match $given {
            $(DataType::$usual => { let $dtype = || DataType::$usual; $body })+
            other => { let $dtype = || other; $body }
        }
    };
}

/// Some elements of a tensor's memory, and the element at which they really start.
pub type Moved = (Range<usize>, usize);

/// How a tensor's values, which the host keeps in logical order, become the bytes that a GPU reads.
#[derive(Clone)]
pub struct Storage {
    /// Its memory. A graph may describe the same memory in another shape.
    pub spec: TensorSpec,
    /// Its logical sizes. They leave out padded channels.
    pub dims: Vec<u64>,
    /// The groups along axes 0 and 1, each of which is padded at its end.
    groups: [u64; 2],
    moves: Option<Arc<dyn Fn() -> Vec<Moved> + Send + Sync>>,
}

impl From<TensorSpec> for Storage {
    fn from(spec: TensorSpec) -> Storage {
        let plain =
            Storage { dims: spec.dims().into(), spec: spec.clone(), groups: [1; 2], moves: None };
        if spec.is_reordered() && spec.lanes() == 1 {
            plain.moved(move || tiled(&spec))
        } else {
            plain
        }
    }
}

/// Where Blackwell wants each scale of a block. A row of them runs along K. They lie in tiles of
/// 128 rows by 4, and in a tile the rows that are 32 apart lie together.
fn tiled(spec: &TensorSpec) -> Vec<Moved> {
    let along = spec
        .dims()
        .iter()
        .zip(spec.strides())
        .filter(|(_, stride)| **stride == 1)
        .map(|(size, _)| *size);
    let (width, count) = (along.max().unwrap_or(1) as usize, spec.elements() as usize);
    let place = |at: usize| {
        let (row, column) = (at / width, at % width);
        512 * (row / 128 * width / 4 + column / 4) + row % 32 * 16 + row % 128 / 32 * 4 + column % 4
    };
    let is_whole = width.is_multiple_of(4) && count.is_multiple_of(128 * width);
    (0..count).map(|at| (at..at + 1, if is_whole { place(at) } else { at })).collect()
}

impl Storage {
    /// Only `dims` of it are real. The other channels of each group hold zeros.
    pub fn padded_from(self, dims: &[u64], groups: [u64; 2]) -> Storage {
        Storage { dims: dims.into(), groups, ..self }
    }

    /// Only these parts of it exist, and they lie elsewhere, as the sequences of a ragged tensor do.
    pub fn moved(self, moves: impl Fn() -> Vec<Moved> + Send + Sync + 'static) -> Storage {
        Storage { moves: Some(Arc::new(moves)), ..self }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DataType {
        self.spec.dtype()
    }

    /// The number of logical elements.
    pub fn elements(&self) -> u64 {
        self.dims.iter().copied().fold(1, u64::saturating_mul)
    }

    /// Whether its sizes and strides say all, and leave no gaps.
    pub(crate) fn is_plain(&self) -> bool {
        self.moves.is_none()
            && self.spec.lanes() == 1
            && self.dtype().holds_numbers()
            && layout::span(&self.spec) as u64 == self.elements()
    }

    /// Logical values as the bytes that a GPU reads.
    pub fn pack(&self, values: &Arc<Vec<f64>>) -> Vec<u8> {
        fn fill<const N: usize>(spec: &TensorSpec, values: &[f64], bytes: &mut [u8]) {
            let memory = bytes.as_chunks_mut::<N>().0;
            with_known_type!(spec.dtype(), dtype => {
                layout::scatter(spec, values, memory, |value, to| dtype().encode(value, to))
            })
        }
        let (is_halved, size) = (self.dtype().bits() == 4, self.dtype().bytes());
        let mut bytes = vec![0; self.spec.bytes() as usize * (1 + usize::from(is_halved))];
        [fill::<1>, fill::<2>, fill::<4>, fill::<8>][size.ilog2() as usize](
            &self.spec,
            &self.pad(values),
            &mut bytes,
        );
        if is_halved {
            return bytes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect();
        }
        self.rearrange(bytes, size as usize, |[described, real]| [described, real])
    }

    /// The inverse of [`Self::pack`].
    pub fn unpack(&self, bytes: Vec<u8>) -> Arc<Vec<f64>> {
        fn read<const N: usize>(spec: &TensorSpec, bytes: &[u8]) -> Vec<f64> {
            with_known_type!(spec.dtype(), dtype => {
                layout::gather(spec, bytes.as_chunks::<N>().0, |from| dtype().decode(from))
            })
        }
        let size = self.dtype().bytes();
        let halves = || bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect();
        let bytes = if self.dtype().bits() == 4 { halves() } else { bytes };
        let bytes = self.rearrange(bytes, size as usize, |[described, real]| [real, described]);
        self.crop(
            [read::<1>, read::<2>, read::<4>, read::<8>][size.ilog2() as usize](&self.spec, &bytes)
                .into(),
        )
    }

    /// The values with zeros for the parts that do not exist.
    pub fn existing(&self, values: Arc<Vec<f64>>) -> Arc<Vec<f64>> {
        if self.moves.is_none() {
            return values;
        }
        let mut memory = vec![0.0; layout::span(&self.spec)];
        layout::scatter(&self.spec, &self.pad(&values), &mut memory, |value, to| *to = value);
        let memory = self.rearrange(memory, 1, |[described, _]| [described; 2]);
        self.crop(layout::gather(&self.spec, &memory, |value| *value).into())
    }

    /// `direction` picks where each part comes from and goes to, among its described and its real start.
    fn rearrange<T: Copy + Default>(
        &self,
        from: Vec<T>,
        size: usize,
        direction: fn([usize; 2]) -> [usize; 2],
    ) -> Vec<T> {
        let Some(moves) = &self.moves else { return from };
        let mut to = vec![T::default(); from.len()];
        for (part, real) in moves() {
            let ([source, target], length) = (direction([part.start, real]), part.len() * size);
            to[target * size..][..length].copy_from_slice(&from[source * size..][..length]);
        }
        to
    }

    /// With zeros for the padded channels.
    pub(crate) fn pad(&self, values: &Arc<Vec<f64>>) -> Arc<Vec<f64>> {
        if self.dims == self.spec.dims() {
            return values.clone();
        }
        let (mut padded, mut rest) = (vec![0.0; self.spec.elements() as usize], &values[..]);
        for plane in self.planes() {
            let (first, others) = rest.split_at(plane.len());
            padded[plane].copy_from_slice(first);
            rest = others;
        }
        padded.into()
    }

    /// The inverse of [`Self::pad`].
    pub(crate) fn crop(&self, padded: Arc<Vec<f64>>) -> Arc<Vec<f64>> {
        match self.dims == self.spec.dims() {
            true => padded,
            false => Arc::new(self.planes().flat_map(|plane| &padded[plane]).copied().collect()),
        }
    }

    /// Where each real channel is among the padded ones.
    fn planes(&self) -> impl Iterator<Item = Range<usize>> {
        let (full, pixels) = (self.spec.dims(), self.dims[2..].iter().product::<u64>());
        let [outer, inner] = [0, 1].map(|axis| {
            let [real, padded] = [self.dims[axis], full[axis]].map(|size| size / self.groups[axis]);
            (0..self.dims[axis]).map(move |at| at / real * padded + at % real)
        });
        let starts =
            iproduct!(outer, inner).map(move |(n, c)| ((n * full[1] + c) * pixels) as usize);
        starts.map(move |start| start..start + pixels as usize)
    }
}

#[cfg(test)]
mod tests {
    use cudnn::Layout;

    use super::*;

    fn assert_packs(storage: Storage, bytes: &[u8]) {
        let values = Arc::new((1..=storage.elements()).map(|value| value as f64).collect());
        assert_eq!(storage.pack(&values), bytes);
        assert_eq!(storage.unpack(bytes.into()), storage.existing(values));
    }

    #[test]
    fn packing_follows_the_strides_and_pads_each_group() {
        let of = |dims: &[u64], layout| Storage::from(TensorSpec::new(DataType::I8, dims, layout));
        assert_packs(of(&[1, 2, 3], Layout::ChannelsLast), &[1, 4, 2, 5, 3, 6]);
        assert_packs(
            of(&[2, 2], Layout::ChannelsFirst).spec.with_strides(&[1, 3]).into(),
            &[1, 3, 0, 2, 4],
        );
        let vectors = of(&[1, 8, 2], Layout::Vectors(4)).padded_from(&[1, 4, 2], [1, 2]);
        assert_packs(vectors, &[1, 3, 0, 0, 2, 4, 0, 0, 5, 7, 0, 0, 6, 8, 0, 0]);
        assert_packs(
            TensorSpec::new(DataType::I4, &[1, 4], Layout::ChannelsFirst).into(),
            &[0x21, 0x43],
        );
        let ragged = of(&[2, 3], Layout::ChannelsFirst).moved(|| vec![(0..1, 0), (3..5, 1)]);
        assert_packs(ragged, &[1, 4, 5, 0, 0, 0]);
    }
}
