//! y = (x − mean) / √(variance + eps) · scale + bias, and its gradients.

use cudnn::{DataType, Norm, Result, Step};
use rayon::prelude::*;

use super::formula::{Formula, Operands, Sources, input};
use crate::accuracy::{APPROXIMATION, Accuracy, Exactness, Precision, Scale};
use crate::draw::{Draw, Draws};
use crate::layout::broadcast;
use crate::summary::Summary;

/// The eps of the statistics that a backward pass gets when it is checked alone.
const USUAL_EPS: f64 = 1e-5;

/// Which elements of x share their statistics, and which their scale.
pub struct Groups<'a> {
    step: &'a Step,
    /// 0 for an RMS norm, which takes no mean off, and else 1.
    centring: f64,
    statistics: Vec<u64>,
}

impl<'a> Groups<'a> {
    pub fn new(step: &'a Step, norm: Norm) -> Self {
        let statistics =
            norm.statistics_dims(input(step, 0).spec.dims(), input(step, 1).spec.dims());
        Groups { step, centring: f64::from(norm != Norm::Rms), statistics }
    }

    /// From an element's index to that, with those of its statistics and of its scale.
    fn place(&self) -> impl Fn(usize) -> [usize; 3] + Sync {
        let x = &input(self.step, 0).spec;
        let [group, channel] = [&self.statistics, input(self.step, 1).spec.dims()]
            .map(|dims| broadcast(dims, x.dims()));
        move |at| [at, group(at), channel(at)]
    }

    fn elements(&self) -> usize {
        input(self.step, 0).spec.elements() as usize
    }

    fn each(&self, element: impl Fn([usize; 3]) -> f64 + Sync) -> Vec<f64> {
        let (place, all) = (self.place(), (0..self.elements()).into_par_iter());
        all.with_min_len(1 << 12).map(|at| element(place(at))).collect()
    }

    /// The sums of `term` over each group (`by` 1) or each channel (`by` 2).
    fn sums(&self, by: usize, term: impl Fn([usize; 3]) -> f64 + Sync) -> Vec<f64> {
        let count = if by == 1 {
            self.statistics.iter().product()
        } else {
            input(self.step, 1).spec.elements()
        } as usize;
        // Parts of a fixed size, added in order, give the same sums on any number of cores.
        let (place, all, part) = (self.place(), self.elements(), (64 * count).max(1 << 18));
        let of_part = |first: usize| {
            let mut sums = vec![0.0; count];
            (first..all.min(first + part)).map(&place).for_each(|at| sums[at[by]] += term(at));
            sums
        };
        let parts: Vec<_> = (0..all).into_par_iter().step_by(part).map(of_part).collect();
        (0..count).map(|at| parts.iter().map(|sums| sums[at]).sum()).collect()
    }

    fn size(&self) -> f64 {
        (input(self.step, 0).spec.elements() / self.statistics.iter().product::<u64>()) as f64
    }

    fn means(&self, precision: Precision, term: impl Fn([usize; 3]) -> f64 + Sync) -> Vec<f64> {
        let stored = if precision == Precision::Working { DataType::F32 } else { DataType::F64 };
        self.sums(1, term).iter().map(|sum| stored.round(sum / self.size())).collect()
    }

    /// Each group's mean, variance and 1/√(variance + eps).
    fn moments(&self, at: &Operands, eps: f64) -> Result<[Vec<f64>; 3]> {
        let x = at.host(0)?;
        let mean = self.means(at.precision, |[index, ..]| self.centring * x[index]);
        let variance =
            self.means(at.precision, |[index, group, _]| (x[index] - mean[group]).powi(2));
        let inv_std = variance.iter().map(|variance| (variance + eps).powf(-0.5)).collect();
        Ok([mean, variance, inv_std])
    }

    /// Everything is summed in f32, so the bound is tight on any inputs.
    fn accuracies(&self, operands: &[Accuracy]) -> Vec<Option<Accuracy>> {
        let own = Accuracy {
            intermediate_error: APPROXIMATION,
            ..Accuracy::new(0, DataType::F32, Exactness::Near)
        };
        vec![Some(own.after(&operands[..1], false)); self.step.outputs.len()]
    }
}

/// What a mean in f32 may shift its group by, over the error that the bounds allow anyway. A small
/// group whose x lie close together has a large inv_std, which magnifies each rounding.
fn shift(mean: &[f64], inv_std: &[f64]) -> f64 {
    let offsets = mean.iter().zip(inv_std).map(|(mean, by)| (mean * by).abs());
    offsets.fold(0.0, f64::max) * 2.0 * DataType::F32.roundoff() / APPROXIMATION
}

/// A mean far from 0 shows whether it was taken off.
fn draws(port: usize) -> Draws {
    Draws::new(Draw::Normal(1.0), (port == 0).then_some(Draw::Positive(2.0)))
}

pub struct Forward<'a>(pub Groups<'a>);

impl Formula for Forward<'_> {
    fn draws(&self, port: usize, _: &Sources) -> Result<Draws> {
        Ok(if port == 5 { Draws::new(Draw::Positive(1.0), None) } else { draws(port) })
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(self.0.accuracies(operands))
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (x, scale, bias) = (at.host(0)?, at.host(1)?, at.optional(3)?);
        let [mean, variance, inv_std] = self.0.moments(at, at.host(2)?[0])?;
        let in_bias =
            broadcast(at.get(3).unwrap_or(at.value(1)).spec.dims(), at.value(0).spec.dims());
        let y = |[index, group, channel]: [usize; 3]| {
            (x[index] - mean[group]) * inv_std[group] * scale[channel]
                + bias.map_or(0.0, |bias| bias[in_bias(index)])
        };
        let mut results = vec![self.0.each(y), inv_std.clone(), mean.clone()];
        if let Some(momentum) = at.optional(6)? {
            for (port, new, factor) in
                [(4, mean, 1.0), (5, variance, self.0.size() / (self.0.size() - 1.0))]
            {
                let moved = |(old, new): (&f64, f64)| old + momentum[0] * (factor * new - old);
                results.push(at.host(port)?.iter().zip(new).map(moved).collect());
            }
        }
        Ok(results)
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let [mean, _, inv_std] = self.0.moments(at, at.host(2)?[0])?;
        let of_y = Scale {
            peak: shift(&mean, &inv_std) * at.value(1).summary()?.peak(),
            ..Scale::default()
        };
        Ok(vec![
            of_y,
            Scale::default(),
            Scale { uncancelled: at.value(0).size()?, ..Scale::default() },
        ])
    }
}

pub struct Backward<'a>(pub Groups<'a>);

impl Formula for Backward<'_> {
    fn draws(&self, port: usize, _: &Sources) -> Result<Draws> {
        Ok(if self.is_saved(port) { Draws::new(Draw::Derived, None) } else { draws(port) })
    }

    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(self.0.accuracies(operands))
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let (groups, [x, scale, dy, inv_std]) =
            (&self.0, [at.host(0)?, at.host(1)?, at.host(2)?, at.host(3)?]);
        let mean = at.optional(4)?;
        let unit = |[index, group, _]: [usize; 3]| {
            (x[index] - mean.map_or(0.0, |mean| mean[group])) * inv_std[group]
        };
        let d_unit = |[index, _, channel]: [usize; 3]| dy[index] * scale[channel];
        let (level, slope) = (
            groups.means(at.precision, d_unit),
            groups.means(at.precision, |place| d_unit(place) * unit(place)),
        );
        let dx = |place @ [_, group, _]: [usize; 3]| {
            inv_std[group]
                * (d_unit(place) - groups.centring * level[group] - unit(place) * slope[group])
        };
        let dscale = groups.sums(2, |place| dy[place[0]] * unit(place));
        Ok(vec![groups.each(dx), dscale, groups.sums(2, |[index, ..]| dy[index])])
    }

    fn scales(&self, at: &Operands) -> Result<Vec<Scale>> {
        let [scale, dy, inv_std] = [at.host(1)?, at.host(2)?, at.host(3)?];
        let term =
            |[index, group, channel]: [usize; 3]| inv_std[group] * dy[index] * scale[channel];
        let terms = Summary::of(&self.0.each(term), 0.0);
        let sum = at.value(2).size()? * ((dy.len() / scale.len()) as f64).sqrt();
        let shift = shift(at.optional(4)?.unwrap_or_default(), inv_std);
        let sizes = [(terms.rms(), terms.peak()), (sum, 3.0 * shift * sum), (sum, 0.0)];
        Ok(sizes.map(|(uncancelled, peak)| Scale { uncancelled, peak, slope: 0.0 }).into())
    }

    fn is_saved(&self, port: usize) -> bool {
        port > 2
    }

    fn derive(&self, drawn: &dyn Fn() -> Operands) -> Result<Vec<(usize, Vec<f64>)>> {
        let at = drawn();
        require!(
            at.get(0).is_some(),
            "{} is computed, so its statistics must be too",
            input(self.0.step, 0).name
        );
        let [mean, _, inv_std] = self.0.moments(&at, USUAL_EPS)?;
        Ok(vec![(3, inv_std), (4, mean)])
    }
}
