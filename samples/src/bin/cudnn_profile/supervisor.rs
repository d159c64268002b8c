//! Keeps a worker process going through the problems, whatever a plan does to it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Command;

use anyhow::Result;
use common::Problem;
use common::harness::child::{self, Ending};
use common::harness::report::{self, Environment, Section, Status};
use cudnn::{Candidate, Notes, Rejection};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::input::Case;
use crate::result::{CaseResult, Event, Suspect};

/// Names the folder that holds a worker's `assignment.json` and `events`.
pub const WORKER: &str = "CUDNN_SAMPLES_PROFILE_WORKER";

/// After so many crashes on one problem, it is given up.
const MAX_QUARANTINED: usize = 12;

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub cases: Vec<Case>,
    /// Plans of the first case that killed an earlier worker, and how.
    pub quarantined: Vec<(Suspect, String)>,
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
    cases: &[Case],
    worker: impl Fn() -> Command,
    limit: std::time::Duration,
    mut finished: impl FnMut(&Outcome),
) -> Result<Outcome> {
    let folder = common::harness::scratch_folder()?;
    let (mut outcome, mut quarantined) = (Outcome::default(), Vec::new());
    while outcome.results.len() < cases.len() && outcome.stopped.is_none() {
        let assignment = Assignment {
            cases: cases[outcome.results.len()..].to_vec(),
            quarantined: quarantined.clone(),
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
                let given_up = CaseResult { reason: Some(how), ..CaseResult::new(case) };
                outcome.results.push(with_crashes(given_up, &std::mem::take(&mut quarantined)));
                finished(&outcome);
            }
        }
    }
    Ok(outcome)
}

/// Adds the plans that killed earlier workers. The last worker need not have come across them.
fn with_crashes(mut result: CaseResult, crashes: &[(Suspect, String)]) -> CaseResult {
    for (Suspect { tag, graph }, how) in crashes {
        result.status = Status::Failed;
        let mut lines = result.reason.iter().flat_map(|reason| reason.lines()).collect_vec();
        let (line, name) = (format!("{tag}: {how}"), tag.to_string());
        if !lines.iter().any(|line| line.split([':', ' ']).next() == Some(&name)) {
            lines.push(&line);
        }
        result.reason = Some(lines.join("\n"));
        let is_its_graph = |section: &&mut Section| {
            Problem::deserialize(&section.problem)
                .is_ok_and(|problem| problem.graph().key() == *graph)
        };
        let forms = result.comparisons.iter_mut().map(|form| &mut form.section);
        if let Some(section) = forms.chain([&mut result.section]).find(is_its_graph) {
            let plan = Err(Rejection::Filtered(how.clone()));
            let unbuilt = Candidate { tag: tag.clone(), notes: Notes::default(), plan };
            section.row(&unbuilt).conclude(report::Outcome::Failed, Some(how.clone()));
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn every_crash_is_named_once_and_only_the_problems_own_become_rows() {
        let case = Case {
            problem: "--input 1,1,1 --filter 1,1,1".parse().unwrap(),
            name: "a".into(),
            count: 1,
        };
        let crashed = [
            ("ConvFwd_eng1", case.problem.graph().key()),
            ("ConvFwd_eng2", "a padded form".into()),
        ]
        .map(|(tag, graph)| {
            (Suspect { tag: tag.parse().unwrap(), graph }, "it crashed".to_owned())
        });
        let reason = Some("ConvFwd_eng1: it crashed\nConvFwd_eng22: wrong".into());
        let result = with_crashes(CaseResult { reason, ..CaseResult::new(&case) }, &crashed);
        assert!(
            matches!(&result.section.plans[..], [row] if row.engine == 1 && row.outcome.is_fault())
        );
        assert_eq!(
            result.reason.unwrap(),
            "ConvFwd_eng1: it crashed\nConvFwd_eng22: wrong\nConvFwd_eng2: it crashed"
        );
    }

    /// A worker that is killed by plan 1, hangs on plan 2, and finishes once both are quarantined.
    #[test]
    fn a_crashing_and_a_hanging_plan_are_each_quarantined_and_the_run_goes_on() {
        let case = Case {
            problem: "--input 1,1,1 --filter 1,1,1".parse().unwrap(),
            name: "a".into(),
            count: 1,
        };
        let done = serde_json::json!(Event::Finished(Box::new(CaseResult {
            status: Status::Passed,
            ..CaseResult::new(&case)
        })));
        let key = case.problem.graph().key();
        let script = format!(
            r#"cd "${WORKER}"
            try() {{ grep -q "$1.*$2" assignment.json || {{ echo "{{\"Trying\":{{\"tag\":\"ConvFwd_$1\",\"graph\":\"{key}\"}}}}" >> events; $3; }}; }}
            try eng1 SIGSEGV "kill -SEGV $$"
            try eng2 hung "sleep 600"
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
