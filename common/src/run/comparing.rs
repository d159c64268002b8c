//! Other graphs beside a lesson's main one, each in a section of the report.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use cudnn::{BehaviorNote, GraphBuilder, PlanFilter};

use super::flags::Flags;
use super::state::Run;
use super::stop;
use crate::ops::problem::AnyProblem;
use crate::report::plan_table;
use crate::report::status::Status;
use crate::say;

impl Run {
    /// Runs `steps` as a comparison. Having no plan is noted, and gives `None`.
    pub fn compare<T>(
        &self,
        name: &str,
        problem: &(impl AnyProblem + Clone + 'static),
        steps: impl FnOnce(&Run) -> Result<T>,
    ) -> Result<Option<T>> {
        self.beside(name, Arc::new(problem.clone()), problem.json() == self.problem.json(), steps)
    }

    /// Checks and times graphs that compute the same in more steps, beside the µs of the fused one.
    pub fn compare_unfused(&self, apart: &[GraphBuilder], fused: Option<f64>) -> Result<()> {
        let unfused = self.beside("unfused", self.problem.clone(), true, |run| {
            let plans = run.verify_chain(apart, 1)?;
            run.gpu().map(|_| run.time(&run.bind_chain(&plans)?)).transpose()
        })?;
        if let Some((fused, unfused)) = fused.zip(unfused.flatten()) {
            say!(
                "time     fused {fused:.1} µs, unfused {unfused:.1} µs: {:.2}× the speed",
                unfused / fused
            );
        }
        Ok(())
    }

    /// [`Self::compare`], where `is_the_same` says whether it is checked against this run's reference.
    pub fn beside<T>(
        &self,
        name: &str,
        problem: Arc<dyn AnyProblem>,
        is_the_same: bool,
        steps: impl FnOnce(&Run) -> Result<T>,
    ) -> Result<Option<T>> {
        let no_compiling = self.flags.avoid_compiling.then_some(BehaviorNote::RUNTIME_COMPILATION);
        let json = if is_the_same {
            self.sheet.section(|section| section.problem.clone())
        } else {
            problem.json()
        };
        let other = Run {
            sheet: self.sheet.beside(name, json).into(),
            problem,
            flags: Flags {
                dump: None,
                load: self.flags.load.clone().filter(|_| is_the_same),
                ..self.flags.clone()
            },
            filter: no_compiling
                .into_iter()
                .fold(self.filter.clone(), PlanFilter::without_behavior),
            target: self.target.clone(),
            chooses_reference: self.chooses_reference,
            subject: if is_the_same { self.subject.clone() } else { Rc::default() },
        };
        let result = steps(&other);
        other.sheet.section(|section| {
            if self.flags.all && !section.plans.is_empty() {
                say!("\n{name}:");
                plan_table::print(section, other.problem.work(), true);
            }
        });
        let skip = result.as_ref().err().filter(|error| stop::classify(error).0 == Status::Skipped);
        let reason = skip.map(|error| format!("{error:#}"));
        reason.iter().for_each(|reason| say!("note     {name}: {reason}"));
        let was_skipped = reason.is_some();
        other.sheet.close(reason);
        if was_skipped { Ok(None) } else { result.map(Some) }
    }
}
