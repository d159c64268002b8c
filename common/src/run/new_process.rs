//! Running a lesson's own command again in another process, and keeping its result.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::arguments;
use super::state::Run;
use crate::child::{self, Finished};
use crate::report::json::{Comparison, Report, Section};
use crate::report::output;
use crate::report::status::Status;

const TIME_LIMIT: Duration = Duration::from_secs(1800);

impl Run {
    /// Runs this command again with more arguments, and keeps its result as a comparison.
    pub fn compare_in_new_process(&self, name: &str, more: &[&OsStr]) -> Result<Section> {
        keep_result(self, name, child::run(&mut same_command(self, more)?, TIME_LIMIT)?)
    }
}

pub fn same_command(run: &Run, more: &[&OsStr]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(&arguments::without_outputs()[1..]).args(more);
    command.arg("--json").arg("--cudnn").arg(run.device().cudnn().folder());
    Ok(command)
}

pub fn keep_result(run: &Run, name: &str, finished: Finished) -> Result<Section> {
    if run.flags.trace {
        output::aside(&finished.stderr);
    }
    let Ok(theirs) = serde_json::from_str::<Report>(&finished.stdout) else {
        bail!("the process for {name:?} {}: {}", finished.ending, finished.stderr);
    };
    let Report { status, reason, main, rows, verified, warnings, mut findings, .. } = theirs;
    run.sheet.report(|report| {
        report.comparisons.push(Comparison {
            name: name.to_owned(),
            reason: reason.clone(),
            section: main.clone(),
        });
        report.rows.extend(rows);
        report.warnings.extend(warnings);
        report.verified += verified;
    });
    if let Some(finding) = findings.pop().filter(|_| status == Status::Unavailable) {
        bail!(finding);
    }
    ensure!(status.code() == 0, "the process for {name:?}: {}", reason.unwrap_or_default());
    Ok(main)
}

/// Runs a process that stops itself before it needs the GPU, and goes on once it has the `floor`.
pub fn finish_in_turn(mut command: Command, floor: &Mutex<()>) -> std::io::Result<Finished> {
    let command = child::with_huge_pages(&mut command).env(child::COMPANY, "stop");
    child::run_in_turn(command, TIME_LIMIT, || floor.lock())
}
