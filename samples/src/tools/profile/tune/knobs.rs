//! Random values for knobs.

use cudnn::Knob;
use rand::RngExt;
use rand_chacha::ChaCha8Rng;

/// Any value of a short range. Long ranges count slices, where small values matter most.
pub fn draw(knob: &Knob, random: &mut ChaCha8Rng) -> i64 {
    let count = (knob.max - knob.min).max(0) / knob.step + 1;
    let index = if count > 100 {
        (count as f64).powf(random.random()) as i64 - 1
    } else {
        random.random_range(0..count)
    };
    knob.min + index * knob.step
}
