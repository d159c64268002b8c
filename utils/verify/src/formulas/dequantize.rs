//! Narrow values times the scales of their blocks.

use cudnn::{DataType, Result, Step};
use itertools::iproduct;

use super::formula::{Formula, Operands, Sources, input};
use crate::accuracy::{Accuracy, Exactness, Scale};
use crate::draw::{Draw, Draws};

pub struct Dequantize<'a>(pub &'a Step, pub [u32; 2]);

impl Formula for Dequantize<'_> {
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws> {
        Ok(match port {
            0 => Draws::new(
                Draw::Normal(if sources.dtypes[0] == DataType::I8 { 30.0 } else { 2.5 }),
                Draw::Signs,
            ),
            // The cycle fits no row, so that a scale from the wrong block shows.
            _ => Draws::new(
                Draw::Positive(0.125),
                Draw::Given(vec![1.0, 2.0, 1.0, 1.0, 2.0, 2.0, 1.0]),
            ),
        })
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        let exactness = if operands.iter().all(Accuracy::is_whole) {
            Exactness::Whole
        } else {
            Exactness::Near
        };
        Ok(vec![Some(Accuracy::new(0, self.0.outputs[0].spec.dtype(), exactness))])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let ([x, blocks], scales) =
            ([0, 1].map(|port| input(self.0, port).spec.dims()), at.host(1)?);
        let [high, wide] = self.1.map(u64::from);
        let scale = |(batch, row, column)| {
            scales[((batch * blocks[1] + row / high) * blocks[2] + column / wide) as usize]
        };
        let each = iproduct!(0..x[0], 0..x[1], 0..x[2]).map(scale).zip(at.host(0)?);
        Ok(vec![each.map(|(scale, value): (f64, _)| scale * value).collect()])
    }

    fn scales(&self, _: &Operands) -> Result<Vec<Scale>> {
        Ok(Vec::new())
    }
}
