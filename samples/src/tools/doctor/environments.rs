//! What is wrong with the Python environments in reach, judged by their metadata and their libraries.

use std::path::{Path, PathBuf};

use common::child::shell_line;
use common::device::finding::{Finding, Severity};
use common::device::pins::{self, Pin};
use common::device::python::{self, Packages};
use cudnn::search::{self, Location};
use cudnn::{Build, Cudnn};
use itertools::Itertools;

use crate::loader::Loader;
use crate::programs;

/// A place that was searched, with its cuDNN if one there tells its version.
pub type Place = (Option<Build>, Location);

/// A cuDNN, and its folder.
type Install<'a> = (Build, &'a Path);

/// Damage to each environment's cuDNN. Only that to the one in use, or to any if none is, is an error.
pub fn damages(places: &[Place], is_in_use: impl Fn(&Location) -> bool) -> Vec<Finding> {
    let of_place = |(_, location): &Place| {
        let severity = if is_in_use(location) { Severity::Error } else { Severity::Warning };
        Some(damage(&Packages::around(&location.folder)?, location)?.with_severity(severity))
    };
    places.iter().filter_map(of_place).collect()
}

/// Why the environments' programs would fail. Only the first environment's failures are errors, since
/// that is the one that `python` means.
pub fn programs_failures(places: &[Place]) -> Vec<Finding> {
    let (loader, mut findings) = (Loader::new(), Vec::new());
    let installs = places.iter().filter_map(|(build, place)| Some(((*build)?, place)));
    let first_from = |source| {
        installs
            .clone()
            .find(|(_, place)| place.source == source)
            .map(|(build, place)| (build, &*place.folder))
    };
    let (ahead, behind) = (first_from("LD_LIBRARY_PATH"), first_from("the loader's cache"));
    let others = places.iter().filter(|(_, place)| place.source != search::FETCHED);
    let elsewhere = others.clone().map(|(_, place)| &*place.folder).collect_vec();

    let environments =
        others.clone().filter_map(|(_, place)| Some((Packages::around(&place.folder)?, place)));
    let environments = environments.unique_by(|(packages, _)| {
        packages.folders.iter().filter_map(|folder| folder.canonicalize().ok()).min()
    });
    for (rank, (packages, place)) in environments.enumerate() {
        let is_own = |(_, at): &(Build, &Location)| {
            packages.folders.iter().any(|folder| at.folder.starts_with(folder))
        };
        let own = installs.clone().find(is_own).map(|(build, at)| (build, &*at.folder));
        // The loader looks on LD_LIBRARY_PATH before it looks where most frameworks tell it to.
        findings.extend(ahead.zip(own).and_then(|(ahead, own)| shadowing(ahead, own)));
        let usual = ahead.or(own).or(behind);
        let found = of_packages(&packages, &loader, &elsewhere, usual, own).into_iter();
        let is_explained = damage(&packages, place).is_some();
        let found = found.filter(|finding| !(is_explained && finding.is_about_a_program()));
        findings.extend(found.map(|finding| {
            if rank == 0 { finding } else { finding.with_severity(Severity::Warning) }
        }));
    }

    for (own, place) in others.filter(|(_, place)| place.folder.ends_with("lib")) {
        let (prefix, own) =
            (place.folder.with_file_name(""), own.map(|build| (build, &*place.folder)));
        let pins = python::conda_pins(&prefix);
        findings.extend(
            ahead
                .zip(own.filter(|_| prefix.join("conda-meta").is_dir()))
                .and_then(|(ahead, own)| shadowing(ahead, own)),
        );
        let install = |_: &str, demand: &str| {
            format!(
                "conda install --prefix {}",
                shell_line([prefix.as_os_str(), format!("cudnn{demand}").as_ref()])
            )
        };
        // conda's libraries look in their own environment first.
        findings.extend(mismatches(
            &pins,
            |_| own.or(ahead).or(behind).map(|(build, at)| (build, at.into())),
            own,
            install,
        ));
    }
    findings.into_iter().unique_by(|finding| finding.message.clone()).collect()
}

fn of_packages(
    packages: &Packages,
    loader: &Loader,
    elsewhere: &[&Path],
    usual: Option<Install>,
    own: Option<Install>,
) -> Vec<Finding> {
    let programs = programs::programs(packages);
    let pins = packages.pins(|package| {
        programs
            .iter()
            .any(|program| program.label == package.label() && !program.needs(loader, 9).is_empty())
    });
    let needs = programs.iter().map(|program| {
        let wants_8 =
            pins.iter().any(|pin| pin.by == program.label && pin.versions().starts_with("==8."));
        (program, program.needs(loader, if wants_8 { 8 } else { 9 }))
    });
    let needs = needs.collect_vec();
    let missing = needs
        .iter()
        .filter_map(|(program, needs)| program.missing(needs, packages, loader, elsewhere));

    // A package's own libraries tell what it loads. Of any other, the usual order must do.
    let loaded_by = |label: &str| match needs
        .iter()
        .find(|(program, needs)| program.label == label && !needs.is_empty())
    {
        Some((_, needs)) => {
            let folder = needs.iter().find_map(|need| need.found.as_ref()?.parent())?;
            Some((Cudnn::probe(folder).ok()?, folder.to_owned()))
        }
        None => usual.map(|(build, folder)| (build, folder.to_owned())),
    };
    let mismatches =
        mismatches(&pins, loaded_by, own, |wheel, demand| packages.reinstall(wheel, demand));
    let cuda = own.or(usual).map_or(12, |(build, _)| build.cuda_major());
    missing
        .chain(mismatches)
        .chain(programs::two_runtimes(packages, &programs, loader, cuda))
        .collect()
}

fn damage(packages: &Packages, location: &Location) -> Option<Finding> {
    let (wheels, fix) = (packages.wheels(), format!("Run: {}", python::repair(&location.folder)?));
    if wheels.len() > 1 {
        let (names, folder) =
            (wheels.iter().map(|wheel| wheel.demand()).join(" and "), location.folder.display());
        let message = format!("{names} both own {folder}, so the later one overwrote the other");
        return Some(Finding::error("cudnn_wheel_clash", message, &fix));
    }
    let (wheel, file) = packages.lost_library()?;
    let message =
        format!("{} is recorded as installed, and {} is gone", wheel.demand(), file.display());
    Some(Finding::error("cudnn_incomplete", message, &fix))
}

fn shadowing((ahead, first): Install, (own, hidden): Install) -> Option<Finding> {
    let (first, hidden) = (first.display(), hidden.display());
    let message = format!(
        "{ahead} in {first} is on LD_LIBRARY_PATH, and hides the environment's {own} in {hidden}"
    );
    let finding =
        Finding::error("cudnn_shadowed", message, &format!("Take {first} out of LD_LIBRARY_PATH."));
    (ahead.version < own.version).then(|| finding.with_severity(Severity::Warning))
}

/// `install` gives the command that installs some versions of a package.
fn mismatches(
    pins: &[Pin],
    loaded_by: impl Fn(&str) -> Option<(Build, PathBuf)>,
    own: Option<Install>,
    install: impl Fn(&str, &str) -> String,
) -> Vec<Finding> {
    // A package may name several wheels, one for each extra, and any of them will do.
    let by_package = pins.chunk_by(|a, b| a.by == b.by);
    let suits = |pins: &[Pin], build: Build| pins.iter().any(|pin| pin.is_served_by(build));
    let of_package = |ours: &[Pin]| {
        let (pin, (loaded, folder)) =
            (&ours[0], loaded_by(&ours[0].by).filter(|(loaded, _)| !suits(ours, *loaded))?);
        let same_wheel =
            |pins| <[Pin]>::iter(pins).find_or_first(|other| other.package == pin.package);
        let all = by_package.clone().filter_map(same_wheel).collect_vec();
        let unhide = format!("Take {} out of LD_LIBRARY_PATH.", folder.display());
        let is_hidden = search::library_path().iter().any(|path| is_same_folder(path, &folder))
            && own.is_none_or(|(_, own)| !is_same_folder(own, &folder));
        let fix = match pins::common_demand(&all) {
            Some(_)
                if is_hidden
                    && own.is_some_and(|(own, _)| {
                        by_package.clone().all(|pins| suits(pins, own))
                    }) =>
            {
                unhide
            }
            Some(demand) if is_hidden => {
                format!("{unhide} Run: {}", install(&pin.package, &demand))
            }
            Some(demand) => format!("Run: {}", install(&pin.package, &demand)),
            None => format!(
                "No one cuDNN suits {}. Upgrade the oldest of them, or give them environments of their own.",
                all.iter()
                    .map(|pin| format!("{} ({}{})", pin.by, pin.package, pin.versions()))
                    .join(" and ")
            ),
        };
        let message = format!(
            "{} needs {}{}, and would load {loaded} in {}",
            pin.by,
            pin.package,
            pin.versions(),
            folder.display()
        );
        Some(
            Finding::error("cudnn_version_mismatch", message, &fix)
                .with_severity(Severity::Warning),
        )
    };
    by_package.clone().filter_map(of_package).collect()
}

fn is_same_folder(a: &Path, b: &Path) -> bool {
    a.canonicalize().ok() == b.canonicalize().ok()
}
