//! How a tensor of (B, H, S, D) lies in memory, when its sequences may differ in length.

use itertools::iproduct;
use rayon::prelude::*;

use super::dtype::DType;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sequences {
    /// Whether the heads of one position lie together: BSHD, and not BHSD.
    pub heads_last: bool,
    /// The rows of each sequence that hold anything. The others read as zeros.
    pub lengths: Option<Vec<u64>>,
    /// Whether each sequence starts where the one before it ends.
    pub is_ragged: bool,
}

impl Sequences {
    /// Where each row of D elements starts in memory, in logical order.
    pub fn row_starts(&self, dims: &[u64]) -> Vec<Option<usize>> {
        let [batch, heads, longest, size] = [0, 1, 2, 3].map(|axis| dims[axis] as usize);
        let (mut starts, mut first) = (Vec::new(), 0);
        for sequence in 0..batch {
            let length =
                self.lengths.as_ref().map_or(longest, |lengths| lengths[sequence] as usize);
            let room = if self.is_ragged { length } else { longest };
            starts.extend(iproduct!(0..heads, 0..longest).map(|(head, at)| {
                let row = if self.heads_last { at * heads + head } else { head * room + at };
                (at < length).then_some((first + row) * size)
            }));
            first += heads * room;
        }
        starts
    }

    pub(super) fn pack(&self, dtype: DType, dims: &[u64], values: &[f64], bytes: &mut [u8]) {
        let size = dims[3] as usize;
        let mut sources = vec![&[][..]; values.len() / size];
        for (row, start) in values.chunks(size).zip(self.row_starts(dims)) {
            start.into_iter().for_each(|start| sources[start / size] = row);
        }
        bytes.par_chunks_mut(size * dtype.bytes()).zip(sources).for_each(|(bytes, row)| {
            row.iter()
                .zip(bytes.chunks_mut(dtype.bytes()))
                .for_each(|(&value, to)| dtype.encode(value, to));
        });
    }

    pub(super) fn unpack(&self, dtype: DType, dims: &[u64], bytes: &[u8], values: &mut [f64]) {
        values.par_chunks_mut(dims[3] as usize).zip(self.row_starts(dims)).for_each(
            |(row, start)| {
                let stored = start.map_or(&[][..], |start| &bytes[start * dtype.bytes()..]);
                row.iter_mut()
                    .zip(stored.chunks(dtype.bytes()))
                    .for_each(|(to, bytes)| *to = dtype.decode(bytes));
            },
        );
    }
}
