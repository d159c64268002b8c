//! What becomes of one problem: the worker's part, and how the parent reads it.

use std::time::SystemTime;

use anyhow::Result;
use common::lesson::{Run, Stop};
use common::report::json::{PlanRow, Section};
use common::report::status::{Outcome, Status};
use common::run::flags::Flags;
use common::run::stop;
use cudnn::Target;
use serde::{Deserialize, Serialize};
use tools::worker::{Answer, Crash, Watch, Worker};

use super::draw::Probe;
use crate::sweep::{self, Engine, Scope};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Examined {
    pub section: Section,
    /// Why it ended early, other than through a plan.
    pub stopped: Option<(Status, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    Wrong,
    Varies,
    Crash,
    Hang,
    Error,
}

common::spelled!(Symptom {
    Wrong: "wrong",
    Varies: "varies",
    Crash: "crash",
    Hang: "hang",
    Error: "error"
});

/// Failures with one cause are one finding.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Cause {
    pub family: String,
    /// There is none where the failure came before any plan.
    pub engine: Option<Engine>,
    pub symptom: Symptom,
}

/// A failure that no known defect explains.
pub struct Failure {
    pub cause: Cause,
    pub plan: Option<PlanRow>,
    pub message: String,
}

impl Examined {
    /// `known` has what a worker shared before each crash that a known defect explains. The plan at
    /// fault may then be a neighbour of the one that was being tried.
    fn enter(&mut self, crashes: &[Crash], known: Vec<Section>) {
        if known.len() < crashes.len() {
            return crashes.iter().for_each(|crash| crash.enter(&mut self.section));
        }
        for row in known.into_iter().flat_map(|section| section.plans) {
            self.section.plans.retain(|other| other.tag != row.tag);
            self.section.plans.push(row);
        }
    }

    pub fn failures(&self, family: &str) -> Vec<Failure> {
        let failure = |plan: Option<&PlanRow>, message: &str| {
            let symptom = match plan.map(|row| row.outcome) {
                Some(Outcome::Incorrect) if message.contains("NONDETERMINISTIC") => Symptom::Varies,
                Some(Outcome::Incorrect) => Symptom::Wrong,
                _ if message.starts_with("its process hung") => Symptom::Hang,
                _ if message.starts_with("its process") => Symptom::Crash,
                _ => Symptom::Error,
            };
            let engine = plan.map(|row| Engine {
                operations: row.tag.operations.clone(),
                index: row.tag.engine,
            });
            Failure {
                cause: Cause { family: family.into(), engine, symptom },
                plan: plan.cloned(),
                message: message.into(),
            }
        };
        let rows =
            self.section.plans.iter().filter(|row| row.outcome.is_fault() && row.defect.is_none());
        let other = self.stopped.iter().filter(|(status, _)| *status == Status::Failed);
        rows.map(|row| failure(Some(row), row.reason.as_deref().unwrap_or_default()))
            .chain(other.map(|(_, message)| failure(None, message)))
            .collect()
    }
}

/// The worker's part.
pub fn in_worker(
    (probe, until): (Probe, Option<SystemTime>),
    compile_limit: Option<u16>,
    flags: &Flags,
    target: &Target,
    watch: &Watch,
) -> Result<Examined> {
    let (problem, _) = probe.task.read()?;
    let run =
        Run::new("", problem.clone(), &Flags { fill: probe.fill, ..flags.clone() }, Some(target))?;
    let scope =
        Scope { only: probe.only, compile_limit, avoids_compiling: flags.avoid_compiling, until };
    let stopped = match sweep::sweep(&problem.graphs(), &scope, &run, watch) {
        // The GPU's context is lost, so this process ends with the plan still named.
        Err(error) if matches!(error.downcast_ref(), Some(Stop::Recorded)) => {
            let mut report = run.sheet.finish();
            let last_words = report.faults().pop().unwrap_or_default().replace('\n', " ");
            report.main.plans.retain(|row| row.outcome == Outcome::Failed);
            if report.main.plans.iter().all(|row| row.defect.is_some()) {
                watch.share(Examined { section: report.main, stopped: None })?;
            }
            anyhow::bail!(last_words)
        }
        result => result.err().map(|error| (stop::classify(&error).0, format!("{error:#}"))),
    };
    Ok(Examined { section: run.sheet.finish().main, stopped })
}

/// The parent's part. The inner error says why the hunt cannot go on.
pub fn ask(
    worker: &mut Worker,
    probe: &Probe,
    until: SystemTime,
) -> Result<Result<Examined, (Status, String)>> {
    let (question, mut known) = ((probe, probe.only.is_none().then_some(until)), Vec::new());
    let (answer, crashes) = worker.ask(&question, |shared: Examined| known.push(shared.section))?;
    let mut examined = match answer {
        Answer::Finished(examined) => examined,
        Answer::GivenUp(how) => Examined {
            stopped: crashes.is_empty().then_some((Status::Failed, how)),
            ..Examined::default()
        },
        Answer::Stopped(status, reason) => return Ok(Err((status, reason))),
    };
    examined.enter(&crashes, known);
    Ok(Ok(examined))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_crash_is_a_new_failure_unless_its_worker_named_a_known_defect() {
        let crash = Crash {
            plan: from_value(json!({"tag": "NormBwd_eng2"})).unwrap(),
            how: "its process ended".into(),
            is_abandoned: false,
        };
        let mut shared = Section::default();
        Crash { plan: from_value(json!({"tag": "NormFwd_eng1"})).unwrap(), ..crash.clone() }
            .enter(&mut shared);
        shared.plans[0].defect = Some("known".into());
        let counts = |known: usize| {
            let mut examined = Examined::default();
            examined.enter(&[crash.clone(), crash.clone()], vec![shared.clone(); known]);
            let with_defect = examined.section.plans.iter().filter(|row| row.defect.is_some());
            (with_defect.count(), examined.failures("norm").len())
        };
        assert_eq!([counts(0), counts(1), counts(2)], [(0, 1), (0, 1), (1, 0)]);
    }
}
