//! Checking a graph's plans in the heuristics' order, with little time spent on those far behind.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use common::lesson::Run;
use common::report::json::PlanRow;
use common::report::output;
use common::report::status::Outcome;
use cudnn::VariantPack;
use tools::worker::Watch;

/// From this time on, one plain run times a plan well enough, and more are worth saving.
const LONG: Duration = Duration::from_millis(1);
/// A long plan that is this many times slower than the best keeps the time of its checked run.
const FAR_BEHIND: u32 = 3;
/// One that is this many times slower is not even checked.
pub const HOPELESS: u32 = 200;
/// Stopping a kernel takes a new process, which costs about this much.
const RESTART: Duration = Duration::from_secs(2);

/// Executes a plan.
pub type Execute<'a> = &'a dyn Fn(&VariantPack) -> cudnn::Result<()>;

pub struct Screen<'a> {
    pub run: &'a Run,
    pub watch: &'a Watch,
    /// The time to beat, if there is one yet.
    pub best: Option<Duration>,
    pub hopeless: u32,
    /// The rows that an earlier worker left.
    pub earlier: &'a [PlanRow],
    /// Whether a plan is right, when it is executed in the given way.
    pub is_right: &'a dyn Fn(&VariantPack, Execute) -> Result<bool>,
}

impl Screen<'_> {
    /// The right packs that deserve careful timing. `progress` is called after each plan.
    pub fn contenders(
        mut self,
        packs: &[VariantPack],
        progress: &dyn Fn() -> Result<()>,
    ) -> Result<Vec<VariantPack>> {
        let (sheet, mut right) = (&self.run.sheet, Vec::new());
        for pack in packs {
            if self.is_settled(pack) {
                continue;
            }
            if let Some(took) =
                self.watch.attempt(sheet, pack.plan().tag(), || self.check(pack))?.flatten()
            {
                self.best = self.best.into_iter().chain(took).min();
                sheet.row(pack.plan(), |row| {
                    row.time_us =
                        took.filter(|&took| took >= LONG).map(|took| took.as_secs_f64() * 1e6)
                });
                right.push((took, pack.clone()));
            }
            progress()?;
        }
        let least = right.iter().filter_map(|(took, _)| *took).min().unwrap_or_default();
        Ok(right
            .into_iter()
            .filter(|(took, _)| took.is_none_or(|took| !is_far_behind(took, least)))
            .map(|(_, pack)| pack)
            .collect())
    }

    /// Whether what earlier workers found makes running it needless.
    fn is_settled(&self, pack: &VariantPack) -> bool {
        let (sheet, tag) = (&self.run.sheet, pack.plan().tag());
        let is_behind = |row: &&PlanRow| {
            let times =
                row.time_us.map(|micros| Duration::from_secs_f64(micros / 1e6)).zip(self.best);
            row.tag == *tag && times.is_some_and(|(took, best)| is_far_behind(took, best))
        };
        if let Some(earlier) = self.earlier.iter().find(is_behind) {
            sheet.row(pack.plan(), |row| *row = earlier.clone());
            return true;
        }
        let is_abandoned = self
            .watch
            .abandoned
            .iter()
            .any(|plan| plan.form == sheet.name && plan.tag.engine == tag.engine);
        if is_abandoned {
            sheet.row(pack.plan(), |row| {
                row.reason = Some("not run: another plan of its engine was given up".into())
            });
        }
        is_abandoned
    }

    /// If the plan is right, the time of one run, which is `None` where another process had a hand in it.
    fn check(&self, pack: &VariantPack) -> Result<Option<Option<Duration>>> {
        let (gpu, took) = (self.run.rig()?.memory.gpu(), Cell::new(Duration::ZERO));
        // Beside a short plan even a hopeless one is soon over, and one that is not has hung.
        let limit = self.best.filter(|&best| best >= LONG).map(|best| best * self.hopeless);
        let execute = |pack: &VariantPack| {
            // The call itself may load a kernel, so only the wait after it is the plan's time.
            gpu.synchronize()?;
            common::run::execute(std::slice::from_ref(pack))?;
            limit.map(|limit| self.watch.stop_after(limit.max(RESTART)));
            let (result, wait) = output::timed(|| gpu.synchronize());
            limit.map(|_| self.watch.stop_after(Duration::MAX));
            let wait = match (LONG..RESTART).contains(&wait) && result.is_ok() && gpu.is_shared()? {
                true => Duration::ZERO,
                false => wait,
            };
            took.set(wait);
            match limit.is_some_and(|limit| wait > limit) {
                true => Err(cudnn::Error::NotSupported("it is too slow".into())),
                false => Ok(result?),
            }
        };
        let (is_right, took) = ((self.is_right)(pack, &execute)?, took.get());
        if limit.is_some_and(|limit| took > limit) {
            self.run.sheet.row(pack.plan(), |row| {
                row.conclude(
                    Outcome::Built,
                    Some(format!(
                        "given up at over {} times the best plan's time, and not checked",
                        self.hopeless
                    )),
                );
                row.time_us = Some(took.as_secs_f64() * 1e6);
            });
        }
        Ok(is_right.then_some(Some(took).filter(|took| !took.is_zero())))
    }
}

fn is_far_behind(took: Duration, best: Duration) -> bool {
    took >= LONG && took > best * FAR_BEHIND
}
