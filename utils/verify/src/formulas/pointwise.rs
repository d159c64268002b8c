//! Operations that work element by element, and those that only give memory another shape.

use cudnn::DataType::{F64, I8, U8};
use cudnn::Pointwise::{self, *};
use cudnn::{Result, Step};
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::formula::{Formula, Operands, Sources, input};
use crate::accuracy::{APPROXIMATION, Accuracy, Exactness, Scale};
use crate::device::{Kernels, View};
use crate::draw::Draws;
use crate::functions::{self, Function, Kind};
use crate::layout::{broadcast, reread};
use crate::summary::Summary;

pub struct Elementwise<'a>(pub &'a Step, pub Pointwise);

/// Whether the operand at this port must be above 0, given whether the result must.
pub fn needs_positive(mode: Pointwise, port: usize, for_result: bool) -> bool {
    match mode {
        Sqrt | Rsqrt | Log | Reciprocal => true,
        Pow => port == 0,
        Div | Mod | FloorMod => port == 1 || for_result,
        _ => for_result && matches!(mode, Add | Mul | Identity | AddSquare | Min | Max),
    }
}

/// The function's steepest slope along one operand, with the others at their typical values.
fn gain(Function { apply, parameters, .. }: &Function, port: usize, operands: &[Summary]) -> f64 {
    let Summary { low, high, .. } = operands[port];
    let reach = if low > 0.0 { low } else { high.max(-low) };
    let (step, half_steps) =
        ((reach / 4.0).min(0.25).max(1e-9 * reach), (-8..=8).map(|step| f64::from(step) / 2.0));
    let places = half_steps.clone().map(|at| (low + high) / 2.0 + at * (high - low) / 8.0);
    let places = places.chain(half_steps.filter(|at| (low..=high).contains(at)));
    let typical = |other: &Summary| {
        // Signs among zeros count at their full size.
        let size = other.rms().max(other.peak().min(1.0));
        [-size, size].map(|value| value.max(other.low).min(other.high))
    };
    let slope = |(place, others): (f64, Vec<f64>)| {
        let at = |shift: f64| {
            apply(
                std::array::from_fn(|at| {
                    if at == port { place + shift } else { others.get(at).copied().unwrap_or(0.0) }
                }),
                *parameters,
            )
        };
        (at(step) - at(-step)).abs() / (2.0 * step)
    };
    let slopes =
        iproduct!(places, operands.iter().map(typical).multi_cartesian_product()).map(slope);
    slopes.filter(|slope| slope.is_finite()).fold(0.0, f64::max)
}

impl Formula for Elementwise<'_> {
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws> {
        Ok(Draws::plain(sources.dtypes[port]))
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        let (kind, dtype) = (functions::of(self.1).kind, operands[0].operands);
        let follows_integers =
            |operand: &Accuracy| operand.terms > 0 && matches!(operand.operands, I8 | U8);
        let exactness = match kind {
            _ if operands.iter().any(follows_integers) => Exactness::Never,
            Kind::Whole if operands.iter().all(Accuracy::is_whole) => Exactness::Whole,
            _ => Exactness::Near,
        };
        let intermediate_error =
            if kind == Kind::Approximated && dtype != F64 { APPROXIMATION } else { 0.0 };
        let own = Accuracy { intermediate_error, ..Accuracy::new(0, dtype, exactness) };
        Ok(vec![Some(own.after(operands, matches!(self.1, Mul | Div)))])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (Function { apply, parameters, .. }, result) =
            (functions::of(self.1), &self.0.outputs[0].spec);
        let (dims, each) =
            (result.dims(), (0..result.elements() as usize).into_par_iter().with_min_len(1 << 12));
        if let Index { axis } = self.1 {
            let (size, inner) =
                (dims[axis as usize], dims[axis as usize + 1..].iter().product::<u64>());
            return Ok(vec![each.map(|index| (index as u64 / inner % size) as f64).collect()]);
        }
        let operand = |port| Ok((at.host(port)?, broadcast(at.value(port).spec.dims(), dims)));
        let operands: Vec<_> = (0..self.1.operands()).map(operand).collect::<Result<_>>()?;
        let read = |port: usize, index| {
            operands.get(port).map_or(0.0, |(values, place)| values[place(index)])
        };
        Ok(vec![
            each.map(|index| apply([read(0, index), read(1, index), read(2, index)], parameters))
                .collect(),
        ])
    }

    fn compute_on_gpu(&self, at: &Operands, kernels: &Kernels) -> Result<Option<Vec<View>>> {
        if matches!(self.1, Index { .. }) {
            return Ok(None);
        }
        let Function { number, parameters, .. } = functions::of(self.1);
        let operand = |port: usize| at.value(port % self.1.operands()).on_gpu(kernels);
        let operands = [operand(0)?, operand(1)?, operand(2)?];
        Ok(Some(vec![kernels.apply(number, parameters, operands, &self.0.outputs[0].spec)?]))
    }

    /// The function passes on the errors of its operands at its steepest, so that slope is measured.
    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let values = at.values.iter().flatten();
        let summaries: Vec<_> = values.clone().map(|value| value.summary()).try_collect()?;
        let (function, mut scale) = (functions::of(self.1), Scale::default());
        let may_cancel = matches!(self.1, Add | Sub | ScaledAdd { .. });
        for (port, value) in
            values.enumerate().filter(|(_, value)| may_cancel || value.scale.uncancelled > 0.0)
        {
            let gain = gain(&function, port, &summaries);
            scale.uncancelled = scale.uncancelled.max(gain * value.size()?);
            scale.peak = scale.peak.max(gain * value.scale.peak);
            scale.slope += gain * value.scale.slope;
        }
        Ok(vec![scale])
    }
}

pub struct Reshape<'a>(pub &'a Step);

impl Formula for Reshape<'_> {
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws> {
        Ok(Draws::plain(sources.dtypes[port]))
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(vec![Some(operands[0])])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        Ok(vec![reread(at.host(0)?, &input(self.0, 0).spec, &self.0.outputs[0].spec)])
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        Ok(vec![at.value(0).scale])
    }
}
