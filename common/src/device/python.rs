//! What a Python or conda environment's metadata says it has. No package is imported.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use mailparse::MailHeaderMap;
use pep508_rs::{MarkerEnvironment, MarkerEnvironmentBuilder, Requirement};

use super::pins::{self, Pin};
use crate::child::shell_line;

/// The packages of one Python, with what their installer recorded.
pub struct Packages {
    /// Its `site-packages`. Some systems have one under `lib` and another under `lib64`.
    pub folders: Vec<PathBuf>,
    pub installed: Vec<Package>,
}

#[derive(Debug, Clone)]
pub struct Package {
    /// In lower case, with dashes.
    pub name: String,
    pub version: String,
    metadata: PathBuf,
}

impl Packages {
    /// The environment whose cuDNN wheel is, or would be, in `libraries`.
    pub fn around(libraries: &Path) -> Option<Packages> {
        let folder =
            libraries.ancestors().nth(3).filter(|_| libraries.ends_with("nvidia/cudnn/lib"))?;
        let twin = |name| {
            let lib = folder
                .ancestors()
                .nth(2)
                .filter(|lib| lib.ends_with("lib") || lib.ends_with("lib64"))?;
            Some(lib.with_file_name(name).join(folder.strip_prefix(lib).ok()?))
        };
        let all =
            [folder.to_owned()].into_iter().chain(["lib", "lib64"].into_iter().filter_map(twin));
        let folders = all
            .filter(|folder| folder.is_dir())
            .unique_by(|folder| folder.canonicalize().ok())
            .collect_vec();
        let package = |entry: fs::DirEntry| {
            let file = entry.file_name().into_string().ok()?;
            let (name, version) = file.strip_suffix(".dist-info")?.split_once('-')?;
            let name = name.to_ascii_lowercase().replace('_', "-");
            Some(Package { name, version: version.into(), metadata: entry.path() })
        };
        let installed =
            folders.iter().flat_map(fs::read_dir).flatten().flatten().filter_map(package);
        let installed = installed.sorted_by(|a, b| a.name.cmp(&b.name)).collect();
        (!folders.is_empty()).then_some(Packages { folders, installed })
    }

    /// The folder that holds its `bin` and `lib`.
    pub fn prefix(&self) -> &Path {
        self.folders[0].ancestors().nth(3).unwrap_or(&self.folders[0])
    }

    /// The cuDNN wheels that are recorded as installed. They all have the same paths.
    pub fn wheels(&self) -> Vec<&Package> {
        self.installed.iter().filter(|package| package.name.starts_with(pins::WHEEL)).collect()
    }

    /// The first library that a wheel of cuDNN 9 lists and that is not there.
    pub fn lost_library(&self) -> Option<(&Package, PathBuf)> {
        self.wheels().into_iter().filter(|wheel| wheel.version.starts_with("9.")).find_map(
            |wheel| {
                let listed = wheel
                    .files()
                    .into_iter()
                    .filter(|file| file.to_string_lossy().contains("/libcudnn"));
                let mut files =
                    listed.chain([wheel.metadata.with_file_name("nvidia/cudnn/lib/libcudnn.so.9")]);
                Some((wheel, files.find(|file| !file.exists())?))
            },
        )
    }

    /// What the packages demand of cuDNN on this platform. No installer records which optional extras
    /// were asked for, so theirs count only for a package that `loads_cudnn`, as JAX's plugin does.
    pub fn pins(&self, loads_cudnn: impl Fn(&Package) -> bool) -> Vec<Pin> {
        let Some(platform) = self.platform() else { return Vec::new() };
        let of = |package: &Package| {
            let (requirements, extras) = package.requirements();
            let extras =
                if requirements.is_empty() || !loads_cudnn(package) { Vec::new() } else { extras };
            let applying = requirements
                .into_iter()
                .filter(|wanted| wanted.evaluate_markers(&platform, &extras));
            applying.filter_map(|wanted| Pin::of_wheel(package.label(), wanted)).collect_vec()
        };
        self.installed.iter().flat_map(of).collect()
    }

    /// The command that runs pip or uv with these words, for this environment.
    pub fn pip(&self, verb: &str) -> String {
        let python = Some(self.prefix().join("bin/python")).filter(|file| file.exists());
        let python = shell_line([python.unwrap_or("python3".into())]);
        let is_uv = self.installed.iter().any(|package| package.read("INSTALLER").trim() == "uv");
        match (is_uv, verb) {
            (true, "reinstall") => format!("uv pip install --python {python} --reinstall"),
            (true, _) => format!("uv pip {verb} --python {python}"),
            (false, "reinstall") => format!("{python} -m pip install --force-reinstall"),
            (false, "uninstall") => format!("{python} -m pip uninstall -y"),
            (false, _) => format!("{python} -m pip {verb}"),
        }
    }

    /// The command that installs `demand` for a wheel afresh, after removing any other wheel of cuDNN.
    pub fn reinstall(&self, wheel: &str, demand: &str) -> String {
        let others = self
            .wheels()
            .into_iter()
            .map(|other| &other.name)
            .filter(|name| *name != wheel)
            .collect_vec();
        let remove = (!others.is_empty())
            .then(|| format!("{} {} && ", self.pip("uninstall"), shell_line(others)));
        let demand = shell_line([format!("{wheel}{demand}")]);
        format!("{}{} --no-deps {demand}", remove.unwrap_or_default(), self.pip("reinstall"))
    }

    /// What markers are tested against.
    fn platform(&self) -> Option<MarkerEnvironment> {
        let python = self.folders[0]
            .parent()
            .and_then(|folder| folder.file_name()?.to_str()?.strip_prefix("python"));
        let version = python
            .map(|version| version.trim_end_matches('t'))
            .filter(|version| version.contains('.'))
            .unwrap_or("3.12");
        let platform = MarkerEnvironmentBuilder {
            implementation_name: "cpython",
            implementation_version: version,
            os_name: "posix",
            platform_machine: std::env::consts::ARCH,
            platform_python_implementation: "CPython",
            platform_release: "",
            platform_system: "Linux",
            platform_version: "",
            python_full_version: version,
            python_version: version,
            sys_platform: "linux",
        };
        platform.try_into().ok()
    }
}

impl Package {
    /// Such as "torch 2.8.0".
    pub fn label(&self) -> String {
        format!("{} {}", self.name, self.version)
    }

    /// How to ask for exactly this.
    pub fn demand(&self) -> String {
        format!("{}=={}", self.name, self.version)
    }

    /// The files that its installer recorded.
    pub fn files(&self) -> Vec<PathBuf> {
        let record = self.read("RECORD");
        let rows = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .from_reader(record.as_bytes());
        rows.into_records()
            .flatten()
            .filter_map(|row| Some(self.metadata.with_file_name(row.get(0)?)))
            .collect()
    }

    /// Its demands that mention cuDNN, and the names of its extras.
    fn requirements(&self) -> (Vec<Requirement>, Vec<pep508_rs::ExtraName>) {
        // Some tools leave the blank lines of a licence empty, which would end the headers.
        let text = self.read("METADATA");
        let joined = text.lines().map(str::to_owned).coalesce(|line, next| {
            if line.is_empty() && (next.is_empty() || next.starts_with([' ', '\t'])) {
                Ok(next)
            } else {
                Err((line, next))
            }
        });
        let text = joined.map(|line| line + "\n").join("");
        let headers = mailparse::parse_headers(text.as_bytes())
            .map(|(headers, _)| headers)
            .unwrap_or_default();
        let demands = headers
            .get_all_values("Requires-Dist")
            .into_iter()
            .filter(|line| line.to_lowercase().contains("cudnn"));
        let extras = headers
            .get_all_values("Provides-Extra")
            .into_iter()
            .filter_map(|name| name.parse().ok());
        (demands.filter_map(|line| line.parse().ok()).collect(), extras.collect())
    }

    fn read(&self, file: &str) -> String {
        files::read_text(&self.metadata.join(file)).unwrap_or_default()
    }
}

/// What the packages of the conda environment at `prefix` demand of cuDNN.
pub fn conda_pins(prefix: &Path) -> Vec<Pin> {
    #[derive(serde::Deserialize)]
    struct Record {
        name: String,
        version: String,
        depends: Vec<String>,
    }
    let read = |file: PathBuf| serde_json::from_str::<Record>(&files::read_text(&file).ok()?).ok();
    let records =
        conda_records(prefix).filter_map(read).filter(|record| !record.name.contains("cudnn"));
    let of = |Record { name, version, depends }| {
        depends
            .into_iter()
            .filter_map(move |demand| Pin::of_conda(format!("{name} {version}"), &demand))
    };
    records.flat_map(of).collect()
}

fn conda_records(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(prefix.join("conda-meta"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|record| record.path())
        .sorted()
}

/// The command that restores the cuDNN in `libraries`, if pip, uv or conda put it there.
pub fn repair(libraries: &Path) -> Option<String> {
    let by_conda = || {
        let prefix = libraries.parent()?;
        let names = conda_records(prefix)
            .filter_map(|record| Some(record.file_name()?.to_str()?.to_owned()))
            .collect_vec();
        let is_installed =
            |package: &&str| names.iter().any(|name| name.starts_with(&format!("{package}-9.")));
        let package = ["libcudnn", "cudnn"].into_iter().find(is_installed)?;
        Some(format!("conda install --force-reinstall --prefix {} {package}", shell_line([prefix])))
    };
    let Some(packages) = Packages::around(libraries) else { return by_conda() };
    let (wheels, pins) = (packages.wheels(), packages.pins(|_| false));
    let is_pinned = |wheel: &&&Package| pins.iter().any(|pin| pin.package == wheel.name);
    let kept = wheels.iter().rfind(is_pinned).or(wheels.last())?;
    kept.version
        .starts_with("9.")
        .then(|| packages.reinstall(&kept.name, &format!("=={}", kept.version)))
}
