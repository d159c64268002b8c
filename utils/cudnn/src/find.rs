use std::str::FromStr;
use std::sync::atomic::Ordering;

use gpu::{Timer, Timing};
use itertools::Itertools;

use crate::{Error, Handle, Plan, Result, VariantPack, vote};

const MAX_SAMPLES: usize = 100;
const FIRST_ROUNDS: usize = 3;
const FINALISTS: usize = 3;
const FINAL_ROUNDS: usize = 15;
/// A median this many times its least sample was lengthened from outside.
const UNSTEADY: f64 = 2.0;

/// How often [`find`] times each plan, after one warm-up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sampling {
    /// One sample.
    Once,
    /// The middle of three.
    MedianOfThree,
    /// The best, sampling on while a sample beats it by 5%, up to 100 times.
    UntilStable,
    /// All plans take turns for three rounds, and the best three for fifteen more, so that a change
    /// of clock speed favours none. It is the slowest of these, and the one to trust.
    Race,
}

impl Sampling {
    /// Draws samples by this rule. Returns the time and how many samples it took.
    pub fn measure<E>(self, mut sample: impl FnMut() -> Result<f64, E>) -> Result<(f64, usize), E> {
        let first = sample()?;
        match self {
            Sampling::Once => Ok((first, 1)),
            Sampling::MedianOfThree => {
                let mut times = [first, sample()?, sample()?];
                times.sort_by(f64::total_cmp);
                Ok((times[1], 3))
            }
            Sampling::Race => {
                let rest = (1..FINAL_ROUNDS).map(|_| sample());
                let samples = [Ok(first)].into_iter().chain(rest).collect::<Result<_, E>>()?;
                Ok((Timing::of(samples).map_or(first, |timing| timing.micros), FINAL_ROUNDS))
            }
            Sampling::UntilStable => {
                let mut best = first;
                for count in 2..=MAX_SAMPLES {
                    let time = sample()?;
                    if time >= 0.95 * best {
                        return Ok((best.min(time), count));
                    }
                    best = time;
                }
                Ok((best, MAX_SAMPLES))
            }
        }
    }
}

impl FromStr for Sampling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "once" => Ok(Sampling::Once),
            "median-of-three" => Ok(Sampling::MedianOfThree),
            "until-stable" => Ok(Sampling::UntilStable),
            "race" => Ok(Sampling::Race),
            _ => Err(Error::Invalid(
                "the techniques are once, median-of-three, until-stable and race".into(),
            )),
        }
    }
}

/// One plan's result in [`find`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Timed {
    /// The plan.
    pub plan: Plan,
    /// Its position among the packs that were given.
    pub index: usize,
    /// Microseconds for one execution.
    pub micros: f64,
    /// How many samples that figure rests on.
    pub samples: usize,
    /// After a race: half the interquartile range of those samples, over their median.
    pub spread: Option<f64>,
}

/// Times each pack and returns them fastest first, without any that the other engines show to be wrong.
///
/// First each plan runs once on made-up inputs, in new memory for each of its tensors. One that writes
/// outside its outputs or leaves part of one unwritten is left out, and so is one whose result is not that of most engines of its graph.
/// A tie is [`Error::Disagreement`]. The rest go to [`rank`].
pub fn find(handle: &Handle, packs: &[VariantPack], sampling: Sampling) -> Result<Vec<Timed>> {
    let sound = vote::majority(packs)?;
    let mut ranking =
        rank(handle, &sound.iter().map(|&at| packs[at].clone()).collect_vec(), sampling)?;
    ranking.iter_mut().for_each(|timed| timed.index = sound[timed.index]);
    Ok(ranking)
}

/// Like [`find`], for plans that have been checked already. It overwrites their outputs and reads none.
///
/// A plan that declines to execute is left out. Any other failure ends the search.
///
/// If another process uses the GPU meanwhile, all are timed again. If it still does, each plan gets
/// the least of its samples, and says so with [`Plan::was_timed_on_a_busy_gpu`].
pub fn rank(handle: &Handle, packs: &[VariantPack], sampling: Sampling) -> Result<Vec<Timed>> {
    let (gpu, runs) = (handle.gpu(), packs.iter().map(|pack| move || pack.execute(handle)));
    let (runs, mut indices, mut timers) = (runs.collect_vec(), Vec::new(), Vec::new());
    for (index, run) in runs.iter().enumerate() {
        match Timer::new(gpu, run) {
            Err(error) if error.is_not_supported() => continue,
            timer => timers.push(timer?),
        }
        indices.push(index);
    }
    let (mut times, mut tries) = (None, 0);
    while times.is_none() && tries < 2 && !gpu.is_shared()? {
        let (measured, is_steady) = time_all(&timers, sampling)?;
        tries += 1;
        // A plan that is unsteady both times is so by nature.
        times = (!gpu.is_shared()? && (is_steady || tries == 2)).then_some(measured);
    }
    let is_busy = times.is_none();
    let least = || -> Result<Vec<Measured>> {
        let timings = Timing::in_rounds(&timers, FINAL_ROUNDS)?;
        Ok(timings.iter().map(|timing| (timing.least, timing.samples, None)).collect())
    };
    let timed = |(index, (micros, samples, spread)): (usize, Measured)| {
        let plan = packs[index].plan().clone();
        plan.0.was_timed_on_a_busy_gpu.store(is_busy, Ordering::Relaxed);
        Timed { plan, index, micros, samples, spread }
    };
    let ranking = indices.into_iter().zip(times.map_or_else(least, Ok)?).map(timed);
    Ok(ranking.sorted_by(|a, b| a.micros.total_cmp(&b.micros)).collect())
}

/// A time, how many samples it rests on, and their spread.
type Measured = (f64, usize, Option<f64>);

/// Also says whether no plan's samples hint at a better time than the winner's.
fn time_all(timers: &[Timer<Error>], sampling: Sampling) -> Result<(Vec<Measured>, bool)> {
    if sampling != Sampling::Race {
        let times = timers.iter().map(|timer| sampling.measure(|| timer.sample()));
        return Ok((times.map_ok(|(micros, count)| (micros, count, None)).try_collect()?, true));
    }
    let timings = race(timers.len(), |entrants, rounds| {
        let timers = entrants.iter().map(|&entrant| &timers[entrant]);
        match rounds {
            FIRST_ROUNDS => Timing::in_rounds(timers, rounds),
            _ => Timing::with_rests(timers, rounds),
        }
    })?;
    let best = timings.iter().map(|timing| timing.micros).fold(f64::INFINITY, f64::min);
    let is_steady = timings.iter().all(|it| it.least >= best || it.micros < UNSTEADY * it.least);
    let times = timings.iter().map(|it| (it.micros, it.samples, Some(it.spread)));
    Ok((times.collect(), is_steady))
}

/// Times all entrants roughly, and the leaders again until the fastest has been timed with care.
fn race(
    count: usize,
    mut time: impl FnMut(&[usize], usize) -> Result<Vec<Timing>>,
) -> Result<Vec<Timing>> {
    let everyone = (0..count).collect_vec();
    let (mut timings, mut was_finalist) = (time(&everyone, FIRST_ROUNDS)?, vec![false; count]);
    loop {
        let order = (0..count).sorted_by(|&a, &b| timings[a].micros.total_cmp(&timings[b].micros));
        let leaders = order.take(FINALISTS).collect_vec();
        if leaders.first().is_none_or(|&leader| was_finalist[leader]) {
            return Ok(timings);
        }
        for (&leader, timing) in leaders.iter().zip(time(&leaders, FINAL_ROUNDS)?) {
            (timings[leader], was_finalist[leader]) = (timing, true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(sampling: Sampling, times: impl IntoIterator<Item = f64>) -> (f64, usize) {
        let mut times = times.into_iter();
        sampling.measure(|| times.next().ok_or("drew too many samples")).unwrap()
    }

    #[test]
    fn lucky_first_rounds_do_not_win_a_race() {
        let (lucky, real) = ([1.0, 2.0, 3.0, 6.0, 7.0], [9.0, 9.0, 9.0, 5.0, 7.0]);
        let timings = race(5, |entrants, rounds| {
            let times = if rounds == FIRST_ROUNDS { lucky } else { real };
            Ok(entrants.iter().filter_map(|&at| Timing::of(vec![times[at]; rounds])).collect())
        });
        assert_eq!(timings.unwrap().iter().map(|timing| timing.micros).collect_vec(), real);
    }

    #[test]
    fn each_technique_follows_its_rule() {
        assert_eq!(measure(Sampling::Once, [9.0]), (9.0, 1));
        assert_eq!(measure(Sampling::MedianOfThree, [9.0, 1.0, 5.0]), (5.0, 3));
        assert_eq!(measure(Sampling::UntilStable, [100.0, 80.0, 70.0, 69.0]), (69.0, 4));
        assert_eq!(measure(Sampling::UntilStable, [100.0, 300.0]), (100.0, 2));
        assert_eq!(measure(Sampling::UntilStable, (0..).map(|i| 0.5f64.powi(i))).1, 100);
    }
}
