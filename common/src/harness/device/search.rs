//! Where cuDNN may be installed, in the order that is searched.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use itertools::Itertools;
use serde::Serialize;

use crate::harness::{cache_folder, child};

const WHEEL: &str = "nvidia/cudnn/lib";

/// A folder, and how the search came to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Location {
    #[serde(serialize_with = "crate::harness::output::path_as_text")]
    pub folder: PathBuf,
    pub source: &'static str,
}

impl Location {
    /// Whether it holds any cuDNN library, whole or not.
    pub fn has_cudnn(&self) -> bool {
        entries(&self.folder).iter().filter_map(|file| file.file_name()?.to_str()).any(|name| {
            name.starts_with("libcudnn")
                && name.contains(".so.")
                && !name.starts_with("libcudnn_ext")
        })
    }
}

/// The folder given by `--cudnn` or `CUDNN_PATH`. It is final: nothing else is searched.
pub fn named(flag: Option<&Path>) -> Option<Location> {
    let (root, source) = match flag {
        Some(folder) => (folder.to_owned(), "--cudnn"),
        None => (variable("CUDNN_PATH")?.into(), "CUDNN_PATH"),
    };
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let inside =
        ["lib", "lib64", &multiarch, WHEEL, "cudnn/lib"].map(|relative| root.join(relative));
    let mut locations =
        [root.clone()].into_iter().chain(inside).map(|folder| Location { folder, source });
    Some(locations.find(Location::has_cudnn).unwrap_or(Location { folder: root, source }))
}

/// Every folder to search. It is lazy, because asking Python takes a while.
pub fn folders() -> impl Iterator<Item = Location> {
    type List = fn() -> Vec<PathBuf>;
    let sources: [(&str, List); 6] = [
        ("LD_LIBRARY_PATH", library_path),
        ("the loader's cache", loader_cache),
        ("the active venv", || environment("VIRTUAL_ENV")),
        ("the active conda environment", || environment("CONDA_PREFIX")),
        ("python3's packages", python_wheels),
        ("fetch_cudnn.sh", fetched),
    ];
    let locations = sources.into_iter().flat_map(|(source, list)| {
        list().into_iter().map(move |folder| Location { folder, source })
    });
    locations.unique_by(|location| {
        location.folder.canonicalize().unwrap_or_else(|_| location.folder.clone())
    })
}

/// Where cuBLASLt and NVRTC may be, when they are neither beside cuDNN nor on the loader's path.
pub fn companion_folders() -> Vec<PathBuf> {
    folders()
        .flat_map(|location| cudnn::companion_folders(&location.folder))
        .chain(cudnn::causal::toolkits().map(|toolkit| toolkit.join("lib64")))
        .collect()
}

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .sorted()
        .collect()
}

fn output_of(command: &mut Command) -> String {
    child::run(command, Duration::from_secs(10)).map(|finished| finished.stdout).unwrap_or_default()
}

fn library_path() -> Vec<PathBuf> {
    let folders = variable("LD_LIBRARY_PATH").map(|path| env::split_paths(&path).collect_vec());
    folders.into_iter().flatten().filter(|folder| !folder.as_os_str().is_empty()).collect()
}

fn loader_cache() -> Vec<PathBuf> {
    let listing = output_of(Command::new("/sbin/ldconfig").arg("-p"));
    let files = listing
        .lines()
        .filter(|line| line.contains("libcudnn"))
        .filter_map(|line| line.split_once("=> "));
    let cached = files.filter_map(|(_, file)| Some(Path::new(file).parent()?.to_owned()));
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    cached.chain([multiarch.into(), "/usr/lib64".into()]).collect()
}

fn environment(name: &str) -> Vec<PathBuf> {
    let Some(lib) = variable(name).map(|prefix| Path::new(&prefix).join("lib")) else {
        return Vec::new();
    };
    let packages = entries(&lib).into_iter().map(|python| python.join("site-packages"));
    packages
        .filter(|packages| packages.is_dir())
        .map(|packages| packages.join(WHEEL))
        .chain([lib.clone()])
        .collect()
}

fn python_wheels() -> Vec<PathBuf> {
    let paths =
        output_of(Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]));
    let roots = paths.lines().map(Path::new).filter(|path| path.is_absolute());
    let holds_wheels = |path: &&Path| {
        path.join(WHEEL).exists()
            || path.ends_with("site-packages")
            || path.ends_with("dist-packages")
    };
    roots.filter(holds_wheels).map(|path| path.join(WHEEL)).collect()
}

fn fetched() -> Vec<PathBuf> {
    let of = |cuda: &str| Some(cache_folder()?.join("cudnn").join(cuda).join(WHEEL));
    ["cu13", "cu12"].into_iter().filter_map(of).collect()
}
