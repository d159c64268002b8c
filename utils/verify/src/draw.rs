//! Seeded values for one input. The same seed gives the same on every machine and in every layout.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudnn::DataType;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::storage::Storage;

/// Each chunk has its own random stream, so the thread count changes nothing.
const CHUNK: usize = 1 << 14;

/// Values by tensor name, each in logical order.
pub type Tensors = BTreeMap<String, Arc<Vec<f64>>>;

/// What inputs are filled with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fill {
    /// Signed, bell-shaped values.
    #[default]
    Normal,
    /// −2 to 2, which are easy to follow by hand.
    Integers,
    /// Bell-shaped, but a quarter are zero and one in 64 is sixteen times as large.
    Extreme,
}

impl std::fmt::Display for Fill {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::str::FromStr for Fill {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Fill, Self::Err> {
        Fill::deserialize(serde::de::value::StrDeserializer::new(&text.trim().to_lowercase()))
    }
}

/// How an input's values come about.
#[derive(Debug, Clone, PartialEq)]
pub enum Draw {
    /// Bell-shaped around 0, with this standard deviation.
    Normal(f64),
    /// From half of this value to one and a half times it, as a variance must be.
    Positive(f64),
    /// These values, repeated to fill the tensor, as lengths are.
    Given(Vec<f64>),
    /// Computed from the other inputs, as a forward pass's results are.
    Derived,
    /// −1 or 1.
    Signs,
    /// Signs among so many zeros that a sum of this many elements stays exact.
    Sparse(u64),
    /// In each run of `row` elements, `count` signs among zeros.
    #[allow(missing_docs)]
    PerRow { count: u64, row: u64 },
}

/// An input's two draws.
#[derive(Debug, Clone, PartialEq)]
pub struct Draws {
    /// Its values as a user would have them.
    pub usual: Draw,
    /// Its values when the check wants sums that no rounding can change, if those are others.
    pub exact: Option<Draw>,
}

/// Which of their two draws the inputs get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Usual(Fill),
    /// With about `budget` products in a sum that are not zero.
    Exact {
        budget: u64,
    },
}

impl Draws {
    /// Pairs the two.
    pub fn new(usual: Draw, exact: impl Into<Option<Draw>>) -> Draws {
        Draws { usual, exact: exact.into() }
    }

    /// The same values on every trial.
    pub fn given(values: impl IntoIterator<Item = f64>) -> Draws {
        Draws::new(Draw::Given(values.into_iter().collect()), None)
    }

    /// Bell-shaped values that use some of a type's range, and signs.
    pub(crate) fn plain(dtype: DataType) -> Draws {
        Draws::new(Draw::Normal(if dtype.roundoff() == 0.0 { 30.0 } else { 1.0 }), Draw::Signs)
    }

    pub(crate) fn are_whole_when_exact(&self) -> bool {
        match self.exact.as_ref().unwrap_or(&self.usual) {
            Draw::Signs | Draw::Sparse(_) | Draw::PerRow { .. } => true,
            Draw::Given(values) => values.iter().all(|value| value.fract() == 0.0),
            Draw::Normal(_) | Draw::Positive(_) | Draw::Derived => false,
        }
    }

    /// The values of the tensor with this name, rounded to its type.
    pub(crate) fn values(&self, name: &str, storage: &Storage, seed: u64, kind: Kind) -> Vec<f64> {
        let exact = self.exact.as_ref().filter(|_| matches!(kind, Kind::Exact { .. }));
        let draw = exact.unwrap_or(&self.usual);
        let key = Sha256::new().chain_update(seed.to_le_bytes()).chain_update(name).finalize();
        let (dtype, mut values) = (storage.dtype(), vec![0.0; storage.elements() as usize]);
        let length = if let Draw::PerRow { row, .. } = draw { *row as usize } else { CHUNK };
        let sign = |random: &mut ChaCha8Rng| if random.random() { 1.0 } else { -1.0 };
        values.par_chunks_mut(length).enumerate().for_each(|(stream, chunk)| {
            let random = &mut ChaCha8Rng::from_seed(key.into());
            random.set_stream(stream as u64);
            match (draw, kind) {
                (Draw::Normal(_), Kind::Usual(Fill::Integers)) => {
                    chunk.fill_with(|| random.random_range(-2..=2).into());
                }
                (Draw::Normal(spread), Kind::Usual(Fill::Extreme)) => chunk.fill_with(|| {
                    let factor = match random.random_range(0..64) {
                        0 => 16.0,
                        1..=16 => 0.0,
                        _ => 1.0,
                    };
                    factor * spread * random.sample::<f64, _>(StandardNormal)
                }),
                (Draw::Normal(spread), _) => {
                    chunk.fill_with(|| spread * random.sample::<f64, _>(StandardNormal))
                }
                (Draw::Positive(size), _) => {
                    chunk.fill_with(|| size * random.random_range(0.5..1.5))
                }
                (Draw::Given(given), _) => {
                    chunk
                        .iter_mut()
                        .zip(stream * CHUNK..)
                        .for_each(|(value, at)| *value = given[at % given.len()]);
                }
                (Draw::Derived, _) => {}
                (&Draw::Sparse(terms), Kind::Exact { budget }) if terms > budget => {
                    let share = budget as f64 / terms as f64;
                    chunk.fill_with(|| if random.random_bool(share) { sign(random) } else { 0.0 });
                }
                (Draw::Signs | Draw::Sparse(_), _) => chunk.fill_with(|| sign(random)),
                (&Draw::PerRow { count, .. }, _) => {
                    chunk.iter_mut().take(count as usize).for_each(|value| *value = sign(random));
                    chunk.shuffle(random);
                }
            }
            chunk.iter_mut().for_each(|value| *value = dtype.round(*value));
        });
        values
    }
}

#[cfg(test)]
mod tests {
    use cudnn::{Layout, TensorSpec};

    use super::*;

    fn drawn(name: &str, draw: Draw, seed: u64, kind: Kind) -> Vec<f64> {
        let spec = TensorSpec::new(DataType::F16, &[2, CHUNK as u64], Layout::ChannelsFirst);
        Draws::new(draw, None).values(name, &spec.into(), seed, kind)
    }

    #[test]
    fn a_seed_fixes_the_values() {
        let of = |name, seed, fill| drawn(name, Draw::Normal(1.0), seed, Kind::Usual(fill));
        let (x, w) = (of("x", 1, Fill::Normal), of("w", 1, Fill::Normal));
        let picked = (&x[..2], x[CHUNK], w[0], &of("x", 1, Fill::Integers)[..6]);
        assert_eq!(
            format!("{picked:?}"),
            "([1.7294921875, 0.76708984375], -0.49072265625, -1.0400390625, [1.0, 2.0, 1.0, 2.0, -1.0, -2.0])"
        );
        assert_ne!(of("x", 2, Fill::Normal), x);
    }

    #[test]
    fn exact_draws_keep_to_their_budgets() {
        let nonzero = |values: &[f64]| values.iter().filter(|value| value.abs() == 1.0).count();
        let of = |draw| drawn("x", draw, 1, Kind::Exact { budget: 1024 });
        assert!((900..1150).contains(&nonzero(&of(Draw::Sparse(2 * CHUNK as u64)))));
        assert_eq!(nonzero(&of(Draw::Sparse(1000))), 2 * CHUNK);
        assert!(of(Draw::PerRow { count: 3, row: 8 }).chunks(8).all(|row| nonzero(row) == 3));
    }
}
