//! What becomes of one problem: the worker's part, and how the parent reads it.

use std::time::SystemTime;

use anyhow::Result;
use common::check::checker::{Checker, Source};
use common::lesson::Stop;
use common::report::json::{PlanRow, Section};
use common::report::status::{Outcome, Status};
use common::run::flags::Flags;
use common::run::{lesson, stop};
use common::worker::{Answer, Watch, Worker};
use cudnn::Target;
use serde::{Deserialize, Serialize};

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
    let (workload, _) = probe.task.read()?;
    let checker = Checker::new(workload.clone(), Source { fill: probe.fill, ..flags.source() });
    let lesson = lesson::start("", flags.clone(), flags.filter()?, target.clone(), checker.into());
    let scope =
        Scope { only: probe.only, compile_limit, avoids_compiling: flags.avoid_compiling, until };
    let stopped = match sweep::sweep(&workload.graphs(), &scope, &lesson, watch) {
        // The GPU's context is lost, so this process ends with the plan still named.
        Err(error) if matches!(error.downcast_ref(), Some(Stop::Recorded)) => {
            anyhow::bail!(
                lesson.sheet.finish().faults().pop().unwrap_or_default().replace('\n', " ")
            )
        }
        result => result.err().map(|error| (stop::classify(&error).0, format!("{error:#}"))),
    };
    Ok(Examined { section: lesson.sheet.finish().main, stopped })
}

/// The parent's part. The inner error says why the hunt cannot go on.
pub fn ask(
    worker: &mut Worker,
    probe: &Probe,
    until: SystemTime,
) -> Result<Result<Examined, (Status, String)>> {
    let (answer, crashes) = worker.ask(&(probe, probe.only.is_none().then_some(until)), drop)?;
    let mut examined = match answer {
        Answer::Finished(examined) => examined,
        Answer::GivenUp(how) => Examined {
            stopped: crashes.is_empty().then_some((Status::Failed, how)),
            ..Examined::default()
        },
        Answer::Stopped(status, reason) => return Ok(Err((status, reason))),
    };
    crashes.iter().for_each(|crash| crash.enter(&mut examined.section));
    Ok(Ok(examined))
}
