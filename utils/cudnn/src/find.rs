use std::str::FromStr;

use gpu::Timer;

use crate::{Error, Handle, Plan, Result, VariantPack};

const MAX_SAMPLES: usize = 100;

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
            _ => Err(Error::Invalid(
                "the techniques are once, median-of-three and until-stable".into(),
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
}

/// Times each pack and returns them fastest first. It overwrites their outputs and checks none.
///
/// A plan that declines to execute is left out. Any other failure ends the search.
pub fn find(handle: &Handle, packs: &[VariantPack], sampling: Sampling) -> Result<Vec<Timed>> {
    let mut ranking = Vec::new();
    for (index, pack) in packs.iter().enumerate() {
        let execute = || pack.execute(handle);
        let timer = Timer::new(handle.gpu(), &execute);
        match timer.and_then(|timer| sampling.measure(|| timer.sample())) {
            Ok((micros, samples)) => {
                ranking.push(Timed { plan: pack.plan().clone(), index, micros, samples });
            }
            Err(error) if error.is_not_supported() => {}
            Err(error) => return Err(error),
        }
    }
    ranking.sort_by(|a, b| a.micros.total_cmp(&b.micros));
    Ok(ranking)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(sampling: Sampling, times: impl IntoIterator<Item = f64>) -> (f64, usize) {
        let mut times = times.into_iter();
        sampling.measure(|| times.next().ok_or("drew too many samples")).unwrap()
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
