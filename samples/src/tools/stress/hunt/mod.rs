//! `--hunt`: every plan of many random problems, in worker processes, in search of faults in cuDNN.

mod draw;
mod examine;
mod search;
mod shrink;
mod tally;

use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clap::{Args as _, CommandFactory, FromArgMatches};
use common::device::open::Device;
use common::report::json::SCHEMA;
use common::report::output;
use common::report::status::Status;
use common::run::flags::Flags;
use common::run::{entry, stop};
use common::{child, require, say};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use tools::errata_file::ErrataFile;
use tools::problems::FAMILIES;
use tools::worker::{self, Worker};

use self::draw::Probe;
use self::tally::Tally;
use crate::args::Args;

/// Without a terminal, progress is a line this often.
const LINE_EVERY: u64 = 10;

pub fn main() -> ExitCode {
    let (tally, started) = (Mutex::<Tally>::default(), Instant::now());
    let result = run(&tally);
    let tally = tally.into_inner().unwrap();
    let (status, reason) = result.map_or_else(
        |error| (stop::classify(&error).0, format!("{error:#}")),
        |()| tally.verdict(),
    );
    if tally.total.problems > 0 {
        tally.print();
    }
    match status.code() {
        0 => say!("{status}: {reason}"),
        _ => output::aside(format_args!("{status}: {reason}")),
    }
    let mut report = serde_json::json!({
        "schema": SCHEMA, "sample": env!("CARGO_BIN_NAME"), "status": status,
        "reason": (status.code() != 0).then_some(reason), "seconds": started.elapsed().as_secs_f64(),
    });
    serde_json::json!(tally)
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| report[key] = value.clone());
    output::finish(&report);
    status.into()
}

fn run(tally: &Mutex<Tally>) -> Result<()> {
    let matches = entry::parse(env!("CARGO_BIN_NAME"), Flags::augment_args(Args::command()))?;
    let (args, flags) =
        (Args::from_arg_matches(&matches)?, Flags::from_arg_matches(&matches)?.seeing_defects());
    worker::serve_if_worker(&flags, |question, target, watch| {
        examine::in_worker(question, args.compile_limit, &flags, target, watch)
    });
    require!(
        flags.device != Device::Host,
        "--device host has no plans to hunt in: name a GPU or a device profile"
    );
    flags.filter()?;
    let errata = Mutex::new(
        args.write_errata.as_ref().map(|file| ErrataFile::open(file, &flags)).transpose()?,
    );
    child::catch_interrupts()?;

    let (started, length, next) =
        (Instant::now(), args.hunt.unwrap_or_default(), AtomicU64::new(0));
    let until = SystemTime::now() + length;
    let share = || -> Result<()> {
        let mut command = Worker::own_command()?;
        child::with_one_queue(&mut command);
        // The workers already fill the cores.
        command.env("RAYON_NUM_THREADS", "1");
        let (mut worker, mut result) = (Worker::new(command, args.time_limit), Ok(()));
        let numbers = std::iter::from_fn(|| {
            (started.elapsed() < length).then(|| next.fetch_add(1, Ordering::Relaxed))
        });
        let families = args.family.unwrap_or(FAMILIES);
        let problems =
            numbers.map(|number| (number, draw::problem(families, flags.fill, flags.seed, number)));
        let mut examine = |probe: &Probe| {
            let examined = match examine::ask(&mut worker, probe, until)? {
                Ok(examined) => examined,
                Err(stopped) => {
                    tally.lock().unwrap().stopped = Some(stopped);
                    return Ok(None);
                }
            };
            tally.lock().unwrap().environment = worker.environment.clone();
            let is_wanted = probe.only.is_none()
                && examined.section.plans.iter().any(|row| row.outcome.is_fault());
            if let Some(errata) = errata.lock().unwrap().as_mut().filter(|_| is_wanted) {
                errata.block(
                    &examined.section.plans,
                    &probe.task.flags,
                    &probe.task.read()?.0.graphs(),
                    &worker.environment,
                );
                errata.save()?;
            }
            Ok(Some(examined))
        };
        search::search(
            problems,
            |probe| examine(probe).map_err(|error| result = Err(error)).ok()?,
            tally,
        );
        result
    };
    let jobs = args.jobs.map_or(rayon::current_num_threads().min(16), usize::from);
    let result = thread::scope(|scope| {
        let shares = (0..jobs).map(|_| scope.spawn(share)).collect_vec();
        show_progress(tally, length, || shares.iter().all(|share| share.is_finished()))?;
        shares.into_iter().try_for_each(|share| share.join().unwrap())
    });

    let mut tally = tally.lock().unwrap();
    let mut needed = vec!["--seed".to_owned(), flags.seed.to_string()];
    if flags.device != Device::Auto {
        needed.extend(["--device".into(), flags.device.to_string()]);
    }
    needed.extend(flags.avoid_defects.then(|| "--avoid-defects".into()));
    tally.describe(&needed);
    let has_started = tally.stopped.as_ref().is_none_or(|(status, _)| *status != Status::Invalid);
    errata.lock().unwrap().iter().filter(|_| has_started).try_for_each(ErrataFile::save).and(result)
}

fn show_progress(tally: &Mutex<Tally>, length: Duration, is_over: impl Fn() -> bool) -> Result<()> {
    let bar = ProgressBar::new(length.as_secs())
        .with_style(ProgressStyle::with_template("{bar:20} {elapsed} {msg}")?);
    let (mut lines, mut told) = (0, 0);
    while !is_over() {
        thread::sleep(Duration::from_millis(50));
        let (tally, seconds) = (tally.lock().unwrap(), bar.elapsed().as_secs());
        bar.set_position(seconds);
        bar.set_message(tally.progress());
        if bar.is_hidden() && seconds / LINE_EVERY > lines {
            lines = seconds / LINE_EVERY;
            output::aside(format_args!("[{seconds} s] {}", tally.progress()));
        }
        // Said at once, so that even a killed run has left them.
        for finding in &tally.failures[std::mem::replace(&mut told, tally.failures.len())..] {
            let (cause, plan) = (&finding.cause, finding.plan.as_deref().unwrap_or("no plan"));
            bar.suspend(|| {
                output::aside(format_args!(
                    "found    {}, {plan}: --family {} {}",
                    cause.symptom, cause.family, finding.found_on
                ))
            });
        }
    }
    bar.finish_and_clear();
    Ok(())
}
