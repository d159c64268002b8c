//! Says whether this machine's driver, GPUs and cuDNN can work together, and if not, why.

mod environments;
mod loader;
mod probes;
mod programs;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use common::device::finding::{Finding, Severity, cuda_version};
use common::device::{install, machine};
use common::report::json::SCHEMA;
use common::report::output;
use common::report::status::Status;
use common::run::entry;
use common::say;
use cudnn::search::{self, Location};
use cudnn::{Build, Needs, Version};
use itertools::Itertools;
use rayon::prelude::*;
use tools::machine::checkup::{Checkup, InstallInfo};
use tools::problems::FAMILIES;

use crate::environments::Place;
use crate::probes::DriverAnswer;

/// Check the driver, the GPUs and every cuDNN on this machine. Exits 3 if it finds an error.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_doctor
  cudnn_doctor --cudnn /opt/cudnn --json
  cudnn_doctor --save-profile my-gpu.json")]
struct Args {
    /// cuDNN's library folder or its parent [default: CUDNN_PATH, then a search]
    #[arg(long, value_name = "DIR")]
    cudnn: Option<PathBuf>,
    /// The GPUs to open, such as 0,2 [default: all]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    device: Vec<usize>,
    /// Write the first of those GPUs' device profile, for planning on another machine
    #[arg(long, value_name = "FILE")]
    save_profile: Option<PathBuf>,
    /// Open no GPU, as when only planning for a device profile
    #[arg(long, conflicts_with_all = ["device", "save_profile"])]
    no_gpu: bool,
    /// Print one JSON object on stdout, and everything else on stderr
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    probes::answer_parent();
    let (mut checkup, machine::Stamp { host, time, version }) =
        (Checkup::default(), machine::Stamp::now());
    let mut run = || -> Result<()> {
        let args = Args::from_arg_matches(&entry::parse(env!("CARGO_BIN_NAME"), Args::command())?)?;
        let everywhere = || {
            let found = install::named(args.cudnn.as_deref()).into_iter().chain(search::folders());
            let identified = |location: Location| (install::identify(&location).ok(), location);
            found.collect_vec().into_par_iter().map(identified).collect::<Vec<_>>()
        };
        let (driver, places) = rayon::join(probes::driver, everywhere);
        let (profile, of_programs) = rayon::join(
            || examine(&args, driver, &places, &mut checkup),
            || environments::programs_failures(&places),
        );
        checkup.findings.extend(of_programs);
        print(&checkup);
        match (&args.save_profile, profile) {
            (Some(file), Some(profile)) => {
                files::write(file, profile).map(|()| say!("saved    {}", file.display()))?
            }
            (Some(_), None) if checkup.errors().count() == 0 => {
                anyhow::bail!("--save-profile: this cuDNN cannot describe a GPU")
            }
            _ => {}
        }
        Ok(())
    };
    let refusal = run().err().map(|error| format!("{error:#}"));
    let errors = checkup.errors().map(|finding| &finding.code).unique().join(", ");
    let (status, code, reason) = match refusal {
        Some(reason) => ("invalid", Status::Invalid.code(), Some(reason)),
        None if errors.is_empty() => ("healthy", 0, None),
        None => ("unavailable", Status::Unavailable.code(), Some(errors)),
    };
    match &reason {
        Some(reason) => output::aside(format_args!("{status}: {reason}")),
        None => {
            let warnings =
                checkup.findings.iter().filter(|finding| finding.severity == Severity::Warning);
            let warnings = output::count(warnings.count(), "warning");
            say!("healthy: no error and {warnings}. Nothing was computed; run_all.sh does that.")
        }
    }
    let mut report = serde_json::json!(checkup);
    (report["schema"], report["status"], report["reason"]) =
        (SCHEMA.into(), status.into(), reason.into());
    (report["host"], report["time"], report["version"]) =
        (host.into(), time.into(), version.into());
    output::finish(&report);
    code.into()
}

/// Fills in the checkup, going on after each finding. Returns a GPU's profile if one could be read.
fn examine(
    args: &Args,
    driver: DriverAnswer,
    places: &[Place],
    checkup: &mut Checkup,
) -> Option<String> {
    let installs = places.iter().filter(|(_, location)| location.has_cudnn());
    let installs = installs.unique_by(|(_, at)| at.folder.canonicalize().ok()).collect_vec();
    let cuda = driver.info.as_ref().and_then(|info| info.cuda_version);
    let driver_is_usable = driver.finding.is_none() || driver.info.is_none();
    checkup.findings.extend(
        driver.finding.map(|finding| {
            if args.no_gpu { finding.with_severity(Severity::Note) } else { finding }
        }),
    );
    (checkup.driver, checkup.gpus) = (driver.info, driver.gpus);
    (checkup.pci_cards, checkup.cuda_visible_devices) =
        (machine::pci_cards().len(), machine::visible_devices());

    let first = checkup.gpus.get(args.device.first().copied().unwrap_or(0));
    let needs = match args.no_gpu {
        true => Needs::profile(None),
        false => Needs::gpu(cuda, first.map(|gpu| gpu.arch)),
    };
    let choice = install::choose(args.cudnn.as_deref(), needs);
    checkup.findings.extend(
        choice.passed_over.into_iter().map(|finding| finding.with_severity(Severity::Note)),
    );
    let chosen = choice.location.map_err(|finding| checkup.findings.push(finding)).ok();
    let is_chosen = |location: &Location| {
        chosen.as_ref().is_some_and(|chosen| {
            chosen.folder.canonicalize().ok() == location.folder.canonicalize().ok()
        })
    };
    for (build, location) in &installs {
        checkup.installs.push(InstallInfo {
            path: location.folder.display().to_string(),
            source: location.source.into(),
            version: build.map(|build| build.version.0),
            cuda_major: build.as_ref().map(Build::cuda_major),
            in_use: is_chosen(location),
        });
    }
    let is_stand_in = chosen.as_ref().is_none_or(|chosen| chosen.source == search::FETCHED);
    let of_python = environments::damages(places, |place| is_stand_in || is_chosen(place));
    // An environment's metadata says more of a lost library than the search or the loader can.
    let is_explained = |finding: &Finding| {
        of_python.iter().any(|better| better.code == finding.code && better.fix == finding.fix)
    };
    checkup.findings.retain(|finding| !is_explained(finding));
    checkup.findings.extend(of_python.iter().unique_by(|finding| &finding.message).cloned());
    let chosen = chosen.as_ref()?;
    if !chosen.has_cudnn() {
        let finding = Finding::cudnn_missing(std::slice::from_ref(chosen));
        checkup.findings.extend(Some(finding).filter(|finding| !is_explained(finding)));
        return None;
    }

    let build =
        installs.iter().find(|(_, location)| is_chosen(location)).and_then(|(build, _)| *build);
    if let Some(build) = build {
        checkup.findings.extend(FAMILIES.iter().flat_map(|family| (family.findings)(build)));
        let on_loader_path = installs
            .iter()
            .filter(|(_, location)| location.source == "LD_LIBRARY_PATH" && !is_chosen(location));
        checkup.findings.extend(
            on_loader_path
                .filter(|(other, _)| other.is_some_and(|other| other != build))
                .map(|(_, other)| would_mix(chosen, other)),
        );
    }

    let wanted = if args.device.is_empty() {
        checkup.gpus.iter().map(|gpu| gpu.index).collect()
    } else {
        args.device.clone()
    };
    let can_open = !args.no_gpu && checkup.errors().count() == 0;
    let (loaded, mut gpus) = rayon::join(
        || probes::cudnn(chosen, driver_is_usable && !can_open),
        || {
            wanted
                .par_iter()
                .filter(|_| can_open)
                .map(|&index| probes::gpu(index, chosen))
                .collect::<Vec<_>>()
        },
    );
    // Each GPU's probe would only repeat what is wrong with the install.
    if loaded.findings.iter().any(|finding| finding.severity == Severity::Error) {
        gpus.clear();
    }
    for (answer, &index) in gpus.iter().zip(&wanted) {
        checkup.gpus.get_mut(index).into_iter().for_each(|gpu| gpu.free_bytes = answer.free_bytes);
    }
    checkup.libraries = gpus
        .iter()
        .chain([&loaded])
        .flat_map(|answer| answer.libraries.clone())
        .sorted()
        .dedup()
        .collect();
    let found = [&loaded].into_iter().chain(&gpus).flat_map(|answer| answer.findings.clone());
    checkup.findings.extend(found.filter(|finding| !is_explained(finding)));
    gpus.into_iter().next()?.profile
}

fn would_mix(chosen: &Location, other: &Location) -> Finding {
    let (ours, theirs) = (chosen.folder.display(), other.folder.display());
    let message = format!(
        "another cuDNN is on LD_LIBRARY_PATH, in {theirs}. The samples load only {ours}, but other programs that open that one may get parts of both"
    );
    Finding::error("cudnn_mixed", message, "Take that folder out of LD_LIBRARY_PATH.")
        .with_severity(Severity::Warning)
}

fn print(checkup: &Checkup) {
    let known = |text: Option<String>| text.unwrap_or_else(|| "unknown".into());
    match checkup.driver.clone() {
        Some(driver) => say!(
            "driver   {}, for CUDA {}: {}",
            known(driver.version),
            known(driver.cuda_version.map(cuda_version)),
            known(driver.path)
        ),
        None => say!("driver   none"),
    }
    for gpu in &checkup.gpus {
        say!(
            "GPU {:<4} {}, sm_{}, {}, {}, {}",
            gpu.index,
            gpu.name,
            gpu.arch,
            output::bytes(gpu.memory_bytes),
            gpu.pci_address,
            gpu.uuid
        );
    }
    for install in &checkup.installs {
        let (version, cuda) = (
            known(install.version.map(|version| Version(version).to_string())),
            known(install.cuda_major.map(|major| major.to_string())),
        );
        say!(
            "cuDNN    {version} for CUDA {cuda} in {} (from {}){}",
            install.path,
            install.source,
            if install.in_use { ", in use" } else { "" }
        );
    }
    checkup.libraries.iter().for_each(|library| say!("mapped   {library}"));
    for finding in checkup.findings.iter().sorted_by_key(|finding| finding.severity) {
        say!("\n{}: {finding}", finding.severity);
    }
    say!("");
}
