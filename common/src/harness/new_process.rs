//! Running a lesson's own command again in another process, and keeping its result.

use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::child::{self, Finished};
use super::report::{Comparison, Report, Section, Status};
use super::{Harness, output};

const TIME_LIMIT: Duration = Duration::from_secs(1800);

impl Harness {
    /// Runs this command again with more arguments, and keeps its result as a comparison.
    pub fn compare_in_new_process(&self, name: &str, more: &[&OsStr]) -> Result<Section> {
        self.keep_result(name, run(self.same_command(more)?)?)
    }

    pub(super) fn same_command(&self, more: &[&OsStr]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).args(more);
        command.arg("--json").arg("--cudnn").arg(self.target().cudnn().folder());
        Ok(command)
    }

    pub(super) fn keep_result(&self, name: &str, finished: Finished) -> Result<Section> {
        if self.flags().trace {
            output::aside(&finished.stderr);
        }
        let Ok(theirs) = serde_json::from_str::<Report>(&finished.stdout) else {
            bail!("the process for {name:?} {}: {}", finished.ending, finished.stderr);
        };
        let Report { status, reason, main, rows, verified, mut findings, .. } = theirs;
        self.update(|report| {
            report.comparisons.push(Comparison {
                name: name.to_owned(),
                reason: reason.clone(),
                section: main.clone(),
            });
            report.rows.extend(rows);
            report.verified += verified;
        });
        if let Some(finding) = findings.pop().filter(|_| status == Status::Unavailable) {
            bail!(finding);
        }
        ensure!(status.code() == 0, "the process for {name:?}: {}", reason.unwrap_or_default());
        Ok(main)
    }
}

pub(super) fn run(mut command: Command) -> std::io::Result<Finished> {
    child::run(&mut command, TIME_LIMIT)
}
