//! Convolution as matrix products: for one filter tap, the channels mix by an ordinary matrix.
//!
//! Each task gathers a tile of at most `CHANNELS` × `PIXELS` values, so working memory is bounded.

use std::ops::Range;

use cudnn::ConvPass;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Array4, ArrayView2, ArrayView4, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::shape::{Shape, roles, three_axes};

const PIXELS: usize = 256;
const CHANNELS: usize = 256;
/// A wgrad with few taps and channels is split this many ways over its pixels, to fill the cores.
const MAX_SLICES: usize = 32;

/// Computes `problem` in f64 on all cores. The result does not depend on their number.
pub fn gemm(problem: &Shape, first: &[f64], second: &[f64]) -> Vec<f64> {
    let groups = problem.groups as usize;
    // x and y are [n][group][channel][pixel], and w is [group][k][c][tap].
    let shape = |role: usize| {
        let dims = problem.dims(role);
        let (outer, channels) = (dims[0] as usize, dims[1] as usize);
        let pixels = dims[2..].iter().product::<u64>() as usize;
        match role {
            1 => (groups, outer / groups, channels, pixels),
            _ => (outer, groups, channels / groups, pixels),
        }
    };
    let [first_shape, second_shape, result_shape] = roles(problem.pass).map(shape);
    let view = |shape, values| {
        ArrayView4::from_shape(shape, values).expect("an operand has its tensor's size")
    };
    let (first, second) = (view(first_shape, first), view(second_shape, second));
    let (geometry, mut result) = (Geometry::of(problem), Array4::zeros(result_shape));
    match problem.pass {
        ConvPass::Fprop => filter_pixels(&geometry, first, second, &mut result),
        ConvPass::Dgrad => {
            filter_pixels(&geometry, first, second.permuted_axes([0, 2, 1, 3]), &mut result)
        }
        ConvPass::Wgrad => correlate(&geometry, first, second, &mut result),
    }
    result.into_raw_vec_and_offset().0
}

/// Which source pixel each destination pixel meets at each tap. In a dgrad the source is y.
struct Geometry {
    source: [usize; 3],
    destination: [usize; 3],
    filter: [usize; 3],
    pad: [usize; 3],
    stride: [usize; 3],
    dilation: [usize; 3],
    flipped: bool,
    backward: bool,
}

impl Geometry {
    fn of(problem: &Shape) -> Geometry {
        let backward = problem.pass == ConvPass::Dgrad;
        let (x, y) = (three_axes(&problem.input[2..], 1), three_axes(&problem.output[2..], 1));
        Geometry {
            source: if backward { y } else { x },
            destination: if backward { x } else { y },
            filter: three_axes(&problem.filter[2..], 1),
            pad: three_axes(&problem.pad, 0),
            stride: three_axes(&problem.stride, 1),
            dilation: three_axes(&problem.dilation, 1),
            flipped: problem.is_flipped,
            backward,
        }
    }

    /// For each of `pixels`, its source pixel, or `usize::MAX` where it meets padding.
    fn sources(&self, tap: usize, pixels: Range<usize>) -> Vec<usize> {
        let split = |index: usize, [_, h, w]: [usize; 3]| [index / w / h, index / w % h, index % w];
        let (tap, mut at) = (split(tap, self.filter), split(pixels.start, self.destination));
        let along = |axis: usize, at: usize| {
            let tap = if self.flipped { self.filter[axis] - 1 - tap[axis] } else { tap[axis] };
            let (reach, stride) = (tap * self.dilation[axis], self.stride[axis]);
            let source = match self.backward {
                true => {
                    (at + self.pad[axis]).checked_sub(reach).filter(|i| i % stride == 0)? / stride
                }
                false => (at * stride + reach).checked_sub(self.pad[axis])?,
            };
            (source < self.source[axis]).then_some(source)
        };
        let next = |_| {
            let source = (0..3).try_fold(0, |index, axis| {
                Some(index * self.source[axis] + along(axis, at[axis])?)
            });
            for axis in (0..3).rev() {
                at[axis] += 1;
                if at[axis] < self.destination[axis] {
                    break;
                }
                at[axis] = 0;
            }
            source.unwrap_or(usize::MAX)
        };
        pixels.map(next).collect()
    }
}

/// One group's channels of one image, as a matrix of channels by pixels.
fn planes_of(tensor: ArrayView4<'_, f64>, n: usize, group: usize) -> ArrayView2<'_, f64> {
    tensor.index_axis_move(Axis(0), n).index_axis_move(Axis(0), group)
}

fn part(matrix: ArrayView2<'_, f64>, axis: usize, range: Range<usize>) -> ArrayView2<'_, f64> {
    matrix.slice_axis_move(Axis(axis), range.into())
}

/// The columns `sources` of `planes`, with zeros for padding, in `tile`'s memory.
fn gather<'tile>(
    planes: ArrayView2<f64>,
    sources: &[usize],
    tile: &'tile mut Vec<f64>,
) -> ArrayView2<'tile, f64> {
    tile.clear();
    for plane in planes.rows() {
        let plane = plane.to_slice().expect("pixels are contiguous");
        tile.extend(sources.iter().map(|&source| plane.get(source).copied().unwrap_or(0.0)));
    }
    ArrayView2::from_shape((planes.nrows(), sources.len()), tile).expect("the tile was filled")
}

/// fprop and dgrad: result[n, g] = Σ over taps of weights[g, tap] · gathered source[n, g].
fn filter_pixels(
    geometry: &Geometry,
    source: ArrayView4<f64>,
    weights: ArrayView4<f64>,
    result: &mut Array4<f64>,
) {
    result.outer_iter_mut().into_par_iter().enumerate().for_each(|(n, mut image)| {
        image.outer_iter_mut().into_par_iter().enumerate().for_each(|(group, mut planes)| {
            let tiles = planes.axis_chunks_iter_mut(Axis(1), PIXELS).into_par_iter();
            tiles.enumerate().for_each_init(Vec::new, |tile, (index, mut sums)| {
                for tap in 0..weights.dim().3 {
                    let sources =
                        geometry.sources(tap, index * PIXELS..index * PIXELS + sums.ncols());
                    let planes = planes_of(source, n, group);
                    let mixing =
                        weights.index_axis_move(Axis(0), group).index_axis_move(Axis(2), tap);
                    let blocks = planes.axis_chunks_iter(Axis(0), CHANNELS);
                    for (planes, mixing) in blocks.zip(mixing.axis_chunks_iter(Axis(1), CHANNELS)) {
                        general_mat_mul(
                            1.0,
                            &mixing,
                            &gather(planes, &sources, tile),
                            1.0,
                            &mut sums,
                        );
                    }
                }
            });
        });
    });
}

/// wgrad: dw[g, tap] = Σ over images of dy[n, g] · (gathered x[n, g])ᵀ.
fn correlate(geometry: &Geometry, x: ArrayView4<f64>, dy: ArrayView4<f64>, dw: &mut Array4<f64>) {
    let (batch, groups, _, pixels) = dy.dim();
    let tiles_per_image = pixels.div_ceil(PIXELS);
    let tiles = batch * tiles_per_image;
    let slices = (4 * MAX_SLICES / (groups * dw.dim().3)).clamp(1, MAX_SLICES).min(tiles);

    let fill_block = |mut block: ArrayViewMut2<f64>,
                      group: usize,
                      tap: usize,
                      k: usize,
                      c: usize| {
        let (rows, columns) = block.dim();
        let partial = |slice: usize| {
            let (mut sums, mut tile) = (Array2::zeros((rows, columns)), Vec::new());
            for index in (slice..tiles).step_by(slices) {
                let (n, start) = (index / tiles_per_image, index % tiles_per_image * PIXELS);
                let end = pixels.min(start + PIXELS);
                let sources = geometry.sources(tap, start..end);
                let x =
                    gather(part(planes_of(x, n, group), 0, c..c + columns), &sources, &mut tile);
                let dy = part(part(planes_of(dy, n, group), 0, k..k + rows), 1, start..end);
                general_mat_mul(1.0, &dy, &x.t(), 1.0, &mut sums);
            }
            sums
        };
        (0..slices)
            .into_par_iter()
            .map(partial)
            .collect::<Vec<_>>()
            .iter()
            .for_each(|sums| block += sums);
    };
    dw.outer_iter_mut().into_par_iter().enumerate().for_each(|(group, mut dw)| {
        dw.axis_iter_mut(Axis(2)).into_par_iter().enumerate().for_each(|(tap, mut dw)| {
            dw.axis_chunks_iter_mut(Axis(0), CHANNELS).into_par_iter().enumerate().for_each(
                |(k, mut dw)| {
                    for (c, block) in dw.axis_chunks_iter_mut(Axis(1), CHANNELS).enumerate() {
                        fill_block(block, group, tap, k * CHANNELS, c * CHANNELS);
                    }
                },
            );
        });
    });
}
