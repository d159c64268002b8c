//! What a Python or conda environment's metadata says it has. No package is imported.

use std::cmp::Ordering;
use std::fs;
use std::path::{Path, PathBuf};

use cudnn::Version;
use itertools::Itertools;

use crate::child::shell_line;

const WHEEL_PREFIX: &str = "nvidia-cudnn-cu";

/// A `site-packages` folder, with what its installer recorded.
pub struct Packages {
    folder: PathBuf,
    installed: Vec<Package>,
}

#[derive(Debug, Clone)]
pub struct Package {
    /// In lower case, with dashes.
    pub name: String,
    pub version: String,
    metadata: PathBuf,
}

/// A package's demand on a cuDNN wheel.
pub struct Pin<'a> {
    pub by: &'a Package,
    /// Such as `nvidia-cudnn-cu12`.
    pub wheel: String,
    /// Such as `>=9.8,<10`.
    pub versions: String,
}

impl Packages {
    /// The environment whose cuDNN wheel is, or would be, in `libraries`.
    pub fn around(libraries: &Path) -> Option<Packages> {
        let folder =
            libraries.ancestors().nth(3).filter(|_| libraries.ends_with("nvidia/cudnn/lib"))?;
        let package = |entry: fs::DirEntry| {
            let file = entry.file_name().into_string().ok()?;
            let (name, version) = file.strip_suffix(".dist-info")?.split_once('-')?;
            Some(Package { name: normal(name), version: version.into(), metadata: entry.path() })
        };
        let installed = fs::read_dir(folder).ok()?.flatten().filter_map(package);
        let installed = installed.sorted_by(|a, b| a.name.cmp(&b.name)).collect();
        Some(Packages { folder: folder.into(), installed })
    }

    /// The cuDNN wheels that are recorded as installed. They all have the same paths.
    pub fn wheels(&self) -> Vec<&Package> {
        self.installed.iter().filter(|package| package.name.starts_with(WHEEL_PREFIX)).collect()
    }

    /// The first library that a wheel of cuDNN 9 lists and that is not there.
    pub fn lost_library(&self) -> Option<(&Package, PathBuf)> {
        self.wheels().into_iter().filter(|wheel| wheel.version.starts_with("9.")).find_map(
            |wheel| {
                let record = wheel.read("RECORD");
                let listed = record.lines().filter_map(|line| line.split(',').next());
                let listed = listed.filter(|file| file.contains("/libcudnn"));
                let mut files = listed.chain(["nvidia/cudnn/lib/libcudnn.so.9"]);
                Some((
                    wheel,
                    self.folder.join(files.find(|file| !self.folder.join(file).exists())?),
                ))
            },
        )
    }

    /// What the packages demand. A demand of an optional extra counts if that wheel is installed.
    pub fn pins(&self) -> Vec<Pin<'_>> {
        let of = |by| {
            let text = Package::read(by, "METADATA");
            let headers = text.lines().take_while(|line| !line.trim().is_empty());
            let pin = |line: &str| {
                let line = normal(line).replace([' ', '(', ')'], "");
                let (demand, marker) = line.split_once(';').unwrap_or((&line, ""));
                let rest = demand.strip_prefix("requires-dist:")?.strip_prefix(WHEEL_PREFIX)?;
                let (cuda, versions) = rest.split_at_checked(2)?;
                let wheel = format!("{WHEEL_PREFIX}{cuda}");
                let is_installed = self.installed.iter().any(|package| package.name == wheel);
                let applies = is_installed || !marker.contains("extra==");
                applies.then(|| Pin { by, wheel, versions: versions.into() })
            };
            headers.filter_map(pin).collect_vec()
        };
        self.installed.iter().flat_map(of).collect()
    }

    /// The command that installs `demand` here afresh, after removing `unwanted`.
    pub fn reinstall(&self, demand: &str, unwanted: &[&str]) -> String {
        let python = self.folder.ancestors().nth(3).map(|prefix| prefix.join("bin/python"));
        let python = shell_line([python.filter(|file| file.exists()).unwrap_or("python3".into())]);
        let is_uv = |package: &Package| package.read("INSTALLER").trim() == "uv";
        let (remove, install) = match self.installed.iter().any(is_uv) {
            true => (
                format!("uv pip uninstall --python {python}"),
                format!("uv pip install --python {python} --reinstall"),
            ),
            false => (
                format!("{python} -m pip uninstall -y"),
                format!("{python} -m pip install --force-reinstall"),
            ),
        };
        let remove =
            (!unwanted.is_empty()).then(|| format!("{remove} {} && ", shell_line(unwanted)));
        format!("{}{install} --no-deps {}", remove.unwrap_or_default(), shell_line([demand]))
    }
}

impl Package {
    /// How to ask for exactly this.
    pub fn demand(&self) -> String {
        format!("{}=={}", self.name, self.version)
    }

    fn read(&self, file: &str) -> String {
        files::read_text(&self.metadata.join(file)).unwrap_or_default()
    }
}

impl Pin<'_> {
    pub fn demand(&self) -> String {
        format!("{}{}", self.wheel, self.versions)
    }

    /// A library tells only three numbers of its version, so a wheel's fourth is left out.
    pub fn allows(&self, Version(version): Version, cuda_major: u32) -> bool {
        let ours = [version / 10000, version / 100 % 100, version % 100];
        let holds = |clause: &str| {
            let (operator, text) = clause.split_at(clause.find(char::is_numeric).unwrap_or(0));
            let given = text.split('.').map_while(|part| part.parse::<u32>().ok()).collect_vec();
            let shares = |count: usize| ours.iter().zip(&given).take(count).all(|(a, b)| a == b);
            let order = ours.cmp(&[0, 1, 2].map(|at| given.get(at).copied().unwrap_or(0)));
            let is_equal = if text.ends_with('*') { shares(3) } else { order == Ordering::Equal };
            match operator {
                "==" | "===" => is_equal,
                "!=" => !is_equal || given.len() > 3,
                "~=" => order.is_ge() && shares(given.len().saturating_sub(1)),
                ">" | ">=" => order.is_ge(),
                "<" if given.len() <= 3 => order.is_lt(),
                "<" | "<=" => order.is_le(),
                _ => true,
            }
        };
        self.wheel.ends_with(&cuda_major.to_string()) && self.versions.split(',').all(holds)
    }
}

fn normal(name: &str) -> String {
    name.to_ascii_lowercase().replace('_', "-")
}

/// The command that restores the cuDNN in `libraries`, if pip, uv or conda put it there.
pub fn repair(libraries: &Path) -> Option<String> {
    let by_conda = || {
        let prefix = libraries.parent()?;
        let records = fs::read_dir(prefix.join("conda-meta")).ok()?.flatten();
        let names =
            records.filter_map(|record| record.file_name().into_string().ok()).collect_vec();
        let is_installed =
            |package: &&str| names.iter().any(|name| name.starts_with(&format!("{package}-9.")));
        let package = ["libcudnn", "cudnn"].into_iter().find(is_installed)?;
        Some(format!("conda install --force-reinstall --prefix {} {package}", shell_line([prefix])))
    };
    let Some(packages) = Packages::around(libraries) else { return by_conda() };
    let wheels = packages.wheels();
    let pins = packages.pins();
    let is_pinned = |wheel: &&&Package| pins.iter().any(|pin| pin.wheel == wheel.name);
    let kept = wheels.iter().rfind(is_pinned).or(wheels.last())?;
    let others = wheels.iter().map(|wheel| &*wheel.name).filter(|name| *name != kept.name);
    kept.version
        .starts_with("9.")
        .then(|| packages.reinstall(&kept.demand(), &others.collect_vec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_pip_does() {
        let by = Package { name: "torch".into(), version: "2".into(), metadata: PathBuf::new() };
        let allows = |versions: &str| {
            let pin = Pin { by: &by, wheel: "nvidia-cudnn-cu12".into(), versions: versions.into() };
            assert!(!pin.allows(Version(91002), 13));
            pin.allows(Version(91002), 12)
        };
        assert!(["==9.10.2.21", "<10.0,>=9.8", "~=9.5", "==9.10.*", ""].into_iter().all(allows));
        assert!(
            !["==9.1.0.70", ">=9.12,<10", "~=9.5.0", "<9.10", "==9.1.*"].into_iter().any(allows)
        );
    }
}
