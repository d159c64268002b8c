//! Timing several pieces of GPU work fairly.

use gpu::{Gpu, Timer};

/// Work that queues on the GPU's stream.
pub type Run<'a> = &'a dyn Fn() -> cudnn::Result<()>;

/// Slow work stops being sampled after this long: its noise is small anyway.
const BUDGET_MICROS: f64 = 50_000.0;

/// Rounds for a figure that is reported or decides a winner.
pub const CAREFUL: usize = 15;
/// Rounds for sorting many candidates.
pub const ROUGH: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timing {
    /// The median.
    pub micros: f64,
    /// Half the interquartile range, over the median.
    pub spread: f64,
}

impl Timing {
    /// `samples` must not be empty.
    pub fn of(mut samples: Vec<f64>) -> Timing {
        samples.sort_by(f64::total_cmp);
        let (count, quarter) = (samples.len(), samples.len() / 4);
        let micros = (samples[count / 2] + samples[(count - 1) / 2]) / 2.0;
        Timing { micros, spread: (samples[count - 1 - quarter] - samples[quarter]) / 2.0 / micros }
    }
}

/// Lets the GPU idle, so that the next figure does not depend on the load that came before it.
pub fn rest() {
    std::thread::sleep(std::time::Duration::from_millis(100));
}

/// Samples each run once per round, so that a change of clock speed affects all alike.
pub fn interleaved(gpu: &Gpu, runs: &[Run], rounds: usize) -> cudnn::Result<Vec<Timing>> {
    let timers = runs.iter().map(|run| Timer::new(gpu, *run)).collect::<Result<Vec<_>, _>>()?;
    sample(&timers, rounds)
}

/// Like [`interleaved`], with the caller's timers.
pub fn sample(timers: &[Timer<cudnn::Error>], rounds: usize) -> cudnn::Result<Vec<Timing>> {
    let mut samples = vec![Vec::new(); timers.len()];
    for _ in 0..rounds {
        for (timer, samples) in timers.iter().zip(&mut samples) {
            if samples.iter().sum::<f64>() < BUDGET_MICROS {
                samples.push(timer.sample()?);
            }
        }
    }
    Ok(samples.into_iter().map(Timing::of).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        assert_eq!(
            Timing::of(vec![10.0, 900.0, 9.0, 11.0, 8.0]),
            Timing { micros: 10.0, spread: 0.1 }
        );
    }
}
