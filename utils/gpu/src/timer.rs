use std::ffi::c_uint;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaEvent, sys};

use crate::{Company, Driver, Error, Gpu, Recording, Result};

/// Work shorter than this is repeated to about this length, far above the events' resolution.
const SAMPLE_MICROS: f64 = 300.0;
const MAX_REPEATS: usize = 16;
/// Past this length, the tens of microseconds that a launch takes the host no longer show.
const LONG_MICROS: f64 = 5000.0;
const BUDGET_MICROS: f64 = 50_000.0;
const BURST: Duration = Duration::from_millis(15);
const REST: Duration = Duration::from_millis(45);

/// Times one piece of work, as often as asked.
///
/// Short work is replayed from a CUDA graph, so that launch gaps stay out.
pub struct Timer<'work, E> {
    gpu: Gpu,
    work: &'work dyn Fn() -> Result<(), E>,
    batch: Option<(Recording<'work>, usize)>,
    events: [CudaEvent; 2],
}

impl<'work, E: From<Error>> Timer<'work, E> {
    /// Warms `work` up and prepares to time it. `work` must only queue on `gpu`'s stream.
    pub fn new(gpu: &Gpu, work: &'work dyn Fn() -> Result<(), E>) -> Result<Self, E> {
        let mut timer = Self::without_graph(gpu, work)?;
        let estimate = if Company::hurries() { LONG_MICROS } else { timer.sample()? };
        if estimate < LONG_MICROS {
            let repeats = ((SAMPLE_MICROS / estimate).ceil() as usize).clamp(1, MAX_REPEATS);
            // Work that cannot be captured is still timed, launch by launch.
            timer.batch = Recording::capture(gpu, repeats, work).ok().map(|graph| (graph, repeats));
        }
        Ok(timer)
    }

    /// Like [`Self::new`], but each sample is one plain call, launch gaps included.
    pub fn without_graph(gpu: &Gpu, work: &'work dyn Fn() -> Result<(), E>) -> Result<Self, E> {
        let event = || {
            let with_timing = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
            gpu.stream().context().new_event(with_timing).map_err(Error::from)
        };
        Company::await_turn();
        work()?;
        Ok(Timer { gpu: gpu.clone(), work, batch: None, events: [event()?, event()?] })
    }

    /// Measures once, and returns the microseconds that one run of the work took.
    pub fn sample(&self) -> Result<f64, E> {
        let Some((graph, repeats)) = &self.batch else { return self.between_events(self.work) };
        // A replay ahead of the first event keeps the GPU busy while the timed one is launched.
        graph.replay()?;
        Ok(self.between_events(&|| Ok(graph.replay()?))? / *repeats as f64)
    }

    fn between_events(&self, work: &dyn Fn() -> Result<(), E>) -> Result<f64, E> {
        let [start, stop] = &self.events;
        start.record(self.gpu.stream()).map_err(Error::from)?;
        work()?;
        stop.record(self.gpu.stream()).map_err(Error::from)?;
        Ok(elapsed_micros(start, stop)?)
    }
}

/// What several samples of one piece of work come to.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The median, in microseconds.
    pub micros: f64,
    /// The least, which another process is least likely to have lengthened.
    pub least: f64,
    /// Half the interquartile range, over the median.
    pub spread: f64,
    /// How many samples it rests on.
    pub samples: usize,
}

impl Timing {
    /// Summarises samples, if there are any.
    pub fn of(mut samples: Vec<f64>) -> Option<Timing> {
        samples.sort_by(f64::total_cmp);
        let (count, quarter) = (samples.len(), samples.len() / 4);
        let micros = (samples.get(count / 2)? + samples[(count - 1) / 2]) / 2.0;
        let spread = (samples[count - 1 - quarter] - samples[quarter]) / 2.0 / micros;
        Some(Timing { micros, least: samples[0], spread, samples: count })
    }

    /// Samples each timer once in each round, so that a change of clock speed affects all alike.
    ///
    /// There is at least one round. Work that has had 50 ms sits out the rest: its noise is small.
    pub fn in_rounds<'a, 'work: 'a, E: From<Error> + 'work>(
        timers: impl IntoIterator<Item = &'a Timer<'work, E>>,
        rounds: usize,
    ) -> Result<Vec<Timing>, E> {
        Self::paced(timers, rounds, Duration::MAX)
    }

    /// Like [`Self::in_rounds`], with a rest after every 15 ms of work.
    ///
    /// Some 40 ms of heavy work take a GPU to its power limit, which lowers its clock by up to a
    /// sixth. Without rests, a figure would depend on how many others were timed beside it.
    pub fn with_rests<'a, 'work: 'a, E: From<Error> + 'work>(
        timers: impl IntoIterator<Item = &'a Timer<'work, E>>,
        rounds: usize,
    ) -> Result<Vec<Timing>, E> {
        Self::paced(timers, rounds, BURST)
    }

    fn paced<'a, 'work: 'a, E: From<Error> + 'work>(
        timers: impl IntoIterator<Item = &'a Timer<'work, E>>,
        rounds: usize,
        burst: Duration,
    ) -> Result<Vec<Timing>, E> {
        let (rounds, burst) = if Company::hurries() { (1, Duration::MAX) } else { (rounds, burst) };
        let mut rested = Instant::now();
        let timers: Vec<_> = timers.into_iter().collect();
        let mut samples = vec![Vec::new(); timers.len()];
        for _ in 0..rounds.max(1) {
            for (timer, samples) in timers.iter().zip(&mut samples) {
                if samples.iter().sum::<f64>() < BUDGET_MICROS {
                    if rested.elapsed() > burst {
                        std::thread::sleep(REST);
                        rested = Instant::now();
                    }
                    samples.push(timer.sample()?);
                }
            }
        }
        Ok(samples.into_iter().filter_map(Timing::of).collect())
    }
}

/// cudarc's `elapsed_ms` binds a version of this call that needs a 12.8 driver.
fn elapsed_micros(start: &CudaEvent, stop: &CudaEvent) -> Result<f64> {
    type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> c_uint;
    stop.synchronize()?;
    let mut millis = 0.0;
    // SAFETY: this is the function's C signature, and both events are live and complete.
    let code = unsafe {
        let elapsed = Driver::load()?.function::<Elapsed>("cuEventElapsedTime")?;
        elapsed(&mut millis, start.cu_event(), stop.cu_event())
    };
    match code {
        0 => Ok(f64::from(millis) * 1e3),
        code => Err(Error::Cuda { code, name: "cuEventElapsedTime failed".into() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let timing = Timing::of(vec![10.0, 900.0, 9.0, 11.0, 8.0]);
        assert_eq!(timing, Some(Timing { micros: 10.0, least: 8.0, spread: 0.1, samples: 5 }));
        assert_eq!(Timing::of(Vec::new()), None);
    }
}
