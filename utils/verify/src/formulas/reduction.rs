//! Many elements that become one.

use cudnn::Reduction::{self, *};
use cudnn::{Result, Step};

use super::formula::{Formula, Operands, Sources, input};
use crate::accuracy::{Accuracy, Exactness, Scale};
use crate::device::{Kernels, View};
use crate::draw::{Draw, Draws};
use crate::layout::broadcast;

/// The elements of x behind each of the result.
fn terms(step: &Step) -> u64 {
    input(step, 0).spec.elements() / step.outputs[0].spec.elements()
}

fn fold(step: &Step, x: &[f64], start: f64, join: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    let result = &step.outputs[0].spec;
    let (mut totals, place) = (
        vec![start; result.elements() as usize],
        broadcast(result.dims(), input(step, 0).spec.dims()),
    );
    for (index, &value) in x.iter().enumerate() {
        let total = &mut totals[place(index)];
        *total = join(*total, value);
    }
    totals
}

/// Only a sum of sparse signs is sure to stay among its type's whole numbers.
fn of_sum(step: &Step, operands: &[Accuracy], is_plain: bool) -> Accuracy {
    let sum = Accuracy::of_sum(terms(step), operands[0].operands, operands);
    match sum.exactness {
        Exactness::Whole if !is_plain || operands[0].terms > 0 => {
            Accuracy { exactness: Exactness::Near, has_inexact_sums: true, ..sum }
        }
        _ => sum,
    }
}

pub struct Reduce<'a>(pub &'a Step, pub Reduction);

impl Formula for Reduce<'_> {
    fn draws(&self, _: usize, sources: &Sources) -> Result<Draws> {
        Ok(match self.1 {
            Sum | Mean | Norm1 | Norm2 => {
                Draws::new(Draws::plain(sources.dtypes[0]).usual, Draw::Sparse(terms(self.0)))
            }
            Product | NonzeroProduct => Draws::new(Draw::Positive(1.0), Draw::Signs),
            Min | Max | MaxAbs => Draws::new(Draws::plain(sources.dtypes[0]).usual, None),
        })
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(vec![Some(match self.1 {
            Min | Max | MaxAbs => Accuracy { erring_together: 1, ..operands[0] },
            how => of_sum(self.0, operands, how == Sum),
        })])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (start, join): (f64, fn(f64, f64) -> f64) = match self.1 {
            Sum | Mean => (0.0, |total, x| total + x),
            Product => (1.0, |total, x| total * x),
            NonzeroProduct => (1.0, |total, x| if x == 0.0 { total } else { total * x }),
            Min => (f64::INFINITY, f64::min),
            Max => (f64::NEG_INFINITY, f64::max),
            MaxAbs => (0.0, |total, x| total.max(x.abs())),
            Norm1 => (0.0, |total, x| total + x.abs()),
            Norm2 => (0.0, f64::hypot),
        };
        let count = if self.1 == Mean { terms(self.0) as f64 } else { 1.0 };
        Ok(vec![fold(self.0, at.host(0)?, start, join).iter().map(|total| total / count).collect()])
    }

    fn compute_on_gpu(&self, at: &Operands, kernels: &Kernels) -> Result<Option<Vec<View>>> {
        let sum = || Ok(vec![kernels.sum(at.value(0).on_gpu(kernels)?, &self.0.outputs[0].spec)?]);
        (self.1 == Sum).then(sum).transpose()
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let count = terms(self.0) as f64;
        Ok(match self.1 {
            Sum | Norm1 | Norm2 => vec![at.scale_of_sum(1.0, count / 4.0)?],
            Mean => vec![at.scale_of_sum(1.0 / count, count / 4.0)?],
            Min | Max | MaxAbs => vec![at.value(0).scale],
            Product | NonzeroProduct => Vec::new(),
        })
    }
}

pub struct ChannelSums<'a>(pub &'a Step);

impl Formula for ChannelSums<'_> {
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws> {
        Reduce(self.0, Sum).draws(port, sources)
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(vec![Some(of_sum(self.0, operands, true)); 2])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let x = at.host(0)?;
        Ok(vec![
            fold(self.0, x, 0.0, |total, x| total + x),
            fold(self.0, x, 0.0, |total, x| total + x * x),
        ])
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        Ok(vec![at.scale_of_sum(1.0, terms(self.0) as f64 / 4.0)?; 2])
    }
}
