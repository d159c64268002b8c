//! Checking and timing plans in the check's own memory. Every lesson and tool comes through here.

use anyhow::{Context, Result, bail, ensure};
use cudnn::defects::{self, Symptom};
use cudnn::{Plan, Sampling, VariantPack};
use gpu::Buffer;
use itertools::Itertools;
use verify::Job;

use super::state::Run;
use super::stop::{self, Stop};
use super::{kernel_names, timing};
use crate::report::status::{Outcome, Status};
use crate::report::{blame, output};

/// The warning of a run whose timings another process disturbed.
pub const BUSY_GPU: &str = "another process is using this GPU. Each time is the least of its samples and may still be too long, so no winner is cached";

/// Packs that run one after another.
pub type Chain = Vec<VariantPack>;

/// Queues each pack in turn.
pub fn execute(packs: &[VariantPack]) -> cudnn::Result<()> {
    let no_gpu = || cudnn::Error::Invalid("there is no GPU".into());
    packs.iter().try_for_each(|pack| {
        pack.execute(pack.plan().graph().target().handle().ok_or_else(no_gpu)?)
    })
}

impl Run {
    /// Binds each plan to the buffers and constants that have its tensors' names, or to those given `instead`,
    /// and all to one workspace. A plan whose workspace does not fit in the free memory is left out.
    pub fn bind_all(&self, plans: &[Plan], instead: &[(&str, Buffer)]) -> Result<Vec<VariantPack>> {
        let memory = &self.rig()?.memory;
        let room = memory.room_for_workspace()?;
        let (fitting, too_big): (Vec<_>, Vec<_>) =
            plans.iter().partition(|plan| plan.workspace_bytes() <= room);
        for plan in too_big {
            let reason =
                format!("its workspace does not fit in the {} that is free", output::bytes(room));
            self.sheet.row(plan, |row| row.conclude(Outcome::Filtered, Some(reason)));
        }
        memory.workspace(fitting.iter().map(|plan| plan.workspace_bytes()).max().unwrap_or(0))?;
        Ok(fitting.iter().map(|plan| memory.bind(plan, instead)).try_collect()?)
    }

    /// Binds plans that run in order. None may be left out.
    pub fn bind_chain(&self, plans: &[Plan]) -> Result<Chain> {
        let chain = self.bind_all(plans, &[])?;
        ensure!(
            chain.len() == plans.len(),
            Stop::NoPlan("a plan's workspace does not fit in the free memory".into())
        );
        Ok(chain)
    }

    /// Checks each chain, and returns those that are right. A wrong one fails the run, and with none
    /// right the lesson ends here.
    pub fn check(&self, chains: impl IntoIterator<Item = Chain>) -> Result<Vec<Chain>> {
        let (rig, mut right, mut wrong) = (self.rig()?, Vec::new(), None);
        for chain in chains {
            match self.check_job(&chain, &rig.job(&chain, &|| execute(&chain))?)? {
                Some(true) => right.push(chain),
                Some(false) => wrong = wrong.or(Some(chain)),
                None => {}
            }
        }
        match (right.is_empty(), wrong) {
            (false, _) => Ok(right),
            (true, None) => bail!(Stop::NoPlan("no plan could be executed".into())),
            (true, Some(wrong)) => {
                self.choose(wrong[0].plan(), &wrong)?;
                if let Some(folder) = &self.flags.dump {
                    rig.dump_failure(&rig.job(&wrong, &|| execute(&wrong))?, folder)?;
                }
                bail!(Stop::Recorded)
            }
        }
    }

    /// Checks a job that runs `packs`, and records the outcome for each. Says whether it was right, or
    /// gives `None` if cuDNN did not execute it.
    pub fn check_job(&self, packs: &[VariantPack], job: &Job) -> Result<Option<bool>> {
        let (rig, sheet) = (self.rig()?, &self.sheet);
        let error = match rig.check(job) {
            Ok(mut verdict) => {
                if let Some(fault) = &mut verdict.fault {
                    // The job itself may wait for the GPU, which cannot be recorded.
                    let kernels = kernel_names::of(rig.memory.gpu(), &|| execute(packs));
                    let names =
                        kernels.iter().map(|name| kernel_names::brief(name)).unique().join(", ");
                    fault.extend((!names.is_empty()).then(|| format!("\n  it launches {names}")));
                }
                let chain = packs.iter().map(VariantPack::plan).collect_vec();
                if verdict.passed() {
                    chain.iter().for_each(|plan| sheet.set_verdict(plan, &verdict, None));
                } else {
                    for (plan, defect) in blame::suspects(&chain, &job.names(), &verdict) {
                        sheet.set_verdict(plan, &verdict, defect);
                    }
                }
                sheet.report(|report| report.verified += u64::from(verdict.passed()));
                return Ok(Some(verdict.passed()));
            }
            Err(error) => anyhow::Error::from(error),
        };
        // What is wrong with the problem or the machine is no fault of this plan's.
        let status = stop::classify(&error).0;
        let outcome = match status {
            Status::Skipped => Outcome::NotSupported,
            Status::Failed => Outcome::Failed,
            _ => return Err(error),
        };
        // After a kernel's fault the context is lost, and every later plan would be blamed too.
        let is_alive = rig.memory.gpu().synchronize().is_ok();
        let symptom = if is_alive { Symptom::Refusal } else { Symptom::Crash };
        let defect = |plan: &Plan| defects::showing(plan.graph(), plan.tag(), |its| its == symptom);
        let culprit =
            packs.iter().filter(|_| outcome == Outcome::Failed).find(|pack| match is_alive {
                true => execute(std::slice::from_ref(pack)).is_err(),
                false => defect(pack.plan()).is_some(),
            });
        for plan in culprit.map_or(packs, std::slice::from_ref).iter().map(VariantPack::plan) {
            sheet.set_error(plan, outcome, &error.to_string(), culprit.and(defect(plan)));
        }
        ensure!(is_alive, Stop::Recorded);
        Ok(None)
    }

    /// Times packs of one graph, records their times, and returns the fastest.
    pub fn fastest(&self, packs: &[VariantPack], sampling: Sampling) -> Result<VariantPack> {
        let ranking = cudnn::rank(self.gpu().context("there is no GPU")?, packs, sampling)?;
        Ok(packs[self.winner(&ranking)?].clone())
    }

    /// Names the report's plan, and leaves the results of its chain on the GPU and in the dump.
    pub fn choose(&self, plan: &Plan, chain: &[VariantPack]) -> Result<()> {
        let (rig, launch) = (self.rig()?, || execute(chain));
        self.sheet.choose(plan);
        rig.run_afresh(&launch)?;
        self.dump(&rig.job(chain, &launch)?.names())
    }

    /// Under `--dump`, writes the inputs, and these outputs as they are in the check's memory now.
    pub fn dump(&self, outputs: &[&str]) -> Result<()> {
        self.flags.dump.iter().try_for_each(|folder| Ok(self.rig()?.dump(folder, outputs)?))
    }

    /// Makes a chain that has passed the check the report's choice, and times it. Returns µs.
    pub fn time(&self, chain: &[VariantPack]) -> Result<f64> {
        self.require_passed(chain)?;
        self.choose(chain.first().context("there is no plan")?.plan(), chain)?;
        self.record_time(chain)
    }

    pub(super) fn require_passed(&self, chain: &[VariantPack]) -> Result<()> {
        for plan in chain.iter().map(VariantPack::plan) {
            let outcome = self.sheet.row(plan, |row| row.outcome);
            // It may have passed in this chain, and then failed in another.
            ensure!(!outcome.is_fault(), Stop::Recorded);
            ensure!(
                outcome == Outcome::Passed,
                "{} must pass the check before it is timed",
                plan.tag()
            );
        }
        Ok(())
    }

    pub(super) fn record_time(&self, chain: &[VariantPack]) -> Result<f64> {
        let handle = self.gpu().context("there is no GPU")?;
        let [timing] = timing::side_by_side(handle.gpu(), [&|| execute(chain)])?;
        self.sheet.section(|section| section.time_us = Some(timing.micros));
        match chain {
            // A time from a ranking stays, because only that one compares fairly with the other rows.
            [pack] => self.sheet.row(pack.plan(), |row| {
                if row.time_us.is_none() {
                    (row.time_us, row.time_spread) = (Some(timing.micros), Some(timing.spread));
                }
            }),
            _ => self.sheet.set_times(&cudnn::rank(handle, chain, Sampling::MedianOfThree)?),
        }
        Ok(timing.micros)
    }

    /// Records the times of a ranking, and returns the fastest pack's place among those that were ranked.
    pub fn winner(&self, ranking: &[cudnn::Timed]) -> Result<usize> {
        self.sheet.set_times(ranking);
        if ranking.iter().any(|timed| timed.plan.was_timed_on_a_busy_gpu()) {
            self.warn(BUSY_GPU);
        }
        Ok(ranking.first().context("no plan could be timed")?.index)
    }
}
