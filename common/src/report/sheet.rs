//! Recording what becomes of one graph's plans while a run goes on.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;

use cudnn::defects::Match;
use cudnn::{Candidates, Plan, Timed};

use super::blame;
use super::json::{Comparison, PlanRow, Report, Section};
use super::output;
use super::status::Outcome;
use verify::Verdict;

/// One section of a report, and the way to the rest of it.
pub struct Sheet {
    /// The comparison that it is for. The main graph's has no name.
    pub name: Option<String>,
    report: Rc<RefCell<Report>>,
    section: RefCell<Section>,
}

impl Sheet {
    /// The main section of a new report.
    pub fn new(sample: &str, problem: serde_json::Value) -> Sheet {
        let section = Section { problem, ..Section::default() }.into();
        Sheet { name: None, report: Rc::new(Report::new(sample).into()), section }
    }

    /// A section for a comparison, which joins the report at [`Self::close`].
    pub fn beside(&self, name: &str, problem: serde_json::Value) -> Sheet {
        Sheet {
            name: Some(name.to_owned()),
            report: self.report.clone(),
            ..Sheet::new("", problem)
        }
    }

    /// Adds this comparison to the report, with the reason if it had no plan.
    pub fn close(&self, reason: Option<String>) {
        let (name, section) = (self.name.clone().unwrap_or_default(), self.section.take());
        self.report(|report| report.comparisons.push(Comparison { name, reason, section }));
    }

    /// The report as it stands, with this as its main section.
    pub fn finish(&self) -> Report {
        let mut report =
            Report { main: self.section.borrow().clone(), ..self.report.borrow().clone() };
        report.warnings.extend(report.imprecision());
        report
    }

    pub fn report<T>(&self, change: impl FnOnce(&mut Report) -> T) -> T {
        change(&mut self.report.borrow_mut())
    }

    pub fn section<T>(&self, change: impl FnOnce(&mut Section) -> T) -> T {
        change(&mut self.section.borrow_mut())
    }

    pub fn row<T>(&self, plan: &Plan, change: impl FnOnce(&mut PlanRow) -> T) -> T {
        change(self.section.borrow_mut().row(&plan.clone().into()))
    }

    /// Adds candidates, whatever became of them.
    pub fn list(&self, candidates: &Candidates) {
        for candidate in &candidates.0 {
            let mut section = self.section.borrow_mut();
            let row = section.row(candidate);
            // A plan that was built before and is rejected now, or the reverse, shows its last state.
            if row.outcome >= Outcome::Built {
                *row = candidate.into();
            }
        }
    }

    pub fn choose(&self, plan: &Plan) {
        let rel_error = self.row(plan, |row| row.rel_error);
        self.section(|section| {
            (section.chosen, section.rel_error) = (Some(plan.tag().clone()), rel_error)
        });
    }

    /// A later pass does not undo a fault.
    pub fn set_verdict(&self, plan: &Plan, verdict: &Verdict, defect: Option<Match>) {
        self.row(plan, |row| {
            if !row.outcome.is_fault() {
                let imprecise = verdict.passed() && verdict.imprecision.is_some();
                (row.rel_error, row.imprecise) = (Some(verdict.rel_error), imprecise);
                row.defect = defect.map(|found| found.defect.id.into());
            }
            let outcome = if verdict.passed() { Outcome::Passed } else { Outcome::Incorrect };
            let fault = verdict.fault.as_deref().map(|fault| explained(fault, defect));
            row.conclude(outcome, fault.or(verdict.imprecision.clone()));
        });
    }

    /// Records that executing a plan gave an error.
    pub fn set_error(&self, plan: &Plan, outcome: Outcome, error: &str, defect: Option<Match>) {
        self.row(plan, |row| {
            if !row.outcome.is_fault() {
                row.defect = defect.map(|found| found.defect.id.into());
            }
            row.conclude(outcome, Some(explained(error, defect)));
        });
    }

    pub fn set_times(&self, ranking: &[Timed]) {
        for Timed { plan, micros, spread, .. } in ranking {
            self.row(plan, |row| (row.time_us, row.time_spread) = (Some(*micros), *spread));
        }
    }

    /// Reports something that does not change the status.
    pub fn warn(&self, text: impl Display) {
        let text = text.to_string();
        if !self.report(|report| report.warnings.contains(&text)) {
            output::aside(format_args!("warning: {text}"));
            self.report(|report| report.warnings.push(text));
        }
    }

    /// Fails the run for a reason that belongs to no plan, and lets it go on.
    pub fn fail(&self, fault: impl Display) {
        self.report(|report| report.other_faults.push(fault.to_string()));
    }
}

fn explained(fault: &str, defect: Option<Match>) -> String {
    defect.map_or(fault.into(), |found| format!("{fault}\n  {}", blame::sentence(&found)))
}
