//! A sample's `main`: from its arguments to its exit code.

use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches, Parser};
use cudnn::Target;
use itertools::Itertools;
use verify::Precision;

use super::flags::Flags;
use super::state::Run;
use super::stop::{self, Stop};
use super::{arguments, no_plan};
use crate::device::open::{self, Device, Place};
use crate::device::{install, machine};
use crate::ops::family::Family;
use crate::ops::problem::AnyProblem;
use crate::report::json::{Environment, Report};
use crate::report::status::Status;
use crate::report::{output, plan_table};
use crate::{Invalid, catalogue, child, say};

/// The user's inputs, and the exact ones.
pub const USUAL_TRIALS: u64 = 2;

/// The part of a lesson that uses cuDNN.
pub type Body<A, P> = fn(&A, &P, &Run) -> Result<()>;

/// A binary that takes its own arguments, one family's flags and the flags of every lesson.
pub struct Sample {
    pub name: &'static str,
    /// The problem that it runs with no arguments, as flags. Empty if the flags have defaults.
    pub default: &'static str,
    /// The problem of NVIDIA's sample of the same name, if there is one.
    pub nvidia: Option<&'static str>,
}

/// A problem, and a body that has been given it.
pub type Attempt = (Arc<dyn AnyProblem>, Box<dyn Fn(&Run) -> Result<()>>);

/// What the arguments ask for.
pub struct Request {
    pub asked: Attempt,
    pub flags: Flags,
    /// Similar problems, to suggest if this one has no plan.
    pub neighbours: Box<dyn Iterator<Item = Attempt>>,
}

impl Sample {
    /// Runs a lesson on the problem that the flags describe.
    pub fn run<A: Parser + 'static, F: Family>(&self, body: Body<A, F>) -> ExitCode {
        self.run_on(|_, problem| Ok(problem), body)
    }

    /// Runs a lesson on what `amend` makes of that problem.
    pub fn run_on<A: Parser + 'static, F: Family, P: AnyProblem + 'static>(
        &self,
        amend: fn(&A, F) -> Result<P>,
        body: Body<A, P>,
    ) -> ExitCode {
        let command = F::Flags::augment_args(A::command()).args(self.preset());
        run::<A>(self.name, command, |matches| {
            let args = Rc::new(A::from_arg_matches(matches)?);
            let preset = matches.try_get_one::<String>("preset").ok().flatten();
            let wants_nvidia = preset.is_some_and(|name| name.eq_ignore_ascii_case("nvidia"));
            let base = F::parse(self.nvidia.filter(|_| wants_nvidia).unwrap_or(self.default))?;
            let problem = F::from_flags(F::Flags::from_arg_matches(matches)?, Some(&base))?;
            let attempt = move |problem: F| -> Result<Attempt> {
                let (problem, args) = (Arc::new(amend(&args, problem)?), args.clone());
                Ok((problem.clone(), Box::new(move |run| body(&args, &problem, run))))
            };
            Ok(Request {
                asked: attempt(problem.clone())?,
                flags: Flags::from_arg_matches(matches)?,
                neighbours: Box::new(
                    problem.neighbours().into_iter().filter_map(move |other| attempt(other).ok()),
                ),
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
    let draw = clap::Arg::new("draw").long("draw").value_name("FILE").help_heading("Running");
    let draw = draw.value_parser(clap::value_parser!(PathBuf)).help("Draw the graph, as SVG");
    let result = parse(name, Flags::augment_args(command).arg(draw).about(about))
        .map_err(anyhow::Error::from)
        .and_then(|matches| attempt(read(&matches)?, matches.get_one("draw"), &mut report));
    conclude(report, result)
}

/// A run with no device, in which the body has gone as far as saying what it computes.
fn described(name: &str, (problem, body): &Attempt, flags: &Flags) -> Result<Run> {
    let run = Run::new(name, problem.clone(), flags, None)?;
    output::silently(|| body(&run)).map(|()| run)
}

fn attempt(
    Request { asked, flags, neighbours }: Request,
    picture: Option<&PathBuf>,
    report: &mut Report,
) -> Result<Status> {
    report.main.problem = asked.0.json();
    let mut run = described(&report.sample, &asked, &flags)?;
    if let Some(file) = picture {
        files::write(file, verify::svg(run.graphs())?)?;
    }
    prepare(&run)?;
    let place = open::open(&flags.device, flags.cudnn.as_deref())?;
    run.target = place.target.clone();
    place.target.iter().try_for_each(|_| run.require_room_on_device())?;
    introduce(&place);
    say!("problem  {}", run.problem.flags());

    let result = match &place.target {
        None => run.compute_on_host().map(|()| {
            say!("cuDNN was not asked for a plan. --device h100 does that, and needs no GPU.");
            say!("scripts/fetch_cudnn.sh fetches cuDNN for it.");
        }),
        Some(target) => asked.1(&run).map_err(|error| match stop::is_no_plan(&error) {
            true => {
                let described = neighbours.filter_map(|other| described("", &other, &flags).ok());
                let others = described.map(|other| (other.problem.clone(), other.planned()));
                anyhow!(Stop::Skipped(format!(
                    "{error:#}\n{}",
                    no_plan::nearest(others, target, run.filter())
                )))
            }
            false => error,
        }),
    };
    let (environment, checker) = (Environment::of(place.target.as_ref()), run.checker()?);
    *report = Report { environment, findings: place.findings.clone(), ..run.sheet.finish() };
    for caution in checker.cautions() {
        output::aside(format_args!("warning: {caution}"));
        report.warnings.push(caution);
    }
    plan_table::print(&report.main, run.problem.work(), flags.all);
    report.imprecision().iter().for_each(|text| output::aside(format_args!("warning: {text}")));
    let status = judge(result, &place, report)?;
    if let Some(folder) = flags.dump.filter(|_| status == Status::Planned) {
        checker.dump(
            &folder,
            checker.given()?,
            &checker.given()?.compute(Precision::Reference)?,
        )?;
    }
    Ok(status)
}

/// Refuses whatever can be refused before the device is opened.
fn prepare(run: &Run) -> Result<()> {
    let (flags, checker) = (&run.flags, run.checker()?);
    if flags.trace {
        let trace = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_writer(std::io::stderr);
        trace.log_internal_errors(false).without_time().with_level(false).with_target(false).init();
    }
    let only_plans = matches!(flags.device, Device::Profile(_) | Device::ProfileFile(_))
        || (flags.device == Device::Auto && !machine::has_gpu_or_driver());
    if !only_plans {
        checker.computation.require_room(USUAL_TRIALS)?;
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
    child::leave_parent(status.code());
    status.into()
}
