//! Takes the workers through the problems, and adds what they could not live to report.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use common::report::json::Environment;
use common::report::status::Status;
use itertools::Itertools;
use tools::worker::{Answer, Crash, Worker};

use crate::case::Case;
use crate::question::{Question, Turn};
use crate::result::CaseResult;

#[derive(Default)]
pub struct Outcome {
    pub environment: Environment,
    pub results: Vec<CaseResult>,
    /// Why the run ended before its last problem.
    pub stopped: Option<(Status, String)>,
}

/// The problems get the GPU one at a time and in order, while other workers prepare the next ones.
///
/// `partial` sees a result while it grows, and `finished` the outcome after each whole one.
pub fn supervise(
    cases: &[Case],
    mut workers: Vec<Worker>,
    mut partial: impl FnMut(&CaseResult),
    mut finished: impl FnMut(&Outcome),
) -> Result<Outcome> {
    let (mut outcome, mut rooflines, count) = (Outcome::default(), HashMap::new(), workers.len());
    let prepare = |worker: &mut Worker, index: usize| match cases.get(index) {
        Some(case) => worker.post(&Question::Prepare(case.clone())),
        None => Ok(()),
    };
    workers.iter_mut().zip(0..).try_for_each(|(worker, index)| prepare(worker, index))?;
    for (index, case) in cases.iter().enumerate() {
        let worker = &mut workers[index % count];
        let yardstick = case.task.yardstick().map(|problem| problem.flags());
        let turn = |earlier| {
            let roofline = rooflines.get(&yardstick).copied();
            Question::Profile(Turn { case: case.clone(), earlier, roofline })
        };
        let (mut so_far, question) = (None, RefCell::new(turn(Vec::new())));
        let (answer, crashes) = match worker.collect()? {
            Answer::Finished(()) => worker.ask(&question, |result: CaseResult| {
                // A new worker is told what the last had found.
                question.replace(turn(result.section.plans.clone()));
                partial(so_far.insert(result));
            })?,
            Answer::GivenUp(how) => (Answer::GivenUp(how), Vec::new()),
            Answer::Stopped(status, reason) => (Answer::Stopped(status, reason), Vec::new()),
        };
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
            rooflines.extend(result.roofline.map(|roofline| (yardstick, roofline)));
            outcome.results.push(with_crashes(result, &crashes));
            finished(&outcome);
        }
        if outcome.stopped.is_some() {
            break;
        }
        // A worker that has died starts again here, and that must be over before the next timing.
        if count > 1 && !worker.is_running() && index + count < cases.len() {
            worker.ask::<u64>(&Question::Room, drop)?;
        }
        prepare(worker, index + count)?;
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

    /// Each worker notes its questions, and dies of preparing the problem that is named so.
    #[test]
    fn problems_get_the_gpu_in_order_and_a_death_while_preparing_costs_only_its_own() {
        let script = r#"while read -r asked; do case $asked in
            *Prepare*fatal*) kill -SEGV $$;;
            *Prepare*) echo '{"Finished": null}' >&0;;
            *Room*) echo '{"Finished": 1}' >&0;;
            *) echo "$asked" | grep -o 'layer.' >> turns; echo "{\"Finished\": $RESULT}" >&0;;
            esac; done"#;
        let task = Task { family: "conv".into(), flags: "--input 1,1,1 --filter 1,1,1".into() };
        let cases = ["layer1", "fatal", "layer3", "layer4", "layer5"]
            .map(|name| Case { name: name.into(), ..Case::new(task.clone()) });
        let answer = CaseResult { status: Status::Skipped, ..CaseResult::new(&cases[0]).unwrap() };
        let folder = tempfile::tempdir().unwrap();
        let worker = |_| {
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", script]).env("RESULT", serde_json::json!(answer).to_string());
            shell.current_dir(&folder);
            Worker::new(shell, std::time::Duration::from_secs(60))
        };
        let Outcome { results, .. } =
            supervise(&cases, (0..2).map(worker).collect(), |_| (), |_| ()).unwrap();
        let failed = results.iter().positions(|result| result.status == Status::Failed);
        assert_eq!((results.len(), failed.collect_vec()), (5, vec![1]));
        assert!(
            results[1].name == "fatal" && results[1].reason.as_ref().unwrap().contains("SIGSEGV")
        );
        let turns = std::fs::read_to_string(folder.path().join("turns")).unwrap();
        assert_eq!(turns, "layer1\nlayer3\nlayer4\nlayer5\n");
    }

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
