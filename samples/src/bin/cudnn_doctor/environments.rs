//! What is wrong with the Python environments in reach, judged by their metadata.

use common::device::finding::{Finding, Severity};
use common::device::python::{self, Packages};
use cudnn::Build;
use cudnn::search::Location;
use itertools::Itertools;

/// A place that was searched, with its cuDNN if one there tells its version.
pub type Place = (Option<Build>, Location);

/// The findings of each environment. Only those of the one in use, or of any if none is, are errors.
pub fn examine(places: &[Place], is_in_use: impl Fn(&Location) -> bool) -> Vec<Finding> {
    let first_from = |source| {
        places
            .iter()
            .find_map(|(build, place)| Some(((*build)?, place)).filter(|_| place.source == source))
    };
    let mut findings = Vec::new();
    for (own, location) in places {
        let packages = Packages::around(&location.folder);
        let is_environment = packages.is_some() || python::repair(&location.folder).is_some();
        if !is_environment {
            continue;
        }
        let severity = if is_in_use(location) { Severity::Error } else { Severity::Warning };
        let damage = packages.as_ref().and_then(|packages| damage(packages, location));
        findings.extend(damage.map(|finding| finding.with_severity(severity)));

        // The loader looks on LD_LIBRARY_PATH before it looks where a framework tells it to.
        let ahead = first_from("LD_LIBRARY_PATH");
        let own = own.map(|build| (build, location));
        findings.extend(ahead.zip(own).and_then(|(ahead, own)| shadowing(ahead, own)));
        if let Some((packages, loaded)) =
            packages.zip(ahead.or(own).or(first_from("the loader's cache")))
        {
            findings.extend(mismatches(&packages, loaded, own.map(|(build, _)| build)));
        }
    }
    findings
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

fn shadowing(
    (ahead, first): (Build, &Location),
    (own, hidden): (Build, &Location),
) -> Option<Finding> {
    let (first, hidden) = (first.folder.display(), hidden.folder.display());
    let message = format!(
        "{ahead} in {first} is on LD_LIBRARY_PATH, and hides the environment's {own} in {hidden}"
    );
    let finding =
        Finding::error("cudnn_shadowed", message, &format!("Take {first} out of LD_LIBRARY_PATH."));
    (ahead.version < own.version).then(|| finding.with_severity(Severity::Warning))
}

fn mismatches(
    packages: &Packages,
    (loaded, from): (Build, &Location),
    own: Option<Build>,
) -> Vec<Finding> {
    let (mut findings, folder) = (Vec::new(), from.folder.display());
    // A package may name several wheels, one for each platform or extra, and any of them will do.
    for (_, pins) in &packages.pins().into_iter().chunk_by(|pin| pin.by.name.clone()) {
        let pins = pins.collect_vec();
        let suits =
            |build: Build| pins.iter().any(|pin| pin.allows(build.version, build.cuda_major()));
        if suits(loaded) {
            continue;
        }
        let (pin, wheels) = (&pins[0], packages.wheels());
        let others = wheels.iter().map(|wheel| &*wheel.name).filter(|name| *name != pin.wheel);
        let fix = match own.is_some_and(suits) {
            true => format!("Take {folder} out of LD_LIBRARY_PATH."),
            false => format!("Run: {}", packages.reinstall(&pin.demand(), &others.collect_vec())),
        };
        let message = format!(
            "{} {} needs {}, and would load {loaded} in {folder}",
            pin.by.name,
            pin.by.version,
            pin.demand()
        );
        findings.push(
            Finding::error("cudnn_version_mismatch", message, &fix)
                .with_severity(Severity::Warning),
        );
    }
    findings
}
