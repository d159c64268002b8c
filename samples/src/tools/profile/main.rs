//! Bring your own layers: get the fastest correct plan of each, and the reason.

mod advise;
mod args;
mod case;
mod coverage;
mod crew;
mod html;
mod input;
mod outputs;
mod print;
mod question;
mod read;
mod result;
mod screen;
mod step;
mod supervisor;
mod tune;
mod worker;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::FromArgMatches;
use common::device::open::Device;
use common::report::json::SCHEMA;
use common::report::output;
use common::report::status::Status;
use common::run::flags::Flags;
use common::run::{entry, stop};
use common::{child, require, say};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use rayon::prelude::*;
use serde_json::{Value, json};
use tools::worker::Worker;
use verify::Checker;

use crate::args::Args;
use crate::case::Case;
use crate::input::Input;
use crate::outputs::Outputs;
use crate::result::CaseResult;
use crate::step::Step;
use crate::supervisor::{Outcome, Progress};

fn main() -> ExitCode {
    let mut report = json!({"schema": SCHEMA, "sample": env!("CARGO_BIN_NAME"), "status": null, "reason": null, "environment": null,
                            "coverage": null, "left_out": [], "savings": [], "problems": [], "other_graphs": 0, "warnings": [], "results": [], "step": null});
    let (status, reason) = match run(&mut report) {
        Ok(None) => ("listed".to_owned(), None),
        Ok(Some((status, verdict))) => {
            say!("{status}: {verdict}");
            (status.to_string(), Some(verdict).filter(|_| status.code() != 0))
        }
        Err(error) => {
            let status = stop::classify(&error).0;
            output::aside(format_args!("{status}: {error:#}"));
            if report["results"][0].is_null() {
                outputs::withdraw(&format!("{status}: {error:#}")).unwrap_or_else(output::aside);
            }
            (status.to_string(), Some(format!("{error:#}")))
        }
    };
    let code = status.parse().map_or(0, Status::code);
    (report["status"], report["reason"]) = (status.into(), reason.into());
    output::finish(&report);
    code.into()
}

/// The status and the verdict, or `None` for `--list`.
fn run(report: &mut Value) -> Result<Option<(Status, String)>> {
    let matches = entry::parse(env!("CARGO_BIN_NAME"), args::command())?;
    let args = Args::from_arg_matches(&matches)?;
    worker::serve_if_worker(&args);
    let Input { cases, other_graphs, complaints, accounts, steps, kernels, .. } =
        input::read(&args, &matches)?;
    complaints.iter().for_each(|complaint| output::aside(format_args!("warning: {complaint}")));
    let problems: Vec<Value> = cases.par_iter().map(Case::json).collect::<Result<_, _>>()?;
    let coverage = kernels.account(&cases);
    let accounts = accounts.iter().map(|account| format!("read     {account}"));
    // In a list they are comments, so that it can be read back.
    let mark = if args.list { "# " } else { "" };
    coverage.iter().cloned().chain(accounts).for_each(|line| say!("{mark}{line}"));
    if args.list {
        cases.iter().zip(&problems).for_each(|(case, json)| print::listed(case, &json["defects"]));
    }
    (report["coverage"], report["left_out"]) =
        (json!(kernels.coverage(&cases)), json!(kernels.largest()));
    (report["problems"], report["other_graphs"], report["warnings"]) =
        (problems.into(), other_graphs.into(), json!(complaints));
    if args.list {
        return Ok(None);
    }
    require!(
        !args.flags.trace,
        "--trace is for the lessons; here CUDNN_LOGLEVEL_DBG=3 logs the calls"
    );
    require!(
        cases.len() == 1 || (args.flags.dump.is_none() && args.flags.load.is_none()),
        "--dump and --load take one problem, and there are {}",
        cases.len()
    );

    args.flags.filter()?;
    require!(
        args.flags.device != Device::Host,
        "--device host has no plans to profile: name a GPU or a device profile"
    );
    if args.flags.load.is_some() {
        Checker::new(cases[0].task.read()?.0.computation()?, args.flags.source()).given()?;
    }
    let mut outputs = Outputs::open(&args, steps, coverage)?;

    child::catch_interrupts()?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len} {elapsed}, about {eta} left",
    )?);
    progress.enable_steady_tick(Duration::from_millis(200));
    let new_worker = || Ok(Worker::new(Worker::own_command()?, args.time_limit));
    let (workers, mut ticker) =
        (crew::gather(&cases, args.jobs, new_worker)?, print::Ticker::default());
    // Files are rewritten as results arrive, so that even a killed run keeps what it finished.
    let (mut saved, mut pause) = (Instant::now(), Duration::ZERO);
    let outcome = supervisor::supervise(&cases, workers, |news| {
        let (case, result, outcome) = match news {
            Progress::Partial(so_far) => return progress.suspend(|| ticker.show(so_far)),
            Progress::Finished(case, result, outcome) => (case, result, outcome),
        };
        progress.inc(1);
        ticker = print::Ticker::default();
        progress.suspend(|| show(result, cases.len(), &args));
        outputs.add(case, result, &outcome.environment);
        if saved.elapsed() >= pause {
            pause =
                20 * output::timed(|| outputs.save(outcome, "The run has not finished.").ok()).1;
            saved = Instant::now();
        }
    })?;
    progress.finish_and_clear();
    (report["environment"], report["results"]) =
        (json!(outcome.environment), json!(outcome.results));

    let Flags { dump, load, .. } = &args.flags;
    let wants_gpu = args.advise || args.tune.is_some() || dump.is_some() || load.is_some();
    if wants_gpu && outcome.environment.kind.as_deref() == Some("profile") {
        say!("note     --tune, --advise, --dump and --load need a GPU, and did nothing");
    }
    let (status, verdict) = verdict(&outcome, cases.len());
    if let Some((device, version)) =
        outcome.environment.device.as_ref().zip(outcome.environment.cudnn_version)
    {
        let step = Step::of(&outcome.results, steps);
        print::summary(&outcome.results, steps.is_some());
        say!(
            "device   {device}, cuDNN {} in {}",
            cudnn::Version(version),
            outcome.environment.cudnn_path.as_deref().unwrap_or_default()
        );
        step.iter().for_each(|step| say!("step     {}", step.sentence()));
        let savings = step::savings(&outcome.results, steps);
        savings.iter().for_each(|saving| say!("save     {}", saving.sentence()));
        report["savings"] = json!(savings);
        report["step"] = json!(step);
        outputs.save(&outcome, &format!("{status}: {verdict}"))?;
    } else {
        outputs::withdraw(&format!("{status}: {verdict}"))?;
    }
    Ok(Some((status, verdict)))
}

fn show(result: &CaseResult, problems: usize, args: &Args) {
    print::details(result, problems == 1 || args.flags.all, args.flags.all);
    let has_no_form = result.advice.is_empty() && result.not_tried.is_empty();
    if args.advise && result.status == Status::Passed && has_no_form {
        say!("advice   none: no equivalent form applies to this problem");
    }
    // The verdict gives a lone problem's reason.
    if let Some(reason) = result.reason.as_ref().filter(|_| problems > 1) {
        say!("{}: {reason}", result.status);
    }
}

fn verdict(outcome: &Outcome, asked: usize) -> (Status, String) {
    let count = |status| outcome.results.iter().filter(|result| result.status == status).count();
    let order = [
        Status::Failed,
        Status::Unavailable,
        Status::Invalid,
        Status::Passed,
        Status::Planned,
        Status::Skipped,
    ];
    let counts = order
        .iter()
        .filter(|&&status| count(status) > 0)
        .map(|&status| format!("{} {status}", count(status)))
        .join(", ");
    let untested =
        if outcome.environment.kind.as_deref() == Some("gpu") { "" } else { " No GPU was tested." };
    match (&outcome.stopped, &outcome.results[..]) {
        (Some((status, reason)), []) => (*status, reason.clone()),
        (Some((status, reason)), results) => {
            let status = if count(Status::Failed) > 0 { Status::Failed } else { *status };
            let asked = output::count(asked, "problem");
            (status, format!("{reason} after {} of {asked} ({counts})", results.len()))
        }
        (None, [only]) if only.reason.is_some() => (
            only.status,
            format!("{}\n{}", only.reason.iter().join(""), untested.trim()).trim_end().to_owned(),
        ),
        (None, _) => (
            order.into_iter().find(|&status| count(status) > 0).unwrap_or(Status::Failed),
            format!("{counts}.{untested}"),
        ),
    }
}
