//! Keeps a worker process going through the problems, whatever a plan does to it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Command;

use anyhow::Result;
use common::child::{self, Ending};
use common::report::json::Environment;
use common::report::status::{self, Status};
use cudnn::{Candidate, Notes, Rejection};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::result::{CaseResult, Event, Suspect, Task};

/// Names the folder that holds a worker's `assignment.json` and `events`.
pub const WORKER: &str = "CUDNN_SAMPLES_PROFILE_WORKER";

/// After so many crashes on one problem, it is given up.
const MAX_QUARANTINED: usize = 12;

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub cases: Vec<Task>,
    /// Plans of the first case that killed an earlier worker.
    pub quarantined: Vec<Suspect>,
}

#[derive(Default)]
pub struct Outcome {
    pub environment: Environment,
    pub results: Vec<CaseResult>,
    /// Why the run ended before its last problem.
    pub stopped: Option<(Status, String)>,
}

/// `worker` makes the command to start. `finished` sees the outcome after each new result.
pub fn supervise(
    cases: &[Task],
    worker: impl Fn() -> Command,
    limit: std::time::Duration,
    mut finished: impl FnMut(&Outcome),
) -> Result<Outcome> {
    let folder = common::run::folders::scratch_folder()?;
    let mut outcome = Outcome::default();
    let mut quarantined: Vec<(Suspect, String)> = Vec::new();
    while outcome.results.len() < cases.len() && outcome.stopped.is_none() {
        let assignment = Assignment {
            cases: cases[outcome.results.len()..].to_vec(),
            quarantined: quarantined.iter().map(|(plan, _)| plan.clone()).collect(),
        };
        std::fs::write(folder.path().join("assignment.json"), serde_json::to_vec(&assignment)?)?;
        File::create(folder.path().join("events"))?;
        let (mut events, mut line, mut suspect) =
            (BufReader::new(File::open(folder.path().join("events"))?), Vec::new(), None);
        let mut read_events = || {
            let mut any = false;
            // A line without its end is still being written, and stays in `line` for next time.
            while events.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
                match serde_json::from_slice(&std::mem::take(&mut line)) {
                    Ok(Event::Opened(environment)) => outcome.environment = environment,
                    Ok(Event::Trying(plan)) => suspect = plan,
                    Ok(Event::Stopped(status, reason)) => outcome.stopped = Some((status, reason)),
                    Ok(Event::Finished(result)) => {
                        let crashes = std::mem::take(&mut quarantined);
                        outcome.results.push(with_crashes(*result, &crashes));
                        suspect = None;
                        finished(&outcome);
                    }
                    Err(error) => {
                        outcome.stopped = Some((
                            Status::Failed,
                            format!("the worker's message is unreadable: {error}"),
                        ))
                    }
                }
                any = true;
            }
            any
        };
        let ended =
            child::run_while_alive(worker().env(WORKER, folder.path()), limit, &mut read_events)?;
        read_events();

        let last_words =
            ended.stderr.trim().lines().last().map_or(String::new(), |line| format!(": {line}"));
        let how = format!("its process {}{last_words}", ended.ending);
        match (cases.get(outcome.results.len()), suspect) {
            (None, _) => {}
            _ if outcome.stopped.is_some() => {}
            _ if ended.ending == Ending::Interrupted => {
                outcome.stopped = Some((Status::Unavailable, "interrupted".into()))
            }
            (_, Some(plan)) if quarantined.len() < MAX_QUARANTINED => quarantined.push((plan, how)),
            (Some(case), last) => {
                quarantined.extend(last.map(|plan| (plan, how.clone())));
                let given_up =
                    CaseResult { reason: Some(how), ..CaseResult::new(case, &*case.read()?.0) };
                outcome.results.push(with_crashes(given_up, &std::mem::take(&mut quarantined)));
                finished(&outcome);
            }
        }
    }
    Ok(outcome)
}

/// Adds the plans that killed earlier workers, which the last worker left alone.
fn with_crashes(mut result: CaseResult, crashes: &[(Suspect, String)]) -> CaseResult {
    if crashes.is_empty() {
        return result;
    }
    let mut lines = Vec::new();
    for (Suspect { tag, form }, how) in crashes {
        let place = form.as_ref().map_or(String::new(), |form| format!(" in {form}"));
        lines.push(format!("{tag}{place}: {how}"));
        let of_form =
            result.comparisons.iter_mut().find(|other| Some(&other.name) == form.as_ref());
        let section = of_form
            .map(|other| &mut other.section)
            .or(form.is_none().then_some(&mut result.section));
        if let Some(section) = section {
            let plan = Err(Rejection::Filtered(how.clone()));
            let unbuilt = Candidate { tag: tag.clone(), notes: Notes::default(), plan };
            section.row(&unbuilt).conclude(status::Outcome::Failed, Some(how.clone()));
        }
    }
    let reason = lines.into_iter().chain(result.reason).join("\n");
    CaseResult { status: Status::Failed, reason: Some(reason), ..result }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use common::report::json::{Comparison, Section};

    use super::*;

    fn small_task() -> (Task, CaseResult) {
        let flags = "--input 1,1,1 --filter 1,1,1".into();
        let task = Task { family: "conv".into(), flags, name: "a".into(), count: 1 };
        (task.clone(), CaseResult::new(&task, &*task.read().unwrap().0))
    }

    #[test]
    fn each_crash_is_named_and_becomes_a_row_of_the_graph_that_it_was_for() {
        let (_, unfinished) = small_task();
        let section = Section::default();
        let last = CaseResult {
            reason: Some("ConvFwd_eng22: wrong".into()),
            comparisons: vec![Comparison { name: "padded".into(), reason: None, section }],
            ..unfinished
        };
        let forms = [None, Some("padded".into()), Some("not reached".into())];
        let crashes = forms.into_iter().enumerate().map(|(engine, form)| {
            let tag = format!("ConvFwd_eng{engine}").parse().unwrap();
            (Suspect { tag, form }, "it crashed".to_owned())
        });
        let result = with_crashes(last, &crashes.collect_vec());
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

    /// A worker that is killed by plan 1, hangs on plan 2, and finishes once both are quarantined.
    #[test]
    fn a_crashing_and_a_hanging_plan_are_each_quarantined_and_the_run_goes_on() {
        let (case, unfinished) = small_task();
        let done = serde_json::json!(Event::Finished(Box::new(CaseResult {
            status: Status::Passed,
            ..unfinished
        })));
        let script = format!(
            r#"cd "${WORKER}"
            try() {{ grep -q $1 assignment.json || {{ echo "{{\"Trying\":{{\"tag\":\"ConvFwd_$1\"}}}}" >> events; $2; }}; }}
            try eng1 "kill -SEGV $$"
            try eng2 "sleep 600"
            echo '{done}' >> events
            exit 9"#
        );
        let worker = || {
            let mut shell = Command::new("sh");
            shell.args(["-c", &script]);
            shell
        };
        let results = supervise(&[case.clone(), case], worker, Duration::from_secs(2), |_| ())
            .unwrap()
            .results;
        // The last worker passed without meeting either plan, as a tuner may.
        assert_eq!((results[0].status, results[1].status), (Status::Failed, Status::Failed));
        let reasons = results[0].section.plans.iter().flat_map(|row| &row.reason).collect_vec();
        assert!(matches!(reasons[..], [a, b] if a.contains("SIGSEGV") && b.contains("hung")));
        assert!(results[1].reason.as_ref().unwrap().contains("exit status: 9"));
    }
}
