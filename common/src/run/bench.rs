//! What a lesson gets on a GPU: memory, the check, and timing.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use cudnn::defects::{self, Symptom};
use cudnn::{Handle, Plan, Sampling, Timed, VariantPack};
use gpu::Buffer;
use itertools::Itertools;

use super::stop::{self, Stop};
use crate::check::rig::{Job, Rig};
use crate::check::timing::{self, Run};
use crate::check::{blame, kernel_names};
use crate::report::output;
use crate::report::sheet::Sheet;
use crate::report::status::{Outcome, Status};

/// A workload's tensors on the GPU. The fields are for tools; a lesson uses the methods.
#[derive(Clone)]
pub struct Bench {
    pub rig: Rc<Rig>,
    pub sheet: Rc<Sheet>,
    /// Where `--dump` goes, for the main graph.
    pub dump: Option<PathBuf>,
}

/// What computes a workload: one pack, or a chain of packs that run one after another.
pub trait Packs {
    fn packs(&self) -> &[VariantPack];
}

impl Packs for VariantPack {
    fn packs(&self) -> &[VariantPack] {
        std::slice::from_ref(self)
    }
}

impl Packs for Vec<VariantPack> {
    fn packs(&self) -> &[VariantPack] {
        self
    }
}

impl Bench {
    pub fn handle(&self) -> &Handle {
        &self.rig.handle
    }

    /// The memory of one of the workload's tensors.
    pub fn buffer(&self, name: &str) -> Result<Buffer> {
        self.rig.buffer(name)
    }

    /// Scratch memory for a plan, with guard bands around it.
    pub fn workspace(&self, bytes: u64) -> Result<Buffer> {
        self.rig.workspace(bytes)
    }

    /// A tensor's values as they are on the GPU now, in logical order.
    pub fn read(&self, name: &str) -> Result<Vec<f64>> {
        self.rig.read(name)
    }

    /// Binds each plan to the buffers and constants that have its tensors' names, and all to one
    /// workspace. A plan whose workspace does not fit in the free memory is left out.
    pub fn bind_all(&self, plans: &[Plan]) -> Result<Vec<VariantPack>> {
        bind_all(self, plans, &[])
    }

    /// Checks each candidate by having `execute` run it on several sets of inputs, and returns those
    /// that are right. A wrong one fails the run, and with none right the lesson ends here.
    pub fn check<P: Packs>(
        &self,
        candidates: impl IntoIterator<Item = P>,
        execute: impl Fn(&P) -> cudnn::Result<()>,
    ) -> Result<Vec<P>> {
        let (mut right, mut wrong) = (Vec::new(), None);
        for candidate in candidates {
            let is_right = check_job(
                self,
                candidate.packs(),
                &self.rig.job(candidate.packs(), &|| execute(&candidate))?,
            )?;
            match is_right {
                Some(true) => right.push(candidate),
                Some(false) => wrong = wrong.or(Some(candidate)),
                None => {}
            }
        }
        match (right.is_empty(), wrong) {
            (false, _) => Ok(right),
            (true, None) => bail!(Stop::NoPlan("no plan could be executed".into())),
            (true, Some(wrong)) => {
                wrong.packs().first().inspect(|pack| self.sheet.choose(pack.plan()));
                let run = || execute(&wrong);
                settle(self, wrong.packs(), &run)?;
                if let Some(folder) = &self.dump {
                    self.rig.dump_failure(&self.rig.job(wrong.packs(), &run)?, folder)?;
                }
                bail!(Stop::Recorded)
            }
        }
    }

    /// The relative L2 error that the check found for a pack. It is NaN for one that was not checked.
    pub fn error(&self, pack: &VariantPack) -> f64 {
        self.sheet.row(pack.plan(), |row| row.rel_error.unwrap_or(f64::NAN))
    }

    /// The relative L2 error of an output as it is now, with nothing taken from the GPU on the way.
    pub fn error_from_inputs(&self, output: &str) -> Result<f64> {
        self.rig.checker.given()?.error_of(output, self.read(output)?)
    }

    /// Records the times that [`cudnn::find`] gave these packs, and returns the fastest.
    pub fn winner(&self, packs: &[VariantPack], ranking: &[Timed]) -> Result<VariantPack> {
        self.sheet.set_times(ranking);
        Ok(packs[ranking.first().context("no plan could be timed")?.index].clone())
    }

    /// The fastest plan of each graph in a chain, and its µs. It is still to be checked.
    pub fn fastest(&self, choices: &[Vec<Plan>]) -> Result<(Vec<VariantPack>, Vec<f64>)> {
        // The packs are to share one workspace, so the largest is asked for first.
        self.bind_all(&choices.concat())?;
        let fastest = |plans: &Vec<Plan>| {
            let packs = self.bind_all(plans)?;
            let ranking = cudnn::rank(self.handle(), &packs, Sampling::Race)?;
            Ok((self.winner(&packs, &ranking)?, ranking[0].micros))
        };
        choices.iter().map(fastest).collect()
    }

    /// Makes what has passed the check the report's chosen plan, and times it. Returns µs.
    pub fn time(&self, chosen: &impl Packs) -> Result<f64> {
        let packs = chosen.packs();
        for plan in packs.iter().map(VariantPack::plan) {
            let outcome = self.sheet.row(plan, |row| row.outcome);
            // It may have passed in this chain, and then failed in another.
            ensure!(!outcome.is_fault(), Stop::Recorded);
            ensure!(
                outcome == Outcome::Passed,
                "{} must pass the check before it is timed",
                plan.tag()
            );
        }
        let run = || packs.iter().try_for_each(|pack| pack.execute(self.handle()));
        choose(self, packs.first().context("there is no plan")?.plan(), packs)?;
        let [timing] = timing::side_by_side(self.rig.gpu(), [&run])?;
        self.sheet.section(|section| section.time_us = Some(timing.micros));
        match packs {
            // A time from a ranking stays, because only that one compares fairly with the other rows.
            [pack] => self.sheet.row(pack.plan(), |row| {
                if row.time_us.is_none() {
                    (row.time_us, row.time_spread) = (Some(timing.micros), Some(timing.spread));
                }
            }),
            _ => self.sheet.set_times(&cudnn::rank(self.handle(), packs, Sampling::MedianOfThree)?),
        }
        Ok(timing.micros)
    }
}

/// [`Bench::bind_all`], where some tensors have buffers of the caller's `instead`.
pub fn bind_all(
    bench: &Bench,
    plans: &[Plan],
    instead: &[(&str, Buffer)],
) -> Result<Vec<VariantPack>> {
    let room = bench.rig.room_for_workspace()?;
    let (fitting, too_big): (Vec<_>, Vec<_>) =
        plans.iter().partition(|plan| plan.workspace_bytes() <= room);
    for plan in too_big {
        let reason =
            format!("its workspace does not fit in the {} that is free", output::bytes(room));
        bench.sheet.row(plan, |row| row.conclude(Outcome::Filtered, Some(reason)));
    }
    bench.rig.workspace(fitting.iter().map(|plan| plan.workspace_bytes()).max().unwrap_or(0))?;
    fitting.iter().map(|plan| bench.rig.bind(plan, instead)).collect()
}

/// Checks a job that runs `packs`, and records the outcome for each. Says whether it was right, or
/// gives `None` if cuDNN did not execute it.
pub fn check_job(bench: &Bench, packs: &[VariantPack], job: &Job) -> Result<Option<bool>> {
    let (rig, sheet) = (&bench.rig, &bench.sheet);
    let error = match rig.check(job) {
        Ok(mut verdict) => {
            if let Some(fault) = &mut verdict.fault {
                // The job itself may wait for the GPU, which cannot be recorded.
                let run = || packs.iter().try_for_each(|pack| pack.execute(&rig.handle));
                let kernels = kernel_names::of(rig.gpu(), &run);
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
        Err(error) => error,
    };
    // What is wrong with the problem or the machine is no fault of this plan's.
    let status = stop::classify(&error).0;
    let outcome = match status {
        Status::Skipped => Outcome::NotSupported,
        Status::Failed => Outcome::Failed,
        _ => return Err(error),
    };
    // After a kernel's fault the context is lost, and every later plan would be blamed too.
    let is_alive = rig.gpu().synchronize().is_ok();
    let symptom = if is_alive { Symptom::Refusal } else { Symptom::Crash };
    let defect = |plan: &Plan| {
        defects::matching(plan.graph(), plan.tag()).filter(|found| found.defect.symptom == symptom)
    };
    let culprit = packs.iter().filter(|_| outcome == Outcome::Failed).find(|pack| match is_alive {
        true => pack.execute(&rig.handle).is_err(),
        false => defect(pack.plan()).is_some(),
    });
    for plan in culprit.map_or(packs, std::slice::from_ref).iter().map(VariantPack::plan) {
        sheet.set_error(plan, outcome, &error.to_string(), culprit.and(defect(plan)));
    }
    ensure!(is_alive, Stop::Recorded);
    Ok(None)
}

/// Names the report's plan, and leaves the results of its chain on the GPU and in the dump.
pub fn choose(bench: &Bench, plan: &Plan, chain: &[VariantPack]) -> Result<()> {
    let run = || chain.iter().try_for_each(|pack| pack.execute(bench.handle()));
    bench.sheet.choose(plan);
    settle(bench, chain, &run)
}

fn settle(bench: &Bench, packs: &[VariantPack], run: Run) -> Result<()> {
    bench.rig.run_afresh(run)?;
    dump(bench, &bench.rig.job(packs, run)?.names())
}

/// Under `--dump`, writes the inputs, and these outputs as they are on the GPU now.
pub fn dump(Bench { rig, dump, .. }: &Bench, outputs: &[&str]) -> Result<()> {
    let write = |folder| rig.checker.dump(folder, rig.checker.given()?, &rig.read_all(outputs)?);
    dump.as_deref().map_or(Ok(()), write)
}
