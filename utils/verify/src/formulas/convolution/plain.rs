//! Convolution as its definition reads.

use std::ops::{AddAssign, Mul};

use cudnn::ConvPass;
use num_traits::AsPrimitive;
use rayon::prelude::*;

use super::shape::{Shape, roles, three_axes};

/// Computes `problem`, multiplying and summing in the type `Sum`.
pub fn plain<Sum>(problem: &Shape, first: &[f64], second: &[f64]) -> Vec<f64>
where
    Sum: Default + AddAssign + Mul<Output = Sum> + AsPrimitive<f64>,
    f64: AsPrimitive<Sum>,
{
    let pixels = |dims: &[u64]| dims[2..].iter().product::<u64>() as usize;
    let (x_len, w_len, y_len) =
        (pixels(&problem.input), pixels(&problem.filter), pixels(&problem.output));
    let [batch, c, k, group_c] =
        [problem.input[0], problem.input[1], problem.filter[0], problem.filter[1]]
            .map(|size| size as usize);
    let group_k = k / problem.groups as usize;
    let product = |a: usize, b: usize| first[a].as_() * second[b].as_();

    let result = problem.dims(roles(problem.pass)[2]);
    let mut values = vec![0.0; result.iter().product::<u64>() as usize];
    values.par_chunks_mut(pixels(result)).enumerate().for_each(|(plane, values)| {
        let mut sums = vec![Sum::default(); values.len()];
        match problem.pass {
            ConvPass::Fprop => {
                let (n, k) = (plane / k, plane % k);
                for within in 0..group_c {
                    let x0 = (n * c + k / group_k * group_c + within) * x_len;
                    let w0 = (k * group_c + within) * w_len;
                    each_product(problem, |x, w, y| sums[y] += product(x0 + x, w0 + w));
                }
            }
            ConvPass::Dgrad => {
                let (n, group, within) = (plane / c, plane % c / group_c, plane % group_c);
                for channel in group * group_k..(group + 1) * group_k {
                    let (y0, w0) =
                        ((n * k + channel) * y_len, (channel * group_c + within) * w_len);
                    each_product(problem, |x, w, y| sums[x] += product(y0 + y, w0 + w));
                }
            }
            ConvPass::Wgrad => {
                let (channel, within) = (plane / group_c, plane % group_c);
                for n in 0..batch {
                    let x0 = (n * c + channel / group_k * group_c + within) * x_len;
                    let y0 = (n * k + channel) * y_len;
                    each_product(problem, |x, w, y| sums[w] += product(x0 + x, y0 + y));
                }
            }
        }
        values.iter_mut().zip(sums).for_each(|(value, sum)| *value = sum.as_());
    });
    values
}

/// Visits each (x, w, y) triple of spatial offsets for which y sums x·w.
fn each_product(problem: &Shape, mut visit: impl FnMut(usize, usize, usize)) {
    let [x, w, y] =
        [&problem.input, &problem.filter, &problem.output].map(|dims| three_axes(&dims[2..], 1));
    let (pad, stride) = (three_axes(&problem.pad, 0), three_axes(&problem.stride, 1));
    let dilation = three_axes(&problem.dilation, 1);
    let taps = w[0] * w[1] * w[2];
    for tap in 0..taps {
        let at = [tap / w[2] / w[1], tap / w[2] % w[1], tap % w[2]];
        let weight = if problem.is_flipped { taps - 1 - tap } else { tap };
        let source =
            |axis: usize, out: usize| out * stride[axis] + at[axis] * dilation[axis] - pad[axis];
        // The outputs for which this tap falls on the image, and not on its padding.
        let [depths, heights, widths] = [0, 1, 2].map(|axis| {
            let first_reaching = |position: usize| {
                position.saturating_sub(at[axis] * dilation[axis]).div_ceil(stride[axis])
            };
            first_reaching(pad[axis])..first_reaching(pad[axis] + x[axis]).min(y[axis])
        });
        for d in depths {
            for h in heights.clone() {
                let (x_row, y_row) =
                    ((source(0, d) * x[1] + source(1, h)) * x[2], (d * y[1] + h) * y[2]);
                widths
                    .clone()
                    .for_each(|column| visit(x_row + source(2, column), weight, y_row + column));
            }
        }
    }
}
