//! Convolution on the host, twice: by matrix products for speed, and by a plain loop for trust.

mod gemm;
mod plain;
mod shape;

use cudnn::DataType::{F64, I8, U8};
use cudnn::{ConvMode, ConvPass, DataType, Result, Step};

use self::plain::plain;
use self::shape::{Shape, roles};
use super::formula::{Formula, Operands, Sources, input};
use crate::accuracy::{Accuracy, Exactness, Precision, Scale};
use crate::device::{Kernels, View};
use crate::draw::{Draw, Draws};

pub struct Convolution<'a> {
    step: &'a Step,
    shape: Shape,
    alpha: f64,
}

impl<'a> Convolution<'a> {
    pub fn new(
        step: &'a Step,
        pass: ConvPass,
        geometry: [&Vec<u64>; 3],
        mode: ConvMode,
        alpha: f64,
    ) -> Self {
        let ([pad, stride, dilation], tensors) =
            (geometry.map(Vec::clone), [input(step, 0), input(step, 1), &step.outputs[0]]);
        // Each order of the roles is its own inverse.
        let [input, filter, output] = roles(pass).map(|role| tensors[role].spec.dims().to_vec());
        let (groups, is_flipped) = (input[1] / filter[1], mode == ConvMode::Convolution);
        let shape =
            Shape { pass, is_flipped, groups, input, filter, output, pad, stride, dilation };
        Convolution { step, shape, alpha }
    }

    fn dtype(&self) -> DataType {
        let dtypes = [0, 1].map(|port| input(self.step, port).spec.dtype());
        std::cmp::min_by_key(dtypes[0], dtypes[1], |dtype| dtype.bytes())
    }

    fn is_integer(&self) -> bool {
        matches!(self.dtype(), I8 | U8)
    }
}

impl Formula for Convolution<'_> {
    fn draws(&self, port: usize, Sources { dims, can_be_whole, .. }: &Sources) -> Result<Draws> {
        let terms = self.shape.terms(&dims[1]);
        // A power of two, so that no platform's logarithm or rounding changes the data.
        let shrink = 1.0 / (1u64 << (terms.ilog2() / 2)) as f64;
        let spreads = match self.dtype().bytes() {
            // Results near 60 leave most outputs unsaturated, and a few percent saturated.
            _ if self.is_integer() => {
                [(60.0 / ((terms as f64).sqrt() * self.alpha.abs())).sqrt().clamp(0.5, 50.0); 2]
            }
            // These have few exponents, and smaller operands would be mostly subnormal.
            1 => [1.0, shrink.max(1.0 / 16.0)],
            _ => [1.0, shrink.max(1.0 / 1024.0)],
        };
        let is_sparse = (port == 1) == (self.shape.pass == ConvPass::Wgrad);
        let exact = if is_sparse { Draw::Sparse(terms) } else { Draw::Signs };
        // int8 sums are exact anyway, and signs would be too small to survive the scale.
        Ok(Draws::new(
            Draw::Normal(spreads[port]),
            (*can_be_whole && !self.is_integer()).then_some(exact),
        ))
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        let mut accuracy =
            Accuracy::of_sum(self.shape.terms(&self.shape.filter), self.dtype(), operands);
        accuracy.has_large_tiles |= self.shape.filter[2..] == [5, 5];
        match accuracy.exactness {
            _ if self.is_integer() => accuracy.exactness = Exactness::Always,
            Exactness::Whole if self.alpha != 1.0 => accuracy.exactness = Exactness::Near,
            _ => {}
        }
        Ok(vec![Some(accuracy)])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (shape, first, second) = (&self.shape, at.host(0)?, at.host(1)?);
        let is_depthwise = shape.filter[0] / shape.groups * shape.filter[1] < 4;
        let mut sums = match at.precision {
            // Sums of int8 products stay far below 2⁵³, so f64 holds them as exactly as i64 would.
            Precision::Reference if !is_depthwise => gemm::gemm(shape, first, second),
            Precision::Working if self.dtype() != F64 && !self.is_integer() => {
                plain::<f32>(shape, first, second)
            }
            _ => plain::<f64>(shape, first, second),
        };
        // cuDNN defines the int8 result by an f32 product, which decides the rare near-ties.
        let (alpha, is_integer) = (self.alpha, self.is_integer());
        for sum in &mut sums {
            *sum = if is_integer { f64::from(*sum as f32 * alpha as f32) } else { *sum * alpha };
        }
        Ok(vec![sums])
    }

    fn compute_on_gpu(&self, at: &Operands, kernels: &Kernels) -> Result<Option<Vec<View>>> {
        let Shape { pass, is_flipped, pad, stride, dilation, .. } = &self.shape;
        if self.alpha != 1.0 {
            return Ok(None);
        }
        let result = kernels.zeros(&self.step.outputs[0].spec)?;
        let tensors = [at.value(0).on_gpu(kernels)?, at.value(1).on_gpu(kernels)?, &result];
        kernels.convolve(
            roles(*pass).map(|role| tensors[role]),
            *pass,
            [pad, stride, dilation],
            *is_flipped,
        )?;
        Ok(Some(vec![result]))
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let Shape { pass, stride, filter, .. } = &self.shape;
        let skipped: f64 =
            stride.iter().filter(|_| *pass == ConvPass::Dgrad).map(|&step| step as f64).product();
        // A quarter of the terms allows for padding.
        Ok(vec![
            at.scale_of_sum(self.alpha.abs(), self.shape.terms(filter) as f64 / skipped / 4.0)?,
        ])
    }

    fn products(&self) -> f64 {
        self.shape.output.iter().chain(&self.shape.filter[1..]).map(|&size| size as f64).product()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn matrix_products_agree_with_the_plain_loop_on_random_shapes() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for pass in [ConvPass::Fprop, ConvPass::Dgrad, ConvPass::Wgrad].repeat(60) {
            let axes = random.random_range(1..=3);
            let mut list = |count, range: std::ops::Range<u64>| {
                Vec::from_iter((0..count).map(|_| random.random_range(range.clone())))
            };
            let (pad, stride, dilation, sizes) =
                (list(axes, 0..3), list(axes, 1..4), list(axes, 1..3), list(4, 1..4));
            let input = [
                vec![sizes[0], sizes[1] * sizes[2]],
                list(axes, 5..if axes == 1 { 600 } else { 9 }),
            ]
            .concat();
            let filter = [vec![sizes[1] * sizes[3], sizes[2]], list(axes, 1..4)].concat();
            let conv = cudnn::Conv::new(axes)
                .pad_unevenly(&pad, &list(axes, 0..3))
                .stride(&stride)
                .dilation(&dilation);
            let (output, is_flipped) = (conv.output_dims(&input, &filter).unwrap(), sizes[0] == 2);
            let shape = Shape {
                pass,
                is_flipped,
                groups: sizes[1],
                input,
                filter,
                output,
                pad,
                stride,
                dilation,
            };
            let [first, second, _] = roles(pass).map(|role| {
                Vec::from_iter(
                    list(shape.dims(role).iter().product::<u64>() as usize, 0..9)
                        .iter()
                        .map(|&value| value as f64 - 4.0),
                )
            });
            assert_eq!(
                gemm::gemm(&shape, &first, &second),
                plain::<f64>(&shape, &first, &second),
                "{shape:?}"
            );
        }
    }
}
