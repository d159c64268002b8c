//! Noticing another process's work, which takes turns with ours and so spoils a timing.

use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

use crate::{Gpu, Result};

/// Alone, the smallest piece of work is back within tens of microseconds. A turn takes milliseconds.
const WAITED: Duration = Duration::from_micros(400);
/// One or two waits may be the CPU's.
const WAITS: u32 = 3;
const QUIET: Duration = Duration::from_millis(2);

static COMPANY: OnceLock<Company> = OnceLock::new();

/// What a process that was started beside others does about its timings, which they would spoil.
#[derive(Debug, Clone, Copy)]
pub enum Company {
    /// Nobody reads them, so each is one sample, with no graph and no rest.
    Hurry,
    /// This is called before the first, and returns once the others have left the GPU.
    Await(fn()),
}

impl Company {
    /// Holds for the whole process. Only the first call counts.
    pub fn keep(self) {
        COMPANY.get_or_init(|| self);
    }

    pub(crate) fn hurries() -> bool {
        matches!(COMPANY.get(), Some(Company::Hurry))
    }

    /// Waits now, and not before the first timing.
    pub fn await_turn() {
        static AWAITED: Once = Once::new();
        if let Some(Company::Await(wait)) = COMPANY.get() {
            AWAITED.call_once(wait);
        }
    }
}

impl Gpu {
    /// Whether another process is keeping the GPU busy now. It waits for the stream, and takes 2 ms.
    /// A process that [hurries](Company::Hurry) does not look.
    pub fn is_shared(&self) -> Result<bool> {
        if Company::hurries() {
            return Ok(false);
        }
        let probe = self.alloc(4096)?;
        probe.fill(0)?;
        self.synchronize()?;
        waits_its_turn(|| {
            let start = Instant::now();
            probe.fill(0)?;
            self.synchronize().map(|()| start.elapsed())
        })
    }

    /// Waits at most `patience` for other processes to leave the GPU, and says whether they did.
    pub fn wait_until_alone(&self, patience: Duration) -> Result<bool> {
        let start = Instant::now();
        while self.is_shared()? {
            if start.elapsed() >= patience {
                return Ok(false);
            }
            std::thread::sleep(patience / 20);
        }
        Ok(true)
    }
}

fn waits_its_turn(mut round_trip: impl FnMut() -> Result<Duration>) -> Result<bool> {
    let (mut waits, mut quiet) = (0, Duration::ZERO);
    while waits < WAITS && quiet < QUIET {
        match round_trip()? {
            took if took > WAITED => waits += 1,
            took => quiet += took,
        }
    }
    Ok(waits == WAITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hiccup_is_no_neighbour_and_repeated_waits_are() {
        let judge = |first: &[u64]| {
            let mut trips = first.iter().copied().chain(std::iter::repeat(15));
            waits_its_turn(|| Ok(Duration::from_micros(trips.next().unwrap()))).unwrap()
        };
        assert!(!judge(&[]) && !judge(&[15, 9000, 15, 4000]));
        assert!(judge(&[2100, 15, 15, 2100, 15, 2100]));
    }
}
