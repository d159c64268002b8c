//! Products of matrices on the host.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use crate::accuracy::Precision;

/// Values in C order, as rows of this length.
pub fn rows_of(values: &[f64], length: u64) -> ArrayView2<'_, f64> {
    let length = length as usize;
    ArrayView2::from_shape((values.len() / length, length), values).expect("whole rows")
}

/// a·b, summed in f64 for the reference and else in f32.
pub fn product(a: ArrayView2<f64>, b: ArrayView2<f64>, precision: Precision) -> Array2<f64> {
    match precision {
        Precision::Reference => a.dot(&b),
        Precision::Working => a.mapv(|a| a as f32).dot(&b.mapv(|b| b as f32)).mapv(f64::from),
    }
}

/// The same on every core, in C order.
pub fn large_product(a: ArrayView2<f64>, b: ArrayView2<f64>, precision: Precision) -> Vec<f64> {
    let band = a.nrows().div_ceil(rayon::current_num_threads()).clamp(16, 512);
    let mut values = vec![0.0; a.nrows() * b.ncols()];
    values.par_chunks_mut(band * b.ncols()).enumerate().for_each(|(index, values)| {
        let rows = a.slice_axis(Axis(0), (index * band..a.nrows().min((index + 1) * band)).into());
        values.iter_mut().zip(&product(rows, b, precision)).for_each(|(to, sum)| *to = *sum);
    });
    values
}
