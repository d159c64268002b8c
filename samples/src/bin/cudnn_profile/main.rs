//! Bring your own convolution: get its fastest correct plan, and the reason.

mod advise;
mod api_log;
mod args;
mod benchdnn;
mod case;
mod html;
mod input;
mod print;
mod result;
mod supervisor;
mod tune;
mod watch;
mod worker;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use common::child;
use common::device::open::Device;
use common::ops::conv::ShapeFlags;
use common::ops::conv::{Op, Problem};
use common::ops::family::Family;
use common::report::json::SCHEMA;
use common::report::output;
use common::report::status::Status;
use common::run::flags::Flags;
use common::run::{entry, stop};
use common::{Invalid, require, say};
use cudnn::errata::{Errata, Rule, Subject};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::args::Args;
use crate::case::Case;
use crate::input::Input;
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
            (status.to_string(), Some(format!("{error:#}")))
        }
    };
    let code = status.parse().map_or(0, Status::code);
    (report["status"], report["reason"]) = (status.into(), reason.into());
    output::json(&report);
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
    let known_errata = args.flags.filter()?.errata().clone();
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
    require_outputs(&args)?;

    child::catch_interrupts()?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len} {elapsed}, about {eta} left",
    )?);
    progress.enable_steady_tick(Duration::from_millis(200));
    let program = std::env::current_exe()?;
    let worker = || {
        let mut worker = Command::new(&program);
        worker.args(std::env::args_os().skip(1));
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
    }
    Ok(Some((status, verdict)))
}

/// A file that cannot be written is better refused now than after an hour's tuning.
fn require_outputs(args: &Args) -> Result<()> {
    let outputs = || [&args.csv, &args.html, &args.write_errata].into_iter().flatten();
    let real = |file: &PathBuf| file.canonicalize().or_else(|_| std::path::absolute(file)).ok();
    if let Some(file) = outputs().chain(&args.problems).filter_map(real).duplicates().next() {
        anyhow::bail!(Invalid(format!(
            "{} is named for two things, and one would replace the other",
            file.display()
        )));
    }
    Ok(outputs().try_for_each(|file| files::require_writable(file))?)
}

fn read_input(args: &Args) -> Result<Input> {
    let base = args.shape.apply(&Problem::parse(Problem::USUAL)?)?;
    let mut input = match &args.problems {
        Some(path) if path.as_os_str() == "-" => input::read("stdin", std::io::stdin(), &base)?,
        Some(path) => {
            let file = std::fs::File::open(path)
                .map_err(|cause| Invalid(format!("--problems {}: {cause}", path.display())))?;
            input::read(&path.display().to_string(), file, &base)?
        }
        None if !args.problem.is_empty() => {
            input::read("--problem", args.problem.join("\n").as_bytes(), &base)?
        }
        None => Input::of(Case { problem: base, name: String::new(), count: 1 }),
    };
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

fn save(
    args: &Args,
    outcome: &Outcome,
    cases: &[Case],
    known: &Errata,
    verdict: &str,
) -> Result<()> {
    if let Some(file) = &args.csv {
        files::write(file, print::csv(&outcome.results)?)?;
    }
    if let Some(file) = &args.html {
        files::write(file, html::page(&outcome.environment, &outcome.results, verdict)?)?;
    }
    if let Some(file) = &args.write_errata {
        files::write(file, errata(outcome, cases, known).to_json())?;
    }
    Ok(())
}

fn errata(outcome: &Outcome, cases: &[Case], known: &Errata) -> Errata {
    let (version, arch) =
        (outcome.environment.cudnn_version.unwrap_or(0), outcome.environment.arch.unwrap_or(0));
    let mut errata = known.clone();
    let sections = outcome.results.iter().zip(cases).flat_map(|(result, case)| {
        let forms = result.comparisons.iter().filter_map(|form| {
            Some((Problem::deserialize(&form.section.problem).ok()?, &form.section))
        });
        forms.chain([(case.problem.clone(), &result.section)])
    });
    for (problem, section) in sections {
        for row in section.plans.iter().filter(|row| row.outcome.is_fault()) {
            let mut subject = Subject::new(row.tag.clone(), cudnn::Version(version), arch);
            (subject.input, subject.filter) =
                (problem.x().dims().to_vec(), problem.w().dims().to_vec());
            let mut rule =
                Rule::for_exactly(&format!("profile-{}", errata.rules.len() + 1), &subject);
            rule.comment = format!(
                "{} with {problem}: {}",
                row.outcome,
                row.reason.as_deref().unwrap_or_default().lines().next().unwrap_or_default()
            );
            errata.rules.push(rule);
        }
    }
    errata
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_errata_block_the_faulty_plan_and_no_neighbour() {
        let case = Case {
            problem: Problem::parse("--input 2,4,9,9 --filter 8,4,3,3").unwrap(),
            name: String::new(),
            count: 1,
        };
        let row = |tag: &str, outcome: &str| json!({"tag": tag, "engine": 5, "knobs": {}, "notes": [], "outcome": outcome});
        let mut result = result::CaseResult::new(&case.task(), &case.problem);
        result.section.plans = serde_json::from_value(json!([
            row("ConvFwd_eng5_k2=4", "incorrect"),
            row("ConvFwd_eng5_k2=3", "passed")
        ]))
        .unwrap();
        let mut outcome = Outcome { results: vec![result], ..Outcome::default() };
        (outcome.environment.cudnn_version, outcome.environment.arch) = (Some(91900), Some(90));

        let written =
            Errata::from_json(&errata(&outcome, &[case], &Errata::default()).to_json()).unwrap();
        let blocks = |tag: &str, version, batch| {
            let mut subject = Subject::new(tag.parse().unwrap(), cudnn::Version(version), 90);
            (subject.input, subject.filter) = (vec![batch, 4, 9, 9], vec![8, 4, 3, 3]);
            written.blocks(&subject).is_some()
        };
        assert!(blocks("ConvFwd_eng5_k2=4", 91900, 2));
        assert!(
            !blocks("ConvFwd_eng5_k2=3", 91900, 2)
                && !blocks("ConvFwd_eng5_k2=4", 91901, 2)
                && !blocks("ConvFwd_eng5_k2=4", 91900, 3)
        );
    }
}
