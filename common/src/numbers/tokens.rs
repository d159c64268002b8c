//! How a tensor of (sequences, channels, time) lies in a server's memory: one row for each token.

use itertools::iproduct;
use rayon::prelude::*;

use super::dtype::DType;

/// First all the prompts, packed. Then each decode step, with one row for every sequence.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tokens {
    pub prompts: Vec<u64>,
    pub steps: u64,
}

impl Tokens {
    /// The sequence and the time of each row.
    pub fn rows(&self) -> Vec<(usize, usize)> {
        let prompts = self.prompts.iter().map(|&length| length as usize).enumerate();
        let decoded = iproduct!(0..self.steps as usize, prompts.clone())
            .map(|(step, (sequence, length))| (sequence, length + step));
        prompts
            .flat_map(|(sequence, length)| (0..length).map(move |t| (sequence, t)))
            .chain(decoded)
            .collect()
    }

    pub(super) fn pack(&self, dtype: DType, dims: &[u64], values: &[f64], bytes: &mut [u8]) {
        let (dim, time) = (dims[1] as usize, dims[2] as usize);
        bytes.par_chunks_mut(dim * dtype.bytes()).zip(self.rows()).for_each(
            |(row, (sequence, t))| {
                for (channel, to) in row.chunks_mut(dtype.bytes()).enumerate() {
                    dtype.encode(values[(sequence * dim + channel) * time + t], to);
                }
            },
        );
    }

    /// What lies past a sequence's end is left as it is.
    pub(super) fn unpack(&self, dtype: DType, dims: &[u64], bytes: &[u8], values: &mut [f64]) {
        let (dim, time, mut rows) =
            (dims[1] as usize, dims[2] as usize, vec![Vec::new(); dims[0] as usize]);
        self.rows()
            .into_iter()
            .enumerate()
            .for_each(|(row, (sequence, _))| rows[sequence].push(row));
        values.par_chunks_mut(time).enumerate().for_each(|(line, values)| {
            for (to, row) in values.iter_mut().zip(&rows[line / dim]) {
                *to = dtype.decode(&bytes[(row * dim + line % dim) * dtype.bytes()..]);
            }
        });
    }
}
