//! A batch of products, in which either operand may serve several.

use cudnn::DataType::{F32, F64, I8, I32};
use cudnn::{Result, Step};
use rayon::prelude::*;

use super::formula::{Formula, Operands, Sources, input};
use super::products::{large_product, rows_of};
use crate::accuracy::{Accuracy, Exactness, Precision, Scale};
use crate::device::{Kernels, View};
use crate::draw::{Draw, Draws};
use crate::layout::coordinates;

pub struct Matmul<'a>(pub &'a Step);

impl Matmul<'_> {
    fn k(&self) -> u64 {
        input(self.0, 0).spec.dims().last().copied().unwrap_or(1)
    }
}

impl Formula for Matmul<'_> {
    fn draws(&self, port: usize, Sources { dtypes, can_be_whole, .. }: &Sources) -> Result<Draws> {
        // Results come out near 1, where an activation bends, unless the type forbids that.
        let growth = (self.k() as f64).sqrt();
        let spreads = match (dtypes[0], dtypes[1]) {
            (I8, _) => [30.0, 30.0],
            (_, I8) => [1.0 / 30.0 / growth, 30.0],
            (narrow, _) if narrow.bytes() == 1 => [1.0, 1.0],
            _ => [1.0, 1.0 / growth],
        };
        let exact = if port == 0 { Draw::Signs } else { Draw::Sparse(self.k()) };
        Ok(Draws::new(Draw::Normal(spreads[port]), can_be_whole.then_some(exact)))
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        let (dtype, c) = (input(self.0, 0).spec.dtype(), &self.0.outputs[0]);
        let mut accuracy =
            Accuracy::of_sum(self.k(), if dtype == I8 { F32 } else { dtype }, operands);
        if (dtype, c.spec.dtype(), c.role) == (I8, I32, cudnn::TensorRole::Output) {
            accuracy.exactness = Exactness::Always;
        }
        Ok(vec![Some(Accuracy { hides_tf32: true, ..accuracy })])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let dims = self.0.outputs[0].spec.dims();
        let (batches, [m, n]) =
            (&dims[..dims.len() - 2], [2, 1].map(|back| dims[dims.len() - back]));
        // f32 holds neither every sum of int8 products nor one of f64's.
        let is_wide = matches!(input(self.0, 0).spec.dtype(), I8 | F64);
        let precision = if is_wide { Precision::Reference } else { at.precision };
        let (values, k) = ([at.host(0)?, at.host(1)?], self.k());
        let matrix = |port: usize, batch: u64, [rows, columns]: [u64; 2]| {
            let axes = coordinates(batch, batches)
                .into_iter()
                .zip(batches)
                .zip(input(self.0, port).spec.dims());
            let own = axes.fold(0, |index, ((at, full), size)| index * size + at / (full / size));
            rows_of(
                &values[port][(own * rows * columns) as usize..][..(rows * columns) as usize],
                columns,
            )
        };
        let one =
            |batch| large_product(matrix(0, batch, [m, k]), matrix(1, batch, [k, n]), precision);
        Ok(vec![(0..batches.iter().product()).into_par_iter().flat_map_iter(one).collect()])
    }

    fn compute_on_gpu(&self, at: &Operands, kernels: &Kernels) -> Result<Option<Vec<View>>> {
        let operands = [at.value(0).on_gpu(kernels)?, at.value(1).on_gpu(kernels)?];
        Ok(Some(vec![kernels.multiply(operands, &self.0.outputs[0].spec)?]))
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        Ok(vec![at.scale_of_sum(1.0, self.k() as f64)?])
    }

    fn products(&self) -> f64 {
        self.0.outputs[0].spec.elements() as f64 * self.k() as f64
    }
}
