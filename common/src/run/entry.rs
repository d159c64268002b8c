//! A sample's `main`: from its arguments to its exit code.

use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches, Parser};
use cudnn::{GraphBuilder, Target};
use itertools::Itertools;

use super::flags::Flags;
use super::lesson::{self, Lesson};
use super::stop::{self, Stop};
use super::{arguments, host, no_plan};
use crate::check::checker::Checker;
use crate::check::limits;
use crate::device::open::{self, Device, Place};
use crate::device::{install, machine};
use crate::ops::family::Family;
use crate::ops::workload::{Precision, Workload};
use crate::report::json::{Environment, Report};
use crate::report::sheet::Sheet;
use crate::report::status::Status;
use crate::report::{output, plan_table};
use crate::{Invalid, catalogue, child, say};

/// The part of a lesson that uses cuDNN.
pub type Body<A, W> = fn(&A, &W, &Lesson) -> Result<()>;

/// A binary that takes its own arguments, one family's flags and the flags of every lesson.
pub struct Sample {
    pub name: &'static str,
    /// The problem that it runs with no arguments, as flags. Empty if the flags have defaults.
    pub default: &'static str,
    /// The problem of NVIDIA's sample of the same name, if there is one.
    pub nvidia: Option<&'static str>,
}

/// One graph, or several that run in order.
pub trait Graphs {
    fn into_vec(self) -> Vec<GraphBuilder>;
}

impl Graphs for GraphBuilder {
    fn into_vec(self) -> Vec<GraphBuilder> {
        vec![self]
    }
}

impl Graphs for Vec<GraphBuilder> {
    fn into_vec(self) -> Vec<GraphBuilder> {
        self
    }
}

/// A body, with its arguments and workload given.
pub type Steps = Box<dyn FnOnce(&Lesson) -> Result<()>>;

/// What the arguments ask for.
pub struct Request {
    pub workload: Arc<dyn Workload>,
    pub flags: Flags,
    pub body: Steps,
    /// Similar workloads with their graphs, to suggest if this one has no plan.
    pub neighbours: Box<dyn Iterator<Item = (Arc<dyn Workload>, Vec<GraphBuilder>)>>,
}

impl Sample {
    /// Runs a lesson whose workload is the family's problem itself.
    pub fn run<A: Parser + 'static, F: Family>(&self, body: Body<A, F>) -> ExitCode {
        self.run_on(|_, problem| Ok(problem), F::graphs, body)
    }

    /// Runs a lesson whose workload is built around that problem. If it has no plan, `describe`
    /// gives the graphs of similar workloads, to find one that has.
    pub fn run_on<A: Parser + 'static, F: Family, W: Workload + 'static, G: Graphs + 'static>(
        &self,
        workload: fn(&A, F) -> Result<W>,
        describe: fn(&W) -> G,
        body: Body<A, W>,
    ) -> ExitCode {
        let command = F::Flags::augment_args(A::command()).args(self.preset());
        run::<A>(self.name, command, |matches| {
            let args = Rc::new(A::from_arg_matches(matches)?);
            let preset = matches.try_get_one::<String>("preset").ok().flatten();
            let wants_nvidia = preset.is_some_and(|name| name.eq_ignore_ascii_case("nvidia"));
            let base = F::parse(self.nvidia.filter(|_| wants_nvidia).unwrap_or(self.default))?;
            let problem = F::from_flags(F::Flags::from_arg_matches(matches)?, Some(&base))?;

            let (asked, same_args) = (Arc::new(workload(&args, problem.clone())?), args.clone());
            let neighbours = problem.neighbours().into_iter().filter_map(move |other| {
                let other = workload(&same_args, other).ok()?;
                let graphs = describe(&other).into_vec();
                Some((Arc::new(other) as Arc<dyn Workload>, graphs))
            });
            Ok(Request {
                workload: asked.clone(),
                flags: Flags::from_arg_matches(matches)?,
                body: Box::new(move |lesson| body(&args, &asked, lesson)),
                neighbours: Box::new(neighbours),
            })
        })
    }

    fn preset(&self) -> Option<clap::Arg> {
        let names = ["default"].into_iter().chain(self.nvidia.map(|_| "nvidia")).collect_vec();
        let help = format!(
            "The problem that the other flags change. default is {}{}",
            self.default,
            self.nvidia.map_or(String::new(), |flags| format!("; nvidia is {flags}"))
        );
        let preset = clap::Arg::new("preset").long("preset").value_name("NAME");
        (!self.default.is_empty()).then(|| preset.value_parser(names).ignore_case(true).help(help))
    }
}

/// What every binary does first. Gives its arguments, or why they are refused.
pub fn parse(name: &str, command: Command) -> Result<clap::ArgMatches, Invalid> {
    install::answer_parent();
    // Argument errors are reported as JSON too, so this cannot wait for the parser.
    if std::env::args_os().any(|argument| argument == "--json") {
        output::keep_stdout_for_json();
    }
    let command = command
        .name(name.to_owned())
        .version(env!("CARGO_PKG_VERSION"))
        .args_override_self(true)
        .max_term_width(100);
    let has_common_flags = command.get_groups().any(|group| group.get_id() == "Flags");
    matches(command, arguments::settle(has_common_flags)?)
}

/// Parses these words. For `--help` it prints that, and exits.
pub fn matches(command: Command, words: Vec<std::ffi::OsString>) -> Result<ArgMatches, Invalid> {
    command.try_get_matches_from(words).map_err(|error| {
        if !error.use_stderr() {
            output::require_written(error.print());
            std::process::exit(0);
        }
        Invalid(error.to_string().trim_start_matches("error: ").trim_end().to_owned())
    })
}

/// Adds the common flags to `command`, whose own are `A`'s, and runs what the arguments ask for.
pub fn run<A: Parser>(
    name: &str,
    command: Command,
    read: impl FnOnce(&ArgMatches) -> Result<Request>,
) -> ExitCode {
    let mut report = Report::new(name);
    // Flattened flags bring their own description, which would replace the lesson's.
    let about = A::command().get_about().cloned().unwrap_or_default();
    let result = parse(name, Flags::augment_args(command).about(about))
        .map_err(anyhow::Error::from)
        .and_then(|matches| attempt(read(&matches)?, &mut report));
    conclude(report, result)
}

fn attempt(request: Request, report: &mut Report) -> Result<Status> {
    let Request { workload, flags, body, neighbours } = request;
    report.main.problem = workload.json();
    let (filter, checker) =
        (flags.filter()?, Rc::new(Checker::new(workload.clone(), flags.source())));
    prepare(&flags, &checker)?;
    let place = open::open(&flags.device, flags.cudnn.as_deref())?;
    place.target.iter().try_for_each(|target| limits::require_on_device(&*workload, target))?;
    introduce(&place);
    say!("problem  {}", workload.flags());

    let (sheet, result) = match place.target.clone() {
        None => {
            let sheet = Sheet::new(&report.sample, workload.json());
            let result = host::compute(&checker, &sheet, flags.dump.as_deref());
            say!("The lesson's own steps were not run, so no graph was built or checked.");
            say!(
                "--device h100 runs those that need no GPU. scripts/fetch_cudnn.sh fetches cuDNN for that."
            );
            (sheet.into(), result)
        }
        Some(target) => {
            let lesson =
                lesson::start(&report.sample, flags.clone(), filter, target, checker.clone());
            let result =
                lesson::run(&lesson, body).map_err(|error| match stop::is_no_plan(&error) {
                    true => {
                        let nearest =
                            no_plan::nearest(neighbours, lesson.target(), lesson.filter());
                        anyhow!(Stop::Skipped(format!("{error:#}\n{nearest}")))
                    }
                    false => error,
                });
            (lesson.sheet, result)
        }
    };
    let environment = Environment::of(place.target.as_ref());
    *report = Report { environment, findings: place.findings.clone(), ..sheet.finish() };
    for caution in checker.cautions() {
        output::aside(format_args!("warning: {caution}"));
        report.warnings.push(caution);
    }
    plan_table::print(&report.main, workload.work(), flags.all);
    report.imprecision().iter().for_each(|text| output::aside(format_args!("warning: {text}")));

    let status = judge(result, &place, report)?;
    if let Some(folder) = flags.dump.filter(|_| status == Status::Planned) {
        checker.dump(&folder, checker.given()?, &checker.given()?.compute(Precision::Reference))?;
    }
    Ok(status)
}

/// Refuses whatever can be refused before the device is opened.
fn prepare(flags: &Flags, checker: &Checker) -> Result<()> {
    if flags.trace {
        let trace = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_writer(std::io::stderr);
        trace.log_internal_errors(false).without_time().with_level(false).with_target(false).init();
    }
    let only_plans = matches!(flags.device, Device::Profile(_) | Device::ProfileFile(_))
        || (flags.device == Device::Auto && !machine::has_gpu_or_driver());
    if !only_plans {
        limits::require_on_host(&*checker.workload, limits::USUAL_TRIALS)?;
    }
    if flags.load.is_some() || flags.dump.is_some() {
        checker.given()?;
    }
    if let Some(folder) = &flags.dump {
        std::fs::create_dir_all(folder)
            .map_err(|cause| Invalid(format!("--dump {}: {cause}", folder.display())))?;
    }
    Ok(())
}

/// Prints the device, and the libraries that were really loaded.
fn introduce(place: &Place) {
    let why = place.why.map_or(String::new(), |why| format!(", because {why}"));
    match &place.target {
        None => say!("device   host{why}"),
        Some(target) => {
            let (name, arch, device) = (target.name(), target.arch(), &place.device);
            match target {
                Target::Gpu(_) => say!("device   GPU {device}: {name}, sm_{arch}"),
                Target::Profile(_) if matches!(device, Device::Profile(profile) if profile.is_derived) =>
                {
                    say!(
                        "device   profile {device}: {name}, sm_{arch}, derived from published figures"
                    )
                }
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

/// A fault outweighs any other end, and only a checked GPU result is a pass.
fn judge(result: Result<()>, place: &Place, report: &mut Report) -> Result<Status> {
    let is_by_host = report.provider.get_or_insert_with(|| "cudnn".into()) == "host";
    let (target, mut faults) = (place.target.as_ref(), report.diagnosis());
    let explained = faults.len();
    match result {
        Err(error)
            if !faults.is_empty() && matches!(error.downcast_ref(), Some(Stop::Recorded)) => {}
        Err(error) if stop::classify(&error).0 == Status::Failed => {
            faults.push(format!("{error:#}"))
        }
        Err(error) if faults.is_empty() => return Err(error),
        _ => {}
    }
    report.only_known_defects = !report.defects().is_empty()
        && faults.len() == explained
        && report.other_faults.is_empty()
        && !report.has_unexplained_plan();
    ensure!(
        faults.is_empty(),
        "{}\nTo reproduce: {}",
        faults.join("\n"),
        reproduction(&place.device, target)
    );
    if target.and_then(Target::handle).is_none() {
        return Ok(if is_by_host { Status::HostOnly } else { Status::Planned });
    }
    ensure!(report.verified > 0, "no result was checked");
    Ok(Status::Passed)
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
    if let (Status::Planned | Status::HostOnly, Some(lesson)) =
        (status, catalogue::entry(&report.sample))
    {
        say!("A GPU would {}.", lesson.gpu_adds);
    }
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
    output::finish(&report);
    status.into()
}
