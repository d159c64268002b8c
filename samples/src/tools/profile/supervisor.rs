//! Takes the workers through the problems, and adds what they could not live to report.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;
use common::report::json::Environment;
use common::report::status::Status;
use itertools::Itertools;
use rayon::prelude::*;
use tools::worker::{Answer, Crash, Worker};

use crate::case::Case;
use crate::crew;
use crate::question::{Question, Turn};
use crate::result::{CaseResult, Roofline};

#[derive(Default)]
pub struct Outcome {
    pub environment: Environment,
    /// In the order of the problems.
    pub results: Vec<CaseResult>,
    /// Why the run ended before its last problem.
    pub stopped: Option<(Status, String)>,
}

/// What has just become known of the problem that has the GPU.
pub enum Progress<'a> {
    Partial(&'a CaseResult),
    /// The outcome already holds this result.
    Finished(&'a Case, &'a CaseResult, &'a Outcome),
}

/// Whoever holds this has the GPU.
struct Floor<Show> {
    outcome: Outcome,
    /// The number of each result's problem.
    numbers: Vec<usize>,
    /// By the flags of their yardsticks.
    rooflines: HashMap<Option<String>, Roofline>,
    show: Show,
}

/// Each worker prepares the next problem that no other has, and then waits for its turn on the GPU.
pub fn supervise(
    cases: &[Case],
    mut workers: Vec<Worker>,
    show: impl FnMut(Progress) + Send,
) -> Result<Outcome> {
    let (outcome, numbers, rooflines) = Default::default();
    let (floor, next) =
        (Mutex::new(Floor { outcome, numbers, rooflines, show }), AtomicUsize::new(0));
    let (has_company, upcoming) = (workers.len() > 1, || next.fetch_add(1, Ordering::Relaxed));
    let work = |worker: &mut Worker| -> Result<()> {
        for number in std::iter::repeat_with(upcoming).take_while(|&number| number < cases.len()) {
            let (prepared, _) = worker.ask(&Question::Prepare(cases[number].clone()), drop)?;
            let mut floor = floor.lock().unwrap();
            if floor.outcome.stopped.is_none() {
                floor.take_turn(number, &cases[number], worker, prepared)?;
            }
            if floor.outcome.stopped.is_some() {
                break;
            }
            // A new worker opens the GPU now, while no other is timing.
            if has_company && !worker.is_running() {
                crew::room(worker);
            }
        }
        Ok(())
    };
    thread::scope(|scope| {
        let running = workers.iter_mut().map(|worker| scope.spawn(|| work(worker))).collect_vec();
        running.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    workers.into_par_iter().for_each(drop);
    Ok(floor.into_inner().unwrap().outcome)
}

impl<Show: FnMut(Progress)> Floor<Show> {
    fn take_turn(
        &mut self,
        number: usize,
        case: &Case,
        worker: &mut Worker,
        prepared: Answer<()>,
    ) -> Result<()> {
        let yardstick = case.task.yardstick().map(|problem| problem.flags());
        let roofline = self.rooflines.get(&yardstick).copied();
        let turn = |earlier| Question::Profile(Turn { case: case.clone(), earlier, roofline });
        let (mut so_far, question) = (None, RefCell::new(turn(Vec::new())));
        let (answer, crashes) = match prepared {
            Answer::Finished(()) => worker.ask(&question, |result: CaseResult| {
                // A new worker is told what the last had found.
                question.replace(turn(result.section.plans.clone()));
                (self.show)(Progress::Partial(so_far.insert(result)));
            })?,
            Answer::GivenUp(how) => (Answer::GivenUp(how), Vec::new()),
            Answer::Stopped(status, reason) => (Answer::Stopped(status, reason), Vec::new()),
        };
        self.outcome.environment = worker.environment.clone();
        let result = match answer {
            Answer::Finished(result) => Some(result),
            Answer::GivenUp(how) => {
                let unfinished = so_far.map_or_else(|| CaseResult::new(case), Ok)?;
                Some(CaseResult { status: Status::Failed, reason: Some(how), ..unfinished })
            }
            Answer::Stopped(status, reason) => {
                self.outcome.stopped = Some((status, reason));
                so_far
            }
        };
        if let Some(result) = result {
            self.rooflines.extend(result.roofline.map(|roofline| (yardstick, roofline)));
            let place = self.numbers.partition_point(|&earlier| earlier < number);
            self.numbers.insert(place, number);
            self.outcome.results.insert(place, with_crashes(result, &crashes));
            (self.show)(Progress::Finished(case, &self.outcome.results[place], &self.outcome));
        }
        Ok(())
    }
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

    /// The first problem is prepared only once the last has had its turn, and the second kills its worker.
    #[test]
    fn a_slow_or_fatal_preparation_holds_up_no_other_problem_and_results_keep_their_order() {
        let script = r#"while read -r asked; do case $asked in
            *Prepare*layer1*) until grep -qs layer5 turns; do sleep 0.01; done; answer=null;;
            *Prepare*fatal*) kill -SEGV $$;;
            *Prepare*) answer=null;;
            *Room*) answer=1;;
            *) name=$(echo "$asked" | grep -o 'layer.' | tee -a turns); answer=$(echo "$RESULT" | sed "s/layer1/$name/");;
            esac; echo "{\"Finished\": $answer}" >&0; done"#;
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
            supervise(&cases, (0..2).map(worker).collect(), |_| ()).unwrap();
        let names = results.iter().map(|result| &result.name);
        assert!(names.eq(cases.iter().map(|case| &case.name)));
        let failed = results.iter().positions(|result| result.status == Status::Failed);
        assert_eq!(failed.collect_vec(), [1]);
        assert!(results[1].reason.as_ref().unwrap().contains("SIGSEGV"));
        let turns = std::fs::read_to_string(folder.path().join("turns")).unwrap();
        assert_eq!(turns, "layer3\nlayer4\nlayer5\nlayer1\n");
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
