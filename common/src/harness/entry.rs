//! A lesson's `main`: from its arguments to its exit code.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clap::{Args, Command, FromArgMatches, Parser};
use cudnn::Target;
use itertools::Itertools;

use super::device::{self, Device, Place};
use super::flags::{Flags, ProblemFlags};
use super::report::{Environment, Report, Status};
use super::stop::{self, Stop};
use super::{Harness, Shared, child, memory, output, plan_table};
use crate::host::check::{Shortcuts, Verdict};
use crate::host::problem::{Problem, commas};
use crate::host::workload::{Precision, Workload};
use crate::{Invalid, say};

/// The part of a lesson that uses cuDNN.
pub type Body<A, W> = fn(&A, &W, &Harness) -> Result<()>;

/// A lesson about one convolution.
pub struct ConvLesson {
    pub name: &'static str,
    /// The problem that it runs with no arguments, as flags.
    pub default: &'static str,
    /// The problem of NVIDIA's sample of the same name, if there is one.
    pub nvidia: Option<&'static str>,
}

impl ConvLesson {
    /// Runs a lesson whose workload is the convolution itself.
    pub fn run<A: Parser>(&self, body: Body<A, Problem>) -> ExitCode {
        self.run_on(|_, problem| Ok(problem), body)
    }

    /// Runs a lesson whose workload is built around the convolution.
    pub fn run_on<A: Parser, W: Workload + 'static>(
        &self,
        workload: fn(&A, Problem) -> Result<W>,
        body: Body<A, W>,
    ) -> ExitCode {
        let presets = ["default"].into_iter().chain(self.nvidia.map(|_| "nvidia")).collect_vec();
        let help = format!(
            "The problem that the other flags change. default is {}{}",
            self.default,
            self.nvidia.map_or(String::new(), |flags| format!("; nvidia is {flags}"))
        );
        let preset = clap::Arg::new("preset")
            .long("preset")
            .value_name("NAME")
            .value_parser(presets)
            .ignore_case(true)
            .help(help);
        let command = ProblemFlags::augment_args(A::command()).arg(preset);
        run_command(self.name, command, body, |args, matches| {
            let wants_nvidia = matches
                .get_one::<String>("preset")
                .is_some_and(|name| name.eq_ignore_ascii_case("nvidia"));
            let base = self.nvidia.filter(|_| wants_nvidia).unwrap_or(self.default).parse()?;
            let problem = ProblemFlags::from_arg_matches(matches)?.apply(&base)?;
            let neighbours = problem
                .neighbours()
                .into_iter()
                .filter_map(|other| workload(args, other).ok())
                .collect();
            Ok((workload(args, problem)?, neighbours))
        })
    }
}

/// Runs a lesson that describes its workload with flags of its own. `neighbours` are suggested
/// if it has no plan.
pub fn run<A: Parser, W: Workload + 'static>(
    name: &str,
    workload: fn(&A) -> Result<W>,
    neighbours: fn(&W) -> Vec<W>,
    body: Body<A, W>,
) -> ExitCode {
    run_command(name, A::command(), body, |args, _| {
        let workload = workload(args)?;
        let neighbours = neighbours(&workload);
        Ok((workload, neighbours))
    })
}

/// What every binary does first. Gives its arguments, or why they are refused.
pub fn parse(name: &str, command: Command) -> Result<clap::ArgMatches, Invalid> {
    device::install::answer_parent();
    // Argument errors are reported as JSON too, so this cannot wait for the parser.
    if std::env::args_os().any(|argument| argument == "--json") {
        output::keep_stdout_for_json();
    }
    let command = command
        .name(name.to_owned())
        .version(env!("CARGO_PKG_VERSION"))
        .args_override_self(true)
        .max_term_width(100);
    command.try_get_matches().map_err(|error| match error.use_stderr() {
        true => Invalid(error.to_string().trim_start_matches("error: ").trim_end().to_owned()),
        false => error.exit(),
    })
}

/// `workloads` gives the one asked for, and similar ones to suggest if that has no plan.
fn run_command<A: Parser, W: Workload + 'static>(
    name: &str,
    command: Command,
    body: Body<A, W>,
    workloads: impl FnOnce(&A, &clap::ArgMatches) -> Result<(W, Vec<W>)>,
) -> ExitCode {
    let mut report = Report::new(name);

    // Flattened flags bring their own description, which would replace the lesson's.
    let about = A::command().get_about().cloned().unwrap_or_default();
    let attempt = || {
        let matches = parse(name, Flags::augment_args(command).about(about))?;
        let (args, flags) = (A::from_arg_matches(&matches)?, Flags::from_arg_matches(&matches)?);
        let (workload, neighbours) = workloads(&args, &matches)?;
        let workload = Arc::new(workload);
        report.main.problem = workload.json();

        let (harness, device) = prepare(name, flags, workload.clone())?;
        let result = match harness.shared.target {
            None => on_host(&harness),
            Some(_) => {
                body(&args, &workload, &harness).or_else(|error| match stop::is_no_plan(&error) {
                    true => bail!(Stop::Skipped(format!(
                        "{error:#}. {}",
                        nearest(&harness, neighbours, |other, harness| body(&args, other, harness))
                    ))),
                    false => Err(error),
                })
            }
        };
        harness.finish(result, &device, &mut report)
    };
    let result = attempt();
    conclude(report, result)
}

/// Refuses whatever can be refused at once, and only then opens the device.
fn prepare(name: &str, flags: Flags, workload: Arc<dyn Workload>) -> Result<(Harness, Device)> {
    if flags.trace {
        let trace = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_writer(std::io::stderr);
        trace.log_internal_errors(false).without_time().with_level(false).with_target(false).init();
    }
    let on_host = Harness::new(name, flags.clone(), None, workload.clone())?;
    let only_plans = matches!(flags.device, Device::Profile(_) | Device::ProfileFile(_))
        || (flags.device == Device::Auto && !device::has_gpu_or_driver());
    if !only_plans {
        memory::require_on_host(&*workload)?;
    }
    if flags.load.is_some() || flags.dump.is_some() {
        on_host.reference()?;
    }
    if let Some(folder) = &flags.dump {
        std::fs::create_dir_all(folder)
            .map_err(|cause| Invalid(format!("--dump {}: {cause}", folder.display())))?;
    }

    let place = device::open(&flags.device, flags.cudnn.as_deref())?;
    place.target.iter().try_for_each(|target| memory::require_on_device(&*workload, target))?;
    introduce(&place);
    say!("problem  {}", workload.flags());
    let harness = on_host.elsewhere(place.target, workload, false);
    harness.update(|report| report.findings = place.findings);
    Ok((Harness { reference: on_host.reference, ..harness }, place.device))
}

/// Prints the device, and the libraries that were really loaded.
pub fn introduce(place: &Place) {
    let why = place.why.map_or(String::new(), |why| format!(", because {why}"));
    match &place.target {
        None => say!("device   host{why}"),
        Some(target) => {
            let (name, arch, device) = (target.name(), target.arch(), &place.device);
            match target {
                Target::Gpu(_) => say!("device   GPU {device}: {name}, sm_{arch}"),
                Target::Profile(_) if matches!(device, Device::Profile(2..)) => say!(
                    "device   profile {device}: {name}, sm_{arch}, derived from published figures"
                ),
                Target::Profile(_) => say!("device   profile {device}: {name}, sm_{arch}{why}"),
            }
            say!("library  {:?}", target.cudnn());
            let companions = cudnn::mapped_libraries().into_iter().filter_map(|file| {
                let name = file.file_name()?.to_str()?;
                let short = ["cublasLt", "nvrtc"]
                    .into_iter()
                    .find(|short| name.starts_with(&format!("lib{short}.")))?;
                Some((file.parent()?.to_owned(), short))
            });
            for (folder, names) in companions.into_group_map().into_iter().sorted() {
                say!(
                    "         {} in {}",
                    names.into_iter().sorted().join(" and "),
                    folder.display()
                );
            }
        }
    }
    for finding in &place.findings {
        output::aside(format_args!("{}: {finding}", finding.severity));
    }
}

/// Computes the workload with plain loops in its own type, and checks that against f64.
pub fn on_host(harness: &Harness) -> Result<()> {
    let reference = harness.reference()?;
    harness.update(|report| report.provider = Some("host".into()));
    let outputs = reference.compute(Precision::Working);
    let following = reference.following(|name| anyhow::Ok(outputs[name].clone()))?;
    let reference = following.as_ref().unwrap_or(reference);
    let (mut verdict, mut rows) = (Verdict::default(), Vec::new());
    for tensor in reference.tensors() {
        let storage = &tensor.storage;
        let checked = outputs
            .get(tensor.name)
            .map(|values| reference.judge(tensor, values, Shortcuts::default()));
        rows.push([
            tensor.name.to_owned(),
            if tensor.is_output() { "output" } else { "input" }.to_owned(),
            storage.dtype.to_string(),
            commas(&storage.dims),
            commas(&storage.spec().described_dims()),
            commas(storage.spec().strides()),
            output::bytes(storage.bytes()),
            output::error(checked.as_ref().map(|verdict| verdict.rel_error)),
        ]);
        verdict = verdict.and(checked.unwrap_or_default());
    }
    output::table(
        &["tensor", "role", "type", "sizes", "as described", "strides", ">memory", ">error"],
        rows,
    );
    harness.update_section(|section| section.rel_error = Some(verdict.rel_error));
    harness.dump(|| Ok(outputs))?;
    ensure!(verdict.passed(), "{verdict}");
    say!("The CPU's result agrees with f64.");
    if harness.shared.target.is_none() {
        say!("cuDNN was not called, so nothing was planned, timed, cached or saved.");
        say!("With --device h100 it plans without a GPU. scripts/fetch_cudnn.sh fetches cuDNN.");
    }
    Ok(())
}

/// Rehearses the lesson on similar problems until cuDNN offers a plan for one.
fn nearest<W: Workload + 'static>(
    harness: &Harness,
    neighbours: Vec<W>,
    body: impl Fn(&W, &Harness) -> Result<()>,
) -> String {
    let has_plan = |other: &Arc<W>| {
        let rehearsal = harness.elsewhere(harness.shared.target.clone(), other.clone(), true);
        output::silently(|| body(other, &rehearsal))
            .is_err_and(|error| matches!(error.downcast_ref(), Some(Stop::Rehearsed)))
    };
    match neighbours.into_iter().map(Arc::new).find(has_plan) {
        Some(other) => format!("The nearest problem with a plan is: {}", other.flags()),
        None => {
            "No other layout, channel padding or type has a plan either; another GPU or cuDNN may."
                .to_owned()
        }
    }
}

impl Harness {
    /// The same flags with another target or workload, and an empty report.
    fn elsewhere(
        &self,
        target: Option<Target>,
        workload: Arc<dyn Workload>,
        rehearsal: bool,
    ) -> Harness {
        let (flags, filter) = (self.flags().clone(), self.filter().clone());
        let name = self.update(|report| report.sample.clone());
        Harness::on(Shared::new(&name, flags, filter, target, rehearsal), workload, true)
    }

    /// Prints the plans, fills in `report`, and decides the status.
    fn finish(self, result: Result<()>, device: &Device, report: &mut Report) -> Result<Status> {
        let target = self.shared.target.as_ref();
        *report = Report { environment: Environment::of(target), ..self.report() };
        report.provider.get_or_insert_with(|| "cudnn".into());
        plan_table::print(&report.main, self.workload.work(), self.flags().all);

        let mut faults = [report.faults(), self.shared.faults.take()].concat();
        match result {
            Err(error)
                if !faults.is_empty() && matches!(error.downcast_ref(), Some(Stop::Recorded)) => {}
            Err(error) if stop::classify(&error).0 == Status::Failed => {
                faults.push(format!("{error:#}"))
            }
            Err(error) if faults.is_empty() => return Err(error),
            _ => {}
        }
        ensure!(
            faults.is_empty(),
            "{}\nTo reproduce: {}",
            faults.join("\n"),
            reproduction(device, target)
        );

        if target.and_then(Target::handle).is_some() {
            ensure!(report.verified > 0, "no result was checked");
            return Ok(Status::Passed);
        }
        if !self.has_dumped.get() {
            self.dump(|| Ok(self.reference()?.compute(Precision::Reference)))?;
        }
        Ok(if target.is_some() && report.provider.as_deref() != Some("host") {
            Status::Planned
        } else {
            Status::HostOnly
        })
    }
}

/// This command, with the device and cuDNN that it came to use.
fn reproduction(device: &Device, target: Option<&Target>) -> String {
    let mut words = std::env::args_os().filter(|word| word != "--json").collect_vec();
    let cudnn = target.map(|target| ("--cudnn", target.cudnn().folder().into()));
    for (flag, value) in [("--device", device.to_string().into())].into_iter().chain(cudnn) {
        if !words.iter().any(|word| word.to_string_lossy().starts_with(flag)) {
            words.extend([flag.into(), value]);
        }
    }
    child::shell_line(words)
}

fn conclude(mut report: Report, result: Result<Status>) -> ExitCode {
    match result {
        Ok(status) => report.status = status,
        Err(error) => {
            let (status, finding) = stop::classify(&error);
            report.reason =
                Some(finding.as_ref().map_or_else(|| format!("{error:#}"), ToString::to_string));
            report.findings.extend(finding);
            report.status = status;
        }
    }
    let (status, reason) = (report.status, report.reason.as_deref().unwrap_or_default());
    match status {
        Status::Passed => say!(
            "passed: the GPU agrees with the reference in every run checked ({}).",
            report.verified
        ),
        Status::Planned => {
            say!("planned: cuDNN planned this, and nothing was executed. No GPU was tested.")
        }
        Status::HostOnly => say!("host_only: computed on the CPU. No GPU was tested."),
        Status::Skipped if report.environment.kind.as_deref() != Some("gpu") => {
            say!("skipped: {reason}\nNo GPU was tested.")
        }
        Status::Skipped => say!("skipped: {reason}"),
        _ => output::aside(format_args!("{status}: {reason}")),
    }
    output::json(&report);
    status.into()
}
