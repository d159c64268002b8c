//! Checking and timing plans on the GPU, and recording what happened to each.

use anyhow::{Result, bail};
use cudnn::{Binding, Plan, TensorRole, VariantPack};
use itertools::Itertools;

use super::bench::{Bench, Job};
use super::report::Outcome;
use super::stop::Stop;
use super::timing::{self, Run, Timing};
use super::{kernel_names, output};
use crate::host::check::{Shortcuts, Verdict};

/// So many of the fastest plans are timed again before one is named the winner.
const FINALISTS: usize = 3;

impl Bench<'_> {
    /// Ties a plan to the buffers and scalars that have its tensors' names, and to a workspace.
    pub fn bind(&self, plan: &Plan) -> Result<VariantPack> {
        let scalars = self.reference().workload().scalars();
        let mut bindings = Vec::new();
        for tensor in plan.graph().bound_tensors() {
            let value = match scalars.iter().find(|(name, _)| *name == tensor.name) {
                Some((_, value)) => Binding::from(*value),
                None => self.buffer_or_new(&tensor.name, tensor.spec.bytes())?.into(),
            };
            bindings.push((tensor.uid, value));
        }
        Ok(plan.bind(bindings, &self.workspace(plan.workspace_bytes())?)?)
    }

    /// Binds every plan of a chain.
    pub fn bind_each(&self, plans: &[Plan]) -> Result<Vec<VariantPack>> {
        self.workspace(plans.iter().map(Plan::workspace_bytes).max().unwrap_or(0))?;
        plans.iter().map(|plan| self.bind(plan)).collect()
    }

    /// Binds each plan whose workspace fits in the memory that is free.
    pub fn bind_all(&self, plans: &[Plan]) -> Result<Vec<VariantPack>> {
        let room = self.room_for_workspace()?;
        let (fitting, too_big): (Vec<_>, Vec<_>) =
            plans.iter().partition(|plan| plan.workspace_bytes() <= room);
        for plan in too_big {
            let reason =
                format!("its workspace does not fit in the {} that is free", output::bytes(room));
            self.harness.update_row(plan, |row| row.conclude(Outcome::Filtered, Some(reason)));
        }
        self.bind_each(&fitting.into_iter().cloned().collect_vec())
    }

    /// Checks each pack, and keeps those that are right. None being right is an error.
    pub fn check_all(&self, packs: Vec<VariantPack>) -> Result<Vec<VariantPack>> {
        let mut passed = Vec::new();
        for pack in packs {
            if self.check_pack(&pack)? {
                passed.push(pack);
            }
        }
        if passed.is_empty() {
            bail!(Stop::NoPlan("no plan could be executed".into()));
        }
        Ok(passed)
    }

    /// Executes and checks one pack, and says whether it was right.
    pub fn check_pack(&self, pack: &VariantPack) -> Result<bool> {
        let verdict =
            self.try_packs(std::slice::from_ref(pack), &|| pack.execute(self.handle()))?;
        Ok(verdict.is_some_and(|verdict| verdict.passed()))
    }

    /// Times packs in interleaved rounds, and records each time.
    pub fn time_all(&self, packs: &[VariantPack], rounds: usize) -> Result<Vec<Timing>> {
        let runs = packs.iter().map(|pack| move || pack.execute(self.handle())).collect_vec();
        let timings = timing::interleaved(
            self.device(),
            &runs.iter().map(|run| run as Run).collect_vec(),
            rounds,
        )?;
        for (pack, &timing) in packs.iter().zip(&timings) {
            self.harness.update_row(pack.plan(), |row| row.set_timing(timing));
        }
        Ok(timings)
    }

    /// Records the times that [`cudnn::find`] measured.
    pub fn record_times(&self, ranking: &[cudnn::Timed]) {
        for timed in ranking {
            self.harness.update_row(&timed.plan, |row| row.time_us = Some(timed.micros));
        }
    }

    /// The fastest of some checked packs. The best few are timed again before one is named.
    pub fn race(&self, packs: &[VariantPack]) -> Result<VariantPack> {
        let mut times = self
            .time_all(packs, timing::ROUGH)?
            .iter()
            .map(|timing| (timing.micros, false))
            .collect_vec();
        loop {
            let order = (0..packs.len()).sorted_by(|&a, &b| times[a].0.total_cmp(&times[b].0));
            let leaders = order.take(FINALISTS).collect_vec();
            let (_, was_timed_again) = times[leaders[0]];
            if was_timed_again {
                return Ok(packs[leaders[0]].clone());
            }
            let finalists = leaders.iter().map(|&index| packs[index].clone()).collect_vec();
            for (&index, timing) in leaders.iter().zip(self.time_all(&finalists, timing::CAREFUL)?)
            {
                times[index] = (timing.micros, true);
            }
        }
    }

    /// Checks and times every plan, and returns the fastest that is right.
    pub fn fastest(&self, plans: &[Plan]) -> Result<VariantPack> {
        self.race(&self.check_all(self.bind_all(plans)?)?)
    }

    /// Makes `pack` the chosen plan: checks what `run` computes, then times it. Returns µs.
    pub fn verify(&self, pack: &VariantPack, run: impl Fn() -> cudnn::Result<()>) -> Result<f64> {
        let timing = self.verify_packs(std::slice::from_ref(pack), &run)?;
        // A time from a race stays, because only that one compares fairly with the other rows.
        self.harness.update_row(pack.plan(), |row| {
            if row.time_us.is_none() {
                row.set_timing(timing)
            }
        });
        Ok(timing.micros)
    }

    /// Like [`Self::verify`], for packs that run one after another. Only the ends are checked.
    pub fn verify_chain(&self, packs: &[VariantPack]) -> Result<f64> {
        let whole = self.verify_packs(packs, &|| {
            packs.iter().try_for_each(|pack| pack.execute(self.handle()))
        })?;
        self.time_all(packs, timing::ROUGH)?;
        Ok(whole.micros)
    }

    fn verify_packs(&self, packs: &[VariantPack], run: Run) -> Result<Timing> {
        let tag = packs[0].plan().tag();
        self.harness.choose(packs[0].plan());
        let Some(verdict) = self.try_packs(packs, run)? else {
            bail!(Stop::NoPlan(format!("{tag} was built, and could not be executed")));
        };
        self.dump(&self.job(packs, run)?.outputs)?;
        self.harness.section.borrow_mut().rel_error = Some(verdict.rel_error);
        if !verdict.passed() {
            bail!(Stop::Recorded);
        }
        let timing = timing::interleaved(self.device(), &[run], timing::CAREFUL)?[0];
        self.harness.section.borrow_mut().time_us = Some(timing.micros);
        Ok(timing)
    }

    /// Checks `run` and records the outcome for each pack. `None` if cuDNN did not execute it.
    pub fn try_packs(&self, packs: &[VariantPack], run: Run) -> Result<Option<Verdict>> {
        self.try_job(packs, &self.job(packs, run)?)
    }

    /// Like [`Self::try_packs`], for a job that does more than run the packs.
    pub fn try_job(&self, packs: &[VariantPack], job: &Job) -> Result<Option<Verdict>> {
        let checked = self.check(job).and_then(|verdict| self.look_into(packs, job, verdict));
        for pack in packs {
            self.harness.update_row(pack.plan(), |row| match &checked {
                Ok(verdict) => row.set_verdict(verdict),
                Err(error) => {
                    let declined = error.downcast_ref().is_some_and(cudnn::Error::is_not_supported);
                    row.conclude(
                        if declined { Outcome::NotSupported } else { Outcome::Failed },
                        Some(error.to_string()),
                    );
                }
            });
        }
        // After a kernel's fault the context is lost, and every later plan would be blamed too.
        self.device().synchronize().map_err(|_| Stop::Recorded)?;
        Ok(checked.ok())
    }

    /// Before a plan is called wrong, its kernels may show a shortcut that its notes leave out.
    fn look_into(&self, packs: &[VariantPack], job: &Job, mut verdict: Verdict) -> Result<Verdict> {
        if verdict.passed() {
            return Ok(verdict);
        }
        // The job itself may wait for the GPU, which cannot be recorded.
        let kernels = kernel_names::of(self.device(), &|| {
            packs.iter().try_for_each(|pack| pack.execute(self.handle()))
        });
        let shortcuts = job.shortcuts.shown_by(&kernels);
        if shortcuts != job.shortcuts {
            verdict = self.check(&Job { shortcuts, ..job.clone() })?;
        }
        if let Some(fault) = verdict.fault.as_mut().filter(|_| !kernels.is_empty()) {
            *fault += &format!(
                "\n  it launches {}",
                kernels.iter().map(|name| kernel_names::brief(name)).unique().join(", ")
            );
        }
        Ok(verdict)
    }

    /// What some packs write, and which shortcuts their notes declare.
    pub fn job<'a>(&self, packs: &'a [VariantPack], run: Run<'a>) -> Result<Job<'a>> {
        let shortcuts = Shortcuts::of(packs.iter().map(VariantPack::plan));
        let mut job = Job { shortcuts, ..Job::new(&[], run) };
        for tensor in packs
            .iter()
            .flat_map(|pack| pack.plan().graph().tensors())
            .filter(|tensor| tensor.role == TensorRole::Output)
        {
            match self.tensor(&tensor.name) {
                Ok(_) => job.outputs.push(&tensor.name),
                Err(_) => job.scratch.push((&tensor.name, self.buffer(&tensor.name)?)),
            }
        }
        // The packs of a chain share one workspace, so the guard goes after the largest.
        let largest =
            packs.iter().map(VariantPack::workspace).max_by_key(|workspace| workspace.len());
        job.scratch.extend(largest.map(|workspace| ("the workspace", workspace.clone())));
        Ok(job)
    }
}
