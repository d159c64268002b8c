//! Seeded input data. The same seed gives the same values on every machine and in every layout.

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::ops::tensor::{Draw, TensorDef, Tensors};
use crate::ops::workload::Workload;

/// Each chunk has its own random stream, so the thread count changes nothing.
const CHUNK: usize = 1 << 14;

/// What inputs are filled with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fill {
    /// Signed, bell-shaped values.
    Normal,
    /// −2 to 2, which are easy to follow by hand.
    Integers,
    /// Bell-shaped, but a quarter are zero and one in 64 is sixteen times as large.
    Extreme,
}

crate::spelled!(Fill { Normal: "normal", Integers: "integers", Extreme: "extreme" });

/// Which of their two draws the inputs get.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Usual(Fill),
    /// With about `budget` products in a sum that are not zero.
    Exact {
        budget: u64,
    },
}

/// Values for each input, rounded to its type.
pub fn generate(workload: &dyn Workload, seed: u64, kind: Kind) -> Tensors {
    let of = |tensor: &TensorDef| {
        let input = tensor.input.as_ref()?;
        let exact = input.exact.as_ref().filter(|_| matches!(kind, Kind::Exact { .. }));
        Some((tensor.name, values(tensor, exact.unwrap_or(&input.usual), seed, kind)))
    };
    derived(workload, workload.tensors().iter().filter_map(of).collect(), kind)
}

/// The values of an input that the problem itself fixes.
pub fn given(tensor: &TensorDef) -> Option<Vec<f64>> {
    let draw @ Draw::Given(_) = &tensor.input.as_ref()?.usual else { return None };
    Some(values(tensor, draw, 0, Kind::Usual(Fill::Normal)))
}

/// Completes inputs with those that follow from them.
pub fn derived(workload: &dyn Workload, mut inputs: Tensors, kind: Kind) -> Tensors {
    workload.derive(&mut inputs, matches!(kind, Kind::Exact { .. }));
    let is_derived = |tensor: &&TensorDef| {
        tensor.input.as_ref().is_some_and(|input| input.usual == Draw::Derived)
    };
    for TensorDef { name, storage, .. } in workload.tensors().iter().filter(is_derived) {
        inputs
            .get_mut(name)
            .into_iter()
            .flatten()
            .for_each(|value| *value = storage.dtype.round(*value));
    }
    inputs
}

fn values(tensor: &TensorDef, draw: &Draw, seed: u64, kind: Kind) -> Vec<f64> {
    let key = Sha256::new().chain_update(seed.to_le_bytes()).chain_update(tensor.name).finalize();
    let (dtype, mut values) = (tensor.storage.dtype, vec![0.0; tensor.storage.elements() as usize]);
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
                dtype.round(factor * spread * random.sample::<f64, _>(StandardNormal))
            }),
            (Draw::Normal(spread), _) => {
                chunk.fill_with(|| dtype.round(spread * random.sample::<f64, _>(StandardNormal)));
            }
            (Draw::Positive(size), _) => {
                chunk.fill_with(|| dtype.round(size * random.random_range(0.5..1.5)));
            }
            (Draw::Given(given), _) => {
                let mut at = stream * CHUNK..;
                chunk.fill_with(|| given[at.next().unwrap_or(0) % given.len()]);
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
    });
    values
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numbers::dims::{Layout, Storage};
    use crate::numbers::dtype::DType;

    fn drawn(name: &'static str, draw: Draw, seed: u64, kind: Kind) -> Vec<f64> {
        let storage = Storage::new(DType::F16, Layout::Nchw, &[2, CHUNK as u64]);
        values(&TensorDef::input(name, storage, draw.clone(), None), &draw, seed, kind)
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
