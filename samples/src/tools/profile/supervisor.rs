//! Takes a worker through the problems, and adds what it could not live to report.

use std::cell::RefCell;

use anyhow::Result;
use common::report::json::Environment;
use common::report::status::Status;
use itertools::Itertools;
use tools::worker::{Answer, Crash, Worker};

use crate::case::Case;
use crate::result::CaseResult;

#[derive(Default)]
pub struct Outcome {
    pub environment: Environment,
    pub results: Vec<CaseResult>,
    /// Why the run ended before its last problem.
    pub stopped: Option<(Status, String)>,
}

/// `partial` sees a result while it grows, and `finished` the outcome after each whole one.
pub fn supervise(
    cases: &[Case],
    mut worker: Worker,
    mut partial: impl FnMut(&CaseResult),
    mut finished: impl FnMut(&Outcome),
) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    for case in cases {
        // A new worker is told what the last had found.
        let (mut so_far, question) = (None, (case, RefCell::new(Vec::new())));
        let (answer, crashes) = worker.ask(&question, |result: CaseResult| {
            question.1.replace(result.section.plans.clone());
            partial(so_far.insert(result));
        })?;
        outcome.environment = worker.environment.clone();
        let result = match answer {
            Answer::Finished(result) => Some(result),
            Answer::GivenUp(how) => {
                let unfinished = so_far.map_or_else(|| CaseResult::new(case), Ok)?;
                Some(CaseResult { status: Status::Failed, reason: Some(how), ..unfinished })
            }
            Answer::Stopped(status, reason) => {
                outcome.stopped = Some((status, reason));
                so_far
            }
        };
        if let Some(result) = result {
            outcome.results.push(with_crashes(result, &crashes));
            finished(&outcome);
        }
        if outcome.stopped.is_some() {
            break;
        }
    }
    Ok(outcome)
}

/// Adds the plans that killed earlier workers, which the last worker left alone.
fn with_crashes(mut result: CaseResult, crashes: &[Crash]) -> CaseResult {
    let mut lines = Vec::new();
    for crash @ Crash { plan, how, is_abandoned } in crashes {
        let place = plan.form.as_ref().map_or(String::new(), |form| format!(" in {form}"));
        if *is_abandoned { &mut result.warnings } else { &mut lines }
            .push(format!("{}{place}: {how}", plan.tag));
        let of_form =
            result.comparisons.iter_mut().find(|other| Some(&other.name) == plan.form.as_ref());
        let section = of_form
            .map(|other| &mut other.section)
            .or(plan.form.is_none().then_some(&mut result.section));
        section.into_iter().for_each(|section| crash.enter(section));
    }
    result.first_is_wrong = result
        .section
        .plans
        .iter()
        .any(|row| Some(&row.tag) == result.first.as_ref() && row.outcome.is_fault());
    if lines.is_empty() {
        return result;
    }
    let reason = lines.into_iter().chain(result.reason).join("\n");
    CaseResult { status: Status::Failed, reason: Some(reason), ..result }
}

#[cfg(test)]
mod tests {
    use common::report::json::{Comparison, Section};

    use tools::problems::Task;
    use tools::worker::Suspect;

    use super::*;

    #[test]
    fn each_crash_is_named_and_becomes_a_row_of_the_graph_that_it_was_for() {
        let task = Task { family: "conv".into(), flags: "--input 1,1,1 --filter 1,1,1".into() };
        let unfinished = CaseResult::new(&Case::new(task)).unwrap();
        let section = Section::default();
        let last = CaseResult {
            reason: Some("ConvFwd_eng22: wrong".into()),
            first: "ConvFwd_eng0".parse().ok(),
            comparisons: vec![Comparison { name: "padded".into(), reason: None, section }],
            ..unfinished
        };
        let forms = [None, Some("padded".into()), Some("not reached".into())];
        let crashes = forms.into_iter().enumerate().map(|(engine, form)| {
            let tag = format!("ConvFwd_eng{engine}").parse().unwrap();
            Crash { plan: Suspect { tag, form }, how: "it crashed".into(), is_abandoned: false }
        });
        let result = with_crashes(last, &crashes.collect_vec());
        assert!(result.headline().unwrap().contains("eng0, is one that fails"));
        for (section, engine) in [(&result.section, 0), (&result.comparisons[0].section, 1)] {
            assert!(
                matches!(&section.plans[..], [row] if row.engine == engine && row.outcome.is_fault())
            );
        }
        assert_eq!(
            result.reason.unwrap().lines().collect_vec(),
            [
                "ConvFwd_eng0: it crashed",
                "ConvFwd_eng1 in padded: it crashed",
                "ConvFwd_eng2 in not reached: it crashed",
                "ConvFwd_eng22: wrong"
            ]
        );
    }
}
