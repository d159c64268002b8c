//! The smoke test: the doctor, then every sample on every GPU, then one verdict.

mod args;
mod compare;
mod expected;
mod health;
mod junit;
mod prometheus;
mod report;
mod report_dir;
mod result;
mod runner;
mod tasks;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches};
use common::child;
use common::device::finding::{Finding, Severity};
use common::device::open::Device;
use common::report::output;
use common::report::status::Status;
use common::run::{arguments, entry, flags, stop};
use common::{Invalid, require, say};
use indicatif::{ProgressBar, ProgressStyle};
use itertools::Itertools;
use tools::machine::checkup::Checkup;

use crate::args::Args;
use crate::compare::Baseline;
use crate::report::Report;
use crate::result::{Fault, TaskResult};
use crate::runner::Runner;
use crate::tasks::{Level, Task};

fn main() -> ExitCode {
    // This one must outlive its parent, so it comes before any that ties itself to that.
    prometheus::answer_parent();
    health::answer_parent();
    let mut report = Report::new();
    match run(&mut report) {
        Ok(false) => return ExitCode::SUCCESS,
        Ok(true) => say!("{}: {}", report.status, report.reason),
        Err(error) => {
            (report.status, report.reason) = (stop::classify(&error).0, format!("{error:#}"));
            output::aside(format_args!("{}: {}", report.status, report.reason));
            // An earlier run's green files must not stand for this one.
            write_files(&report).ok();
        }
    }
    output::finish(&report);
    report.status.into()
}

/// Writes every file that can be written, and returns the first error. It needs no parsed arguments.
fn write_files(report: &Report) -> Result<()> {
    let write = |flag, contents: &dyn Fn(&Report) -> Result<String>| {
        arguments::output_of(flag)?
            .map_or(Ok(()), |file| Ok(files::write(&file, contents(report)?)?))
    };
    let own_name = format!("{}.json", report.stamp.host.replace('/', "_"));
    let in_folder = || {
        let file = arguments::output_within("--report-dir", Some(&own_name))?;
        file.map_or(Ok(()), |file| report_dir::leave(&file, &serde_json::json!(report)))
    };
    let written: [Result<()>; 3] = [
        in_folder(),
        write("--junit", &junit::junit),
        write("--prometheus", &|report| Ok(prometheus::metrics(report))),
    ];
    written.into_iter().collect()
}

/// Returns whether there is a verdict: `--list` has none.
fn run(report: &mut Report) -> Result<bool> {
    let args = Args::from_arg_matches(&entry::parse(env!("CARGO_BIN_NAME"), Args::command())?)?;
    let names = select(&args, &Checkup::default())?.into_iter().map(|task| task.name).collect_vec();
    if args.list {
        say!("{}", names.join("\n"));
        output::finish(
            &serde_json::json!({"schema": common::report::json::SCHEMA, "status": "listed", "samples": names}),
        );
        return Ok(false);
    }
    let asked = args
        .device
        .iter()
        .filter(|device| **device != Device::Auto)
        .unique_by(ToString::to_string)
        .cloned()
        .collect_vec();
    let on_gpus = asked.iter().all(|device| matches!(device, Device::Gpu(_)));
    require!(
        on_gpus || asked.len() == 1,
        "--device takes several GPUs, or one device profile, or host"
    );
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    require!(
        baseline.as_ref().is_none_or(|baseline| baseline.has_any(&names, on_gpus)),
        "--baseline has none of this run's samples on this kind of device, so nothing could be compared"
    );
    flags::read_errata(&args.errata)?;
    let bin_dir = std::path::absolute(
        args.bin_dir.clone().unwrap_or(std::env::current_exe()?.with_file_name("")),
    )?;
    require!(
        bin_dir.join("cudnn_doctor").is_file(),
        "there is no cudnn_doctor in {}: build every binary, or name their folder with --bin-dir",
        bin_dir.display()
    );
    // A file that cannot be written is better refused now than after an hour's soak.
    (report.status, report.reason) = (Status::Unavailable, "the run did not finish".into());
    report.is_running = true;
    let written = write_files(report);
    report.is_running = false;
    written?;
    let _last_words = arguments::output_of("--prometheus")?
        .map(|file| prometheus::LastWords::leave(&file, report))
        .transpose()?;

    child::catch_interrupts()?;
    let started = Instant::now();
    report.level = Some(args.level);
    report.level_tasks =
        tasks::tasks(args.level, args.soak, |_| false).into_iter().map(|task| task.name).collect();
    report.checkup = call_doctor(&bin_dir, &args, &asked, on_gpus)?;
    let devices = if asked.is_empty() {
        report.checkup.gpus.iter().map(|gpu| Device::Gpu(gpu.index)).collect()
    } else {
        asked
    };
    let watcher = on_gpus.then(|| health::Watcher::start(&report.checkup.gpus)).flatten();
    report.results = run_tasks(&args, bin_dir, &devices, &report.checkup)?;
    let (results, gpus) = (&report.results, &mut report.checkup.gpus);
    let [faults, mut warnings] = health::update(gpus, results, watcher);
    report.faults = faults;
    report.seconds = started.elapsed().as_secs_f64();

    let slow = compare::slow_gpus(results, gpus, args.max_slowdown.unwrap_or(compare::SLOWER));
    if let Some(limit) = args.max_slowdown {
        report.faults.extend(slow.clone());
        report
            .faults
            .extend(baseline.iter().flat_map(|baseline| baseline.slow_gpus(results, gpus, limit)));
    } else {
        warnings.extend(slow.clone());
    }
    let behind = compare::behind_usual(results, gpus, args.max_slowdown.unwrap_or(compare::SLOWER));
    warnings
        .extend(behind.into_iter().filter(|late| slow.iter().all(|named| named.gpu != late.gpu)));
    for Fault { gpu, message } in warnings {
        let gpu = gpus.iter().find(|ours| Some(ours.index) == gpu);
        let joint = if message.starts_with(char::is_numeric) { " is" } else { ":" };
        report.warnings.extend(
            gpu.map(|gpu| format!("GPU {} ({}){joint} {message}", gpu.index, gpu.pci_address)),
        );
    }
    let profile = results.iter().find_map(|result| result.model.as_deref());
    report.faults.extend(args.expected.differences(&report.checkup, on_gpus, profile));
    report.defects = result::defects(results);
    for result in &report.results {
        report.warnings.extend(
            result
                .warnings
                .iter()
                .map(|warning| format!("{} on {}: {warning}", result.sample, result.place())),
        );
    }
    report.baseline = baseline.map(|baseline| baseline.compare(&report.results, &report.defects));
    report.decide(&devices);
    report.print();
    write_files(report).map(|()| true)
}

fn select(args: &Args, checkup: &Checkup) -> Result<Vec<Task>, Invalid> {
    let is_met = |least| checkup.in_use().is_some() && checkup.meets(least, u32::MAX);
    let mut all = tasks::tasks(args.level, args.soak, is_met);
    // The others put cuDNN under strain, and would only keep the CPU busy for minutes.
    all.retain(|task| task.is_lesson() || args.device != [Device::Host]);
    let mut wanted = Vec::new();
    for name in args.only.iter().map(|name| name.trim().to_ascii_lowercase()) {
        // A whole name means that sample alone, though it may be the start of another's.
        let is_whole = all.iter().any(|task| task.name == name);
        let matching = all
            .iter()
            .filter(|task| if is_whole { task.name == name } else { task.name.starts_with(&name) })
            .collect_vec();
        require!(
            !matching.is_empty(),
            "--only {name}: expected some of {}. --level full and --soak add more",
            all.iter().map(|task| &task.name).join(", ")
        );
        wanted.extend(matching.into_iter().map(|task| task.name.clone()));
    }
    Ok(all.into_iter().filter(|task| args.only.is_empty() || wanted.contains(&task.name)).collect())
}

fn call_doctor(bin_dir: &Path, args: &Args, asked: &[Device], on_gpus: bool) -> Result<Checkup> {
    let mut doctor = Command::new(bin_dir.join("cudnn_doctor"));
    doctor
        .arg("--json")
        .args(args.cudnn.iter().flat_map(|folder| ["--cudnn".as_ref(), folder.as_os_str()]));
    if on_gpus {
        doctor.args(asked.iter().flat_map(|device| ["--device".to_owned(), device.to_string()]));
    } else {
        doctor.arg("--no-gpu");
    }
    let finished = child::run(child::with_one_queue(&mut doctor), Duration::from_secs(600))?;
    if child::interrupted() {
        let finding = Finding::error("interrupted", "the run was interrupted", "Start it again.");
        return Ok(Checkup { findings: vec![finding], ..Checkup::default() });
    }
    let mut checkup: Checkup = serde_json::from_str(&finished.stdout)
        .with_context(|| format!("the doctor {}: {}", finished.ending, finished.stderr))?;
    // A lesson goes on to a cuDNN that works, but this is a test of the one that programs here get.
    let is_stand_in = checkup.in_use().is_some_and(|cudnn| cudnn.source == cudnn::search::FETCHED);
    for finding in checkup.findings.iter_mut().filter(|_| on_gpus) {
        if finding.code == "arch_unsupported" || (is_stand_in && finding.code == "driver_too_old") {
            finding.severity = Severity::Error;
        }
    }
    // What other programs lack says nothing of whether this machine computes correctly.
    for finding in checkup.findings.iter_mut().filter(|finding| finding.is_about_a_program()) {
        finding.severity = Severity::Warning;
    }
    if asked == [Device::Host] {
        checkup.findings.iter_mut().for_each(|finding| finding.severity = Severity::Note);
    }
    Ok(checkup)
}

fn run_tasks(
    args: &Args,
    bin_dir: PathBuf,
    devices: &[Device],
    checkup: &Checkup,
) -> Result<Vec<TaskResult>> {
    let cudnn = checkup.in_use();
    let tasks = select(args, checkup)?;
    let folder =
        args.cudnn.clone().filter(|_| cudnn.is_some()).or(cudnn.map(|at| (&at.path).into()));
    let with_flag = |flag: &str, paths: &[PathBuf]| {
        paths
            .iter()
            .filter_map(|path| Some([flag.into(), std::path::absolute(path).ok()?.into()]))
            .flatten()
            .collect()
    };

    let cache = common::run::folders::scratch_folder()?;
    let progress = ProgressBar::new((tasks.len() * devices.len()) as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}")?);
    progress.enable_steady_tick(Duration::from_millis(200));
    let runner = Runner {
        checkup,
        bin_dir,
        shared: with_flag("--cudnn", folder.as_slice()),
        errata: with_flag("--errata", &args.errata),
        cache: cache.path().into(),
        time_limit: args.time_limit,
        jobs: args.jobs.map(Into::into),
        // Nine processes keep the quick level under 3.5 GiB of the GPU's memory.
        usual_jobs: if args.level == Level::Full { [4, 16] } else { [2, 9] },
        cores: rayon::current_num_threads().div_ceil(devices.len().max(1)),
        progress,
    };

    let on_device = |device: &Device| {
        let index = if let Device::Gpu(index) = device { Some(*index) } else { None };
        match checkup.errors().find(|finding| finding.gpu.is_none() || finding.gpu == index) {
            Some(error) => tasks
                .iter()
                .map(|task| {
                    TaskResult::without_run(
                        &task.name,
                        device,
                        Status::Unavailable,
                        error.to_string(),
                    )
                })
                .collect(),
            None => runner.run_all(
                &tasks,
                device,
                checkup.gpus.iter().find(|gpu| Some(gpu.index) == index),
            ),
        }
    };
    let results = std::thread::scope(|scope| {
        let running = devices.iter().map(|device| scope.spawn(|| on_device(device))).collect_vec();
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    runner.progress.finish_and_clear();
    Ok(results)
}
