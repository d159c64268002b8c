//! Bring your own convolution: get its fastest correct plan, and the reason.

mod advise;
mod api_log;
mod args;
mod benchdnn;
mod case;
mod html;
mod input;
mod outputs;
mod print;
mod result;
mod supervisor;
mod tune;
mod watch;
mod worker;

use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use common::check::checker::Checker;
use common::child;
use common::device::open::Device;
use common::ops::conv::ShapeFlags;
use common::ops::conv::{Op, Problem};
use common::ops::family::Family;
use common::report::json::SCHEMA;
use common::report::output;
use common::report::status::Status;
use common::run::flags::Flags;
use common::run::{arguments, entry, stop};
use common::{Invalid, require, say};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::args::Args;
use crate::case::Case;
use crate::input::Input;
use crate::outputs::save;
use crate::supervisor::Outcome;

fn main() -> ExitCode {
    let mut report = json!({"schema": SCHEMA, "sample": env!("CARGO_BIN_NAME"), "status": null, "reason": null, "environment": null,
                            "problems": [], "other_graphs": 0, "warnings": [], "results": []});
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
    let about = "Check and time every plan for your convolutions, and say why the best one is best";
    let args = Args::from_arg_matches(&entry::parse(
        env!("CARGO_BIN_NAME"),
        Args::command().about(about).mut_arg("trace", |trace| trace.hide(true)),
    )?)?;
    if let Some(folder) = std::env::var_os(supervisor::WORKER) {
        let lost = worker::work(&args, folder.as_ref()).map_err(output::aside).is_err();
        // A thread of the tuner may still be inside the compiler.
        child::exit_now(lost.into());
    }
    let known_errata = outputs::known_errata(&args)?;
    let Input { cases, is_log, other_graphs, complaints, .. } = read_input(&args)?;
    complaints.iter().for_each(|complaint| output::aside(format_args!("warning: {complaint}")));
    (report["problems"], report["other_graphs"], report["warnings"]) =
        (cases.iter().map(Case::json).collect(), other_graphs.into(), json!(complaints));
    if is_log {
        say!(
            "log      {}, {} distinct; {} held none",
            output::count(cases.iter().map(|case| case.count).sum::<u64>(), "convolution"),
            cases.len(),
            output::count(other_graphs, "graph")
        );
    }
    if args.list {
        cases
            .iter()
            .for_each(|Case { problem, name, count }| say!("{problem}  # {name:?} ×{count}"));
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

    require!(
        args.flags.device != Device::Host,
        "--device host has no plans to profile: name a GPU or a device profile"
    );
    if args.flags.load.is_some() {
        Checker::new(Arc::new(cases[0].problem.clone()), args.flags.source()).given()?;
    }
    outputs::require_writable(&args)?;

    child::catch_interrupts()?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len} {elapsed}, about {eta} left",
    )?);
    progress.enable_steady_tick(Duration::from_millis(200));
    let program = std::env::current_exe()?;
    let worker = || {
        let mut worker = Command::new(&program);
        worker.args(&arguments::words()[1..]);
        worker
    };
    // Files are rewritten as results arrive, so that even a killed run keeps what it finished.
    let (mut saved, mut pause) = (Instant::now(), Duration::ZERO);
    let outcome = supervisor::supervise(
        &cases.iter().map(Case::task).collect_vec(),
        worker,
        args.time_limit,
        |outcome| {
            progress.inc(1);
            progress.suspend(|| {
                let result = &outcome.results[outcome.results.len() - 1];
                print::details(result, cases.len() == 1 || args.flags.all, args.flags.all);
                // The verdict gives a lone problem's reason.
                if let Some(reason) = result.reason.as_ref().filter(|_| cases.len() > 1) {
                    say!("{}: {reason}", result.status);
                }
            });
            if saved.elapsed() >= pause {
                pause = 20
                    * output::timed(|| {
                        save(&args, outcome, &cases, &known_errata, "The run has not finished.")
                            .ok()
                    })
                    .1;
                saved = Instant::now();
            }
        },
    )?;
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
        print::summary(&outcome.results);
        say!(
            "device   {device}, cuDNN {} in {}",
            cudnn::Version(version),
            outcome.environment.cudnn_path.as_deref().unwrap_or_default()
        );
        save(&args, &outcome, &cases, &known_errata, &format!("{status}: {verdict}"))?;
    } else {
        outputs::withdraw(&format!("{status}: {verdict}"))?;
    }
    Ok(Some((status, verdict)))
}

fn read_input(args: &Args) -> Result<Input> {
    let base = args.shape.apply(&Problem::parse(Problem::USUAL)?)?;
    let read = |path: &std::path::PathBuf| {
        if path.as_os_str() == "-" {
            return input::read("stdin", std::io::stdin(), &base);
        }
        let file = std::fs::File::open(path)
            .map_err(|cause| Invalid(format!("--problems {}: {cause}", path.display())))?;
        input::read(&path.display().to_string(), file, &base)
    };
    let mut inputs: Vec<Input> = args.problems.iter().map(read).try_collect()?;
    if !args.problem.is_empty() {
        inputs.push(input::read("--problem", args.problem.join("\n").as_bytes(), &base)?);
    } else if inputs.is_empty() {
        inputs.push(Input::of(Case { problem: base, name: String::new(), count: 1 }));
    }
    inputs
        .into_iter()
        .try_fold(Input::default(), |all, input| Ok(all.and(with_operations(input, args)?)))
}

/// A log names each problem's operation, and `--op` picks among them. Elsewhere it sets them.
fn with_operations(mut input: Input, args: &Args) -> Result<Input> {
    if input.is_log {
        let ShapeFlags { dtype, layout, mode, .. } = args.shape;
        require!(
            dtype.is_none() && layout.is_none() && mode.is_none(),
            "a log gives each problem's own --dtype, --layout and --mode"
        );
        input.cases.retain(|case| args.op.is_none_or(|ops| ops.contains(&case.problem.op)));
        require!(!input.cases.is_empty(), "the log has no convolution with that --op");
    } else {
        let each_op = input.cases.iter().cartesian_product(args.op.unwrap_or(&[Op::Fprop]));
        input.cases = each_op
            .map(|(case, &op)| Case {
                problem: Problem { op, ..case.problem.clone() },
                ..case.clone()
            })
            .collect();
    }
    Ok(input)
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
