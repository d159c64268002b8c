//! What packages demand of cuDNN's version, and the version that suits them all.

use cudnn::Build;
use itertools::Itertools;
use pep508_rs::pep440_rs::{Operator, Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{Requirement, VersionOrUrl};
use rattler_conda_version::{ParseStrictness, VersionSpec};

/// How the names of cuDNN's wheels start. The major version of CUDA follows.
pub const WHEEL: &str = "nvidia-cudnn-cu";

/// One package's demand.
#[derive(Debug, Clone)]
pub struct Pin {
    /// Such as "torch 2.8.0".
    pub by: String,
    /// Such as `nvidia-cudnn-cu12`, or conda's `cudnn`.
    pub package: String,
    versions: Versions,
}

#[derive(Debug, Clone)]
enum Versions {
    Pip(VersionSpecifiers),
    Conda(VersionSpec),
}

impl Pin {
    pub fn of_wheel(by: String, wanted: Requirement) -> Option<Pin> {
        let versions = match wanted.version_or_url {
            Some(VersionOrUrl::VersionSpecifier(versions)) => versions,
            _ => VersionSpecifiers::empty(),
        };
        let package = wanted.name.to_string();
        package.starts_with(WHEEL).then_some(Pin { by, package, versions: Versions::Pip(versions) })
    }

    /// A conda record's demand is a name, perhaps versions, and perhaps a build.
    pub fn of_conda(by: String, demand: &str) -> Option<Pin> {
        let mut words = demand.split_whitespace();
        let package = words.next().filter(|name| ["cudnn", "libcudnn"].contains(name))?.to_owned();
        let versions =
            VersionSpec::from_str(words.next().unwrap_or("*"), ParseStrictness::Lenient).ok()?;
        Some(Pin { by, package, versions: Versions::Conda(versions) })
    }

    /// Such as `>=9.8,<10`.
    pub fn versions(&self) -> String {
        match &self.versions {
            Versions::Pip(versions) => versions.iter().join(","),
            Versions::Conda(VersionSpec::Any) => String::new(),
            Versions::Conda(versions) => versions.to_string(),
        }
    }

    pub fn is_conda(&self) -> bool {
        matches!(self.versions, Versions::Conda(_))
    }

    /// Whether the package works with this library, which tells only three numbers of its version.
    pub fn is_served_by(&self, Build { version, cuda, .. }: Build) -> bool {
        let is_for_cuda = self.is_conda() || self.package == format!("{WHEEL}{}", cuda / 1000);
        let named = self.named().into_iter().map(|named| named.to_string());
        let mut builds =
            [0, 99_999].map(|build| format!("{version}.{build}")).into_iter().chain(named);
        is_for_cuda
            && builds.any(|whole| whole.starts_with(&format!("{version}.")) && self.allows(&whole))
    }

    /// A wheel's exact pin names the cuDNN that it was built with, and any later one of that major serves it.
    fn allows(&self, version: &str) -> bool {
        match &self.versions {
            Versions::Conda(versions) => {
                version.parse().is_ok_and(|version| versions.matches(&version))
            }
            Versions::Pip(versions) => version.parse().is_ok_and(|version: Version| {
                versions.iter().all(|clause| match is_exact(clause) {
                    true => {
                        version.release()[0] == clause.version().release()[0]
                            && version >= *clause.version()
                    }
                    false => clause.contains(&version),
                })
            }),
        }
    }

    /// The versions that it mentions.
    fn named(&self) -> Vec<Version> {
        let text = self.versions();
        let words = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        words.filter_map(|word| word.trim_end_matches('.').parse().ok()).collect()
    }
}

fn is_exact(clause: &VersionSpecifier) -> bool {
    matches!(clause.operator(), Operator::Equal | Operator::ExactEqual)
}

/// Versions to install that serve all these pins, if they are for one package and there are any.
pub fn common_demand(pins: &[&Pin]) -> Option<String> {
    pins.iter().filter(|pin| !pin.is_conda()).map(|pin| &pin.package).all_equal().then_some(())?;
    let serves_all = |version: &str| pins.iter().all(|pin| pin.allows(version));
    let demands =
        pins.iter().map(|pin| pin.versions()).filter(|versions| !versions.is_empty()).unique();
    let (exact, ranges): (Vec<_>, Vec<_>) =
        demands.partition(|demand| demand.starts_with("==") && !demand.contains(['*', ',']));
    if let Some(exact) = exact.iter().find(|exact| serves_all(exact.trim_start_matches('='))) {
        return Some(exact.clone());
    }
    let named = pins.iter().flat_map(|pin| pin.named());
    named
        .flat_map(|version| [format!("{version}"), format!("{version}.1")])
        .find(|version| serves_all(version))?;
    let from_exact =
        exact.iter().filter_map(|exact| exact.trim_start_matches('=').parse::<Version>().ok());
    let from_exact = from_exact.map(|version| format!(">={version},<{}", version.release()[0] + 1));
    Some(from_exact.chain(ranges).join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pip(versions: &str) -> Pin {
        Pin::of_wheel("torch 2".into(), format!("nvidia_cuDNN_cu12 {versions}").parse().unwrap())
            .unwrap()
    }

    fn build(version: u32, cuda: u32) -> Build {
        serde_json::from_value(
            serde_json::json!({"version": version, "cuda": cuda, "newest_arch": 120}),
        )
        .unwrap()
    }

    #[test]
    fn a_later_cudnn_of_the_same_major_serves_an_exact_pin_and_no_stated_limit() {
        let is_served = |versions: &str| pip(versions).is_served_by(build(91002, 12090));
        assert!(
            ["==9.10.2.21", "==9.1.0.70", "<10.0,>=9.8", "~=9.5", "==9.10.*", ""]
                .into_iter()
                .all(is_served)
        );
        assert!(
            !["==9.11.0.98", "==8.9.2.26", ">=9.12,<10", "~=9.5.0", "<9.10", "==9.1.*"]
                .into_iter()
                .any(is_served)
        );
        assert!(!pip("").is_served_by(build(91002, 13000)));

        let conda = |demand| {
            Pin::of_conda("jaxlib 1".into(), demand).unwrap().is_served_by(build(91002, 12090))
        };
        assert!(
            ["cudnn >=9.10.1.4,<10.0a0", "cudnn", "cudnn 9.10.2.21 h58dd1b1_0", "libcudnn 9.*"]
                .into_iter()
                .all(conda)
        );
        assert!(
            !["cudnn >=9.13.0.50,<10.0a0", "cudnn >=8.9.7.29,<9.0a0", "cudnn 9.1.*"]
                .into_iter()
                .any(conda)
        );
    }

    #[test]
    fn what_is_installed_for_one_pin_suits_the_others() {
        let common = |a, b| common_demand(&[&pip(a), &pip(b)]);
        assert_eq!(common("==9.1.0.70", "==9.10.2.21").unwrap(), "==9.10.2.21");
        assert_eq!(common("==9.10.2.21", ">=9.8,<10").unwrap(), "==9.10.2.21");
        assert_eq!(common("==9.10.2.21", ">=9.12").unwrap(), ">=9.10.2.21,<10,>=9.12");
        assert_eq!([common("==8.9.2.26", ">=9.8"), common("<9.5", ">9.8")], [None, None]);
    }
}
