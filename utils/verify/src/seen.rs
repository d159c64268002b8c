//! Remembering recent runs. Many plans of a graph give the same bits, and those need one comparison.

use std::cell::RefCell;
use std::collections::VecDeque;

use cudnn::{Result, TensorSpec};

const MOST_RUNS: usize = 16;
/// Each element is also kept as an f64, so these take 64 MiB more.
const MOST_ELEMENTS: u64 = 8 << 20;

/// All that a comparison depends on.
#[derive(Clone, PartialEq)]
pub struct Written {
    pub trial: u64,
    /// Each with its name and its layout.
    pub tensors: Vec<(String, TensorSpec, Vec<u8>)>,
}

/// The latest comes first.
pub struct Seen<T>(RefCell<VecDeque<(Written, T)>>);

impl<T> Default for Seen<T> {
    fn default() -> Self {
        Seen(RefCell::default())
    }
}

impl<T: Clone> Seen<T> {
    /// What `make` gives for this run, or gave for an equal one.
    pub fn get_or(&self, written: Written, make: impl FnOnce(Written) -> Result<T>) -> Result<T> {
        let elements = written.tensors.iter().map(|(_, spec, _)| spec.elements()).sum::<u64>();
        let room = MOST_RUNS.min((MOST_ELEMENTS / elements.max(1)) as usize);
        if room == 0 {
            return make(written);
        }
        let mut runs = self.0.borrow_mut();
        let same = runs.iter().position(|(other, _)| *other == written);
        let made = match same.and_then(|place| runs.remove(place)) {
            Some((_, made)) => made,
            None => make(written.clone())?,
        };
        runs.push_front((written, made.clone()));
        runs.truncate(room);
        Ok(made)
    }
}

#[cfg(test)]
mod tests {
    use cudnn::{DataType, Layout};

    use super::*;

    #[test]
    fn only_the_same_bits_of_the_same_trial_and_layout_are_known() {
        let (seen, mut count) = (Seen::default(), 0);
        let mut number = |trial, name: &str, layout, last_byte| {
            let spec = TensorSpec::new(DataType::I8, &[1, 2, 1, 2], layout);
            let tensors = vec![(name.to_owned(), spec, vec![0, 0, 0, last_byte])];
            count += 1;
            seen.get_or(Written { trial, tensors }, |_| Ok(count)).unwrap()
        };
        let (first, last) = (Layout::ChannelsFirst, Layout::ChannelsLast);
        let runs = [(0, "y", first, 0), (1, "y", first, 0), (0, "z", first, 0), (0, "y", last, 0)];
        let all = runs.into_iter().chain([(0, "y", first, 1)]).chain(runs);
        let numbers = all.map(|(trial, name, layout, byte)| number(trial, name, layout, byte));
        assert_eq!(Vec::from_iter(numbers), [1, 2, 3, 4, 5, 1, 2, 3, 4]);
    }
}
