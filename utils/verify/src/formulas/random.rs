//! Random masks. cuDNN does not say how it draws them, so the reference takes a run's own.

use cudnn::{DataType, Result, Step, TensorInfo, TensorRole};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::formula::{Formula, Operands, Sources};
use crate::accuracy::{Accuracy, Exactness, Scale};
use crate::draw::Draws;
use crate::summary::UNDEFINED;

/// The mask that a run drew, if it is whole at the `used` places and has a likely share of ones. Otherwise
/// one of our own, which a faulty run is then found not to match. `sharing` places may have one draw.
pub fn likely_mask(
    at: &Operands,
    length: u64,
    used: impl Iterator<Item = usize> + Clone,
    [probability, sharing]: [f64; 2],
    seed: u64,
) -> Result<Vec<f64>> {
    let drawn = at.random.as_ref().map(|mask| mask.on_host()).transpose()?;
    let bit = |mask: &[f64], place: usize| mask[place].round().clamp(0.0, 1.0);
    let likely = drawn.filter(|mask| {
        let (count, ones) = used
            .clone()
            .fold((0.0, 0.0), |(count, ones), place| (count + 1.0, ones + bit(mask, place)));
        let variance = count * sharing * probability * (1.0 - probability);
        (ones - count * probability).abs() <= 6.0 * variance.sqrt() + 3.0 * sharing
    });
    let (mut mask, mut random) =
        (vec![UNDEFINED; length as usize], ChaCha8Rng::seed_from_u64(seed));
    for place in used {
        mask[place] = likely
            .map_or_else(|| f64::from(random.random_bool(probability)), |drawn| bit(drawn, place));
    }
    Ok(mask)
}

pub fn accuracy_of(mask: &TensorInfo) -> Result<Option<Accuracy>> {
    require!(
        mask.role == TensorRole::Output,
        "the random {} must be an output, or else nothing can be checked with it",
        mask.name
    );
    Ok(Some(Accuracy::new(0, DataType::F32, Exactness::Always)))
}

pub struct Bernoulli<'a>(pub &'a Step, pub f64);

impl Formula for Bernoulli<'_> {
    fn draws(&self, _: usize, _: &Sources) -> Result<Draws> {
        Ok(Draws::given([8.0]))
    }

    fn accuracies(&self, _: &[Accuracy]) -> Result<Vec<Option<Accuracy>>> {
        Ok(vec![accuracy_of(&self.0.outputs[0])?])
    }

    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>> {
        let length = self.0.outputs[0].spec.elements();
        Ok(vec![likely_mask(at, length, 0..length as usize, [self.1, 1.0], 0)?])
    }

    fn scales(&self, _: &Operands) -> Result<Vec<Scale>> {
        Ok(Vec::new())
    }

    fn random_result(&self) -> Option<&TensorInfo> {
        self.0.outputs.first()
    }
}
