//! Timing work on the GPU. Plans are ranked by [`cudnn::find`].

use gpu::{Gpu, Timer, Timing};
use verify::Launch;

/// Rounds for a figure that is reported.
pub const ROUNDS: usize = 15;

/// Lets the GPU idle, so that the next figure does not depend on the load that came before it.
pub fn rest() {
    std::thread::sleep(std::time::Duration::from_millis(100));
}

/// Times each run, all in the same rounds.
pub fn side_by_side<const N: usize>(gpu: &Gpu, runs: [Launch; N]) -> cudnn::Result<[Timing; N]> {
    let timers = runs.iter().map(|run| Timer::new(gpu, *run)).collect::<Result<Vec<_>, _>>()?;
    let timings = Timing::with_rests(&timers, ROUNDS)?;
    Ok(std::array::from_fn(|index| timings[index]))
}
