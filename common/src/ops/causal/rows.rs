//! The three depthwise products that every causal formula is made of. Tensors are (B, D, L) and (D, K).

use rayon::prelude::*;

use crate::ops::conv::{Op, Problem, plain};
use crate::ops::workload::Precision;

#[derive(Debug, Clone, Copy)]
pub struct Rows {
    pub batch: usize,
    pub dim: usize,
    pub len: usize,
    pub width: usize,
    pub precision: Precision,
}

impl Rows {
    /// y\[t\] = Σⱼ w\[j\]·x\[t − (K − 1) + j\]
    pub fn convolve(&self, x: &[f64], w: &[f64]) -> Vec<f64> {
        self.working(Op::Fprop, x, w)
            .unwrap_or_else(|| self.shifted_sums(x, w, |y, x, lag| (&mut y[lag..], x)))
    }

    /// The gradient of x.
    pub fn convolve_back(&self, dy: &[f64], w: &[f64]) -> Vec<f64> {
        self.working(Op::Dgrad, dy, w)
            .unwrap_or_else(|| self.shifted_sums(dy, w, |dx, dy, lag| (dx, &dy[lag..])))
    }

    /// The gradient of w.
    pub fn correlate(&self, x: &[f64], dy: &[f64]) -> Vec<f64> {
        let of_tap = |index: usize| {
            let (channel, lag) = (index / self.width, self.width - 1 - index % self.width);
            let pairs = self.len.saturating_sub(lag);
            let of_row = |n: usize| {
                let end = (n * self.dim + channel + 1) * self.len;
                ndarray::aview1(&x[end - self.len..][..pairs])
                    .dot(&ndarray::aview1(&dy[end - pairs..end]))
            };
            (0..self.batch).map(of_row).sum()
        };
        self.working(Op::Wgrad, x, dy)
            .unwrap_or_else(|| (0..self.dim * self.width).into_par_iter().map(of_tap).collect())
    }

    /// For each channel, the sum of `term(index)` over the batch and the sequence.
    pub fn sum_by_channel(&self, term: impl Fn(usize) -> f64 + Sync) -> Vec<f64> {
        let indices = |channel: usize| {
            (0..self.batch).flat_map(move |n| {
                (0..self.len).map(move |t| (n * self.dim + channel) * self.len + t)
            })
        };
        (0..self.dim).into_par_iter().map(|channel| indices(channel).map(&term).sum()).collect()
    }

    /// A (B, D, L) tensor of `value(index, channel)`.
    pub fn map(&self, value: impl Fn(usize, usize) -> f64 + Sync) -> Vec<f64> {
        self.by_row(|row, values| {
            for (t, slot) in values.iter_mut().enumerate() {
                *slot = value(row * self.len + t, row % self.dim);
            }
        })
    }

    fn by_row(&self, fill: impl Fn(usize, &mut [f64]) + Sync) -> Vec<f64> {
        let mut values = vec![0.0; self.batch * self.dim * self.len];
        values.par_chunks_mut(self.len).enumerate().for_each(|(row, values)| fill(row, values));
        values
    }

    /// Adds each tap's multiple of the source row, with the two rows lined up by `align`.
    fn shifted_sums(
        &self,
        source: &[f64],
        w: &[f64],
        align: impl for<'a> Fn(&'a mut [f64], &'a [f64], usize) -> (&'a mut [f64], &'a [f64]) + Sync,
    ) -> Vec<f64> {
        self.by_row(|row, sums| {
            let taps = w[row % self.dim * self.width..][..self.width].iter().rev();
            for (lag, weight) in taps.enumerate().take(self.len) {
                let (sums, source) = align(sums, &source[row * self.len..][..self.len], lag);
                sums.iter_mut().zip(source).for_each(|(sum, value)| *sum += weight * value);
            }
        })
    }

    /// In working precision, the product as a general convolution: a second, independent account.
    fn working(&self, op: Op, first: &[f64], second: &[f64]) -> Option<Vec<f64>> {
        let [batch, dim, len, width] =
            [self.batch, self.dim, self.len, self.width].map(|size| size as u64);
        let problem = Problem {
            op,
            pad: vec![width - 1],
            ..Problem::new(&[batch, dim, len], &[dim, 1, width])
        };
        (self.precision == Precision::Working).then(|| {
            plain::<f32>(&problem.checked().expect("the sizes were checked"), first, second)
        })
    }
}
