//! What FP8's scales do to attention. The formula works on the stored values, and each result is linear in them.

use cudnn::{FP8_SCALES, Result};

use super::shape::ports;
use crate::formulas::formula::Operands;

/// One for each of `FP8_SCALES`. They differ, so that a kernel which mixes two up is found out.
pub const USUAL: [f64; FP8_SCALES.len()] =
    [0.5, 1.5, 0.75, 256.0, 1.0 / 256.0, 4.0, 0.25, 0.625, 64.0, 1.0 / 64.0, 3.0, 2.0, 5.0];

/// In 16 bits they are all 1.
pub struct Scales([f64; FP8_SCALES.len()]);

impl Scales {
    pub fn new(at: &Operands) -> Result<Scales> {
        let mut scales = [1.0; FP8_SCALES.len()];
        for (port, scale) in (ports::SCALES..).zip(&mut scales) {
            *scale = at.optional(port)?.map_or(1.0, |values| values[0]);
        }
        Ok(Scales(scales))
    }

    /// The product of those with these names.
    pub fn of(&self, names: &str) -> f64 {
        let named = FP8_SCALES
            .iter()
            .zip(self.0)
            .filter(|(name, _)| names.split(' ').any(|it| it == **name));
        named.map(|(_, scale)| scale).product()
    }

    /// For o, or for dq, dk and dv: what makes it real, and what it is then stored times.
    pub fn factors(&self, is_backward: bool) -> Vec<[f64; 2]> {
        let of_weights = |other| self.of("scale_s descale_s") * self.of(other);
        if !is_backward {
            return vec![[of_weights("descale_v"), self.of("scale_o")]];
        }
        let of_scores = self.of("descale_v descale_do scale_dp descale_dp");
        vec![
            [of_scores / self.of("descale_q"), self.of("scale_dq")],
            [of_scores / self.of("descale_k"), self.of("scale_dk")],
            [of_weights("descale_do"), self.of("scale_dv")],
        ]
    }

    /// Scales the results, and adds the largest magnitudes. `peak` is that of the weights, or of the gradient of q·kᵀ.
    pub fn apply(&self, is_backward: bool, results: &mut Vec<Vec<f64>>, peak: f64) {
        let of_scores = self.of("descale_v descale_do");
        let mut peaks = vec![if is_backward {
            peak * of_scores / self.of("descale_q descale_k")
        } else {
            peak
        }];
        let factors = self.factors(is_backward);
        for (values, [real, stored]) in results.iter_mut().zip(&factors) {
            peaks.push(real.abs() * values.iter().fold(0.0, |peak, value| value.abs().max(peak)));
            values
                .iter_mut()
                .filter(|value| !value.is_nan())
                .for_each(|value| *value *= real * stored);
        }
        let other_gradients = results.iter_mut().skip(factors.len()).filter(|_| is_backward);
        other_gradients.flatten().for_each(|value| *value *= of_scores);
        results.extend(peaks.into_iter().map(|peak| vec![peak]));
    }
}
