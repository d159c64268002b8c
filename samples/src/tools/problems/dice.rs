//! Seeded draws for random problems. They lean to the edges, where kernels have their special cases.

use itertools::Itertools;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub struct Dice(ChaCha8Rng);

impl Dice {
    /// Each `stream` of a seed is independent of the others.
    pub fn new(seed: u64, stream: u64) -> Dice {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(stream);
        Dice(random)
    }

    /// True about once in so many times.
    pub fn one_in(&mut self, times: u32) -> bool {
        self.0.random_ratio(1, times)
    }

    /// One of these. Repeat an item to favour it.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items.choose(&mut self.0).expect("there is something to pick").clone()
    }

    pub fn between(&mut self, least: u64, most: u64) -> u64 {
        self.0.random_range(least..=most)
    }

    /// From 1 to `most`: often 1, tiny, a tile's size or one off that.
    pub fn size(&mut self, most: u64) -> u64 {
        let tile = self.pick(&[8, 16, 32, 64, 128]);
        let tiles = tile * self.between(1, (most / tile).clamp(1, 5));
        let size = match self.between(0, 9) {
            0 => 1,
            1 => self.between(2, 7),
            2..=5 => tiles,
            6 | 7 => tiles + self.pick(&[0, 2]) - 1,
            _ => self.between(1, most),
        };
        if size > most { self.between(1, most) } else { size }
    }

    /// Like [`Self::size`], and mostly a multiple of 8, since many engines take no other.
    pub fn aligned(&mut self, most: u64) -> u64 {
        let size = self.size(most);
        if self.one_in(4) { size } else { size.next_multiple_of(8) }
    }

    /// So many draws, with commas between.
    pub fn list(&mut self, count: u64, draw: impl Fn(&mut Dice) -> u64) -> String {
        (0..count).map(|_| draw(self)).join(",")
    }

    /// `flag` about once in so many times, and else nothing.
    pub fn maybe(&mut self, times: u32, flag: impl FnOnce(&mut Dice) -> String) -> String {
        if self.one_in(times) { flag(self) } else { String::new() }
    }
}
