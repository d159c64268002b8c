//! The parent's side: keeping a worker going, whatever a plan does to it.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cudnn::{Candidate, Notes, Rejection};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::message::{Assignment, Event, IS_WORKER, Suspect};
use common::child::{self, Ending, Running};
use common::report::json::{Environment, Section};
use common::report::status::{Outcome, Status};
use common::run::arguments;

/// After so many crashes on one question, it is given up.
const MAX_CRASHES: usize = 12;

/// A plan that killed a worker, and how.
#[derive(Debug, Clone)]
pub struct Crash {
    pub plan: Suspect,
    pub how: String,
    /// It only outlasted the worker's patience, which is no fault.
    pub is_abandoned: bool,
}

impl Crash {
    /// Records it in the section that it is for.
    pub fn enter(&self, section: &mut Section) {
        let plan = Err(Rejection::Filtered(self.how.clone()));
        let unbuilt = Candidate { tag: self.plan.tag.clone(), notes: Notes::default(), plan };
        let outcome = if self.is_abandoned { Outcome::Built } else { Outcome::Failed };
        section.row(&unbuilt).conclude(outcome, Some(self.how.clone()));
    }
}

#[derive(Debug)]
pub enum Answer<R> {
    Finished(R),
    /// A worker died with no plan to blame, or too many did. The text says how.
    GivenUp(String),
    /// The device cannot be opened, or the run was interrupted.
    Stopped(Status, String),
}

/// A process that is started when it is first needed, and again after each crash.
pub struct Worker {
    command: Command,
    /// How long it may be silent.
    limit: Duration,
    running: Option<(Running, BufReader<UnixStream>)>,
    pub environment: Environment,
}

impl Worker {
    pub fn new(mut command: Command, limit: Duration) -> Worker {
        command.env(IS_WORKER, "1");
        Worker { command, limit, running: None, environment: Environment::default() }
    }

    /// This program with these arguments again, which must call [`super::serve_if_worker`].
    pub fn own_command() -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(&arguments::words()[1..]);
        Ok(command)
    }

    /// The answer, and the plans that killed workers on the way. `partial` sees what is shared early.
    pub fn ask<R: DeserializeOwned>(
        &mut self,
        question: &impl Serialize,
        mut partial: impl FnMut(R),
    ) -> Result<(Answer<R>, Vec<Crash>)> {
        let mut crashes: Vec<Crash> = Vec::new();
        loop {
            let plans = |only_abandoned: bool| {
                crashes
                    .iter()
                    .filter(|crash| crash.is_abandoned || !only_abandoned)
                    .map(|crash| crash.plan.clone())
                    .collect()
            };
            let assignment =
                Assignment { question, quarantined: plans(false), abandoned: plans(true) };
            let (answer, crash) = self.converse(&assignment, &mut partial)?;
            let is_restarted = crash.is_some() && crashes.len() < MAX_CRASHES;
            crashes.extend(crash);
            if is_restarted {
                continue;
            }
            return Ok((answer, crashes));
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    fn start(&mut self) -> Result<(Running, BufReader<UnixStream>)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(Duration::from_millis(20)))?;
        let running = Running::start(&mut self.command, OwnedFd::from(theirs).into())?;
        Ok((running, BufReader::new(ours)))
    }

    fn converse<R: DeserializeOwned>(
        &mut self,
        assignment: &impl Serialize,
        partial: &mut impl FnMut(R),
    ) -> Result<(Answer<R>, Option<Crash>)> {
        let mut has_started = self.running.is_some();
        let (mut process, mut line_in) = self.running.take().map_or_else(|| self.start(), Ok)?;
        // A worker that has already died is found out below.
        line_in.get_ref().write_all(format!("{}\n", serde_json::json!(assignment)).as_bytes()).ok();
        let (mut line, mut heard, mut suspect, mut limit) =
            (Vec::new(), Instant::now(), None, self.limit);
        let ending = loop {
            // Asked first, so that all that it wrote before it ended is still read.
            let ended = process.ending(heard, limit)?;
            while line_in.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
                heard = Instant::now();
                let event = serde_json::from_slice(&std::mem::take(&mut line));
                match event.context("the worker's message is unreadable")? {
                    Event::Opened(environment) => {
                        (self.environment, has_started) = (environment, true)
                    }
                    Event::Trying(plan) => (suspect, limit) = (plan, self.limit),
                    Event::Patience(patience) => limit = patience.min(self.limit),
                    Event::Partial(so_far) => partial(so_far),
                    Event::Stopped(status, reason) => {
                        return Ok((Answer::Stopped(status, reason), None));
                    }
                    Event::Finished(result) => {
                        self.running = Some((process, line_in));
                        return Ok((Answer::Finished(result), None));
                    }
                }
                if child::interrupted() {
                    break;
                }
            }
            if let Some(ending) = ended {
                break ending;
            }
        };
        let stderr = process.finish(ending)?.stderr;
        let last_words =
            stderr.trim().lines().last().map_or(String::new(), |line| format!(": {line}"));
        let (how, is_abandoned) = match ending {
            Ending::Interrupted => {
                return Ok((Answer::Stopped(Status::Unavailable, "interrupted".into()), None));
            }
            // Until it has opened the device, it has asked cuDNN for nothing.
            Ending::TimedOut(limit) if !has_started && suspect.is_none() => {
                let reason = format!(
                    "a worker did not start within the --time-limit of {limit:?}, so nothing was tested"
                );
                return Ok((Answer::Stopped(Status::Unavailable, reason), None));
            }
            Ending::TimedOut(patience) if patience < self.limit => {
                (format!("given up after {patience:.1?}, and not checked"), true)
            }
            _ => (format!("its process {ending}{last_words}"), false),
        };
        Ok((Answer::GivenUp(how.clone()), suspect.map(|plan| Crash { plan, how, is_abandoned })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker that is killed by plan 1, hangs on plan 2, tires of plan 3, then answers, and exits.
    #[test]
    fn a_crashing_and_a_hanging_plan_are_each_quarantined_and_the_run_goes_on() {
        let script = r#"read -r asked
            try() { case $asked in *$1*) ;; *) echo "{\"Trying\":{\"tag\":\"ConvFwd_$1\"}}" >&0; $2;; esac; }
            try eng1 "kill -SEGV $$"
            try eng2 "sleep 600"
            impatient() { echo '{"Patience": {"secs": 0, "nanos": 1000}}' >&0; sleep 600; }
            try eng3 impatient
            echo '{"Partial": 1}' >&0
            echo '{"Finished": 2}' >&0
            echo last words >&2
            exit 9"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        let (mut worker, mut shared) = (Worker::new(shell, Duration::from_secs(2)), Vec::new());
        let (answer, crashes) = worker.ask(&(), |so_far: u32| shared.push(so_far)).unwrap();
        assert!(matches!(answer, Answer::Finished(2)) && shared == [1]);
        assert!(
            matches!(&crashes[..], [a, b, _] if a.how.contains("SIGSEGV") && b.how.contains("hung"))
        );
        assert_eq!(
            Vec::from_iter(crashes.iter().map(|crash| (crash.plan.tag.engine, crash.is_abandoned))),
            [(1, false), (2, false), (3, true)]
        );
        let (answer, crashes) = worker.ask(&(), |_: u32| ()).unwrap();
        assert!(
            matches!(answer, Answer::GivenUp(how) if how.ends_with("exit status: 9: last words"))
        );
        assert!(crashes.is_empty());
    }
}
