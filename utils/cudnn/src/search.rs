//! Where cuDNN may be installed, in the order that is searched. [`crate::Cudnn::find`] uses it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use etcetera::BaseStrategy;
use itertools::Itertools;

use crate::install::{self, output_of};

/// The [`Location::source`] of a cuDNN that was fetched for the samples, and is no other program's.
pub const FETCHED: &str = "fetch_cudnn.sh";

const WHEEL: &str = "nvidia/cudnn/lib";
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// A folder, and how the search came to it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    /// Where cuDNN's libraries would be.
    pub folder: PathBuf,
    /// Such as "LD_LIBRARY_PATH".
    pub source: &'static str,
}

impl Location {
    /// The library folder that a user means by `path`: itself, its parent's or an environment's.
    pub fn given(path: &Path, source: &'static str) -> Location {
        let root = path.parent().filter(|_| path.is_file()).unwrap_or(path);
        let root = if root.as_os_str().is_empty() { Path::new(".") } else { root };
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let inside = ["lib64", &multiarch, WHEEL, "cudnn/lib"].map(|relative| root.join(relative));
        let folders = [root.to_owned()].into_iter().chain(environment(root)).chain(inside);
        let found = folders.map(|folder| Location { folder, source }).find(Location::has_cudnn);
        // An environment's metadata may yet tell what became of its cuDNN.
        let wheel = || environment(root).into_iter().find(|folder| folder.ends_with(WHEEL));
        found.unwrap_or_else(|| Location { folder: wheel().unwrap_or(root.to_owned()), source })
    }

    /// What `CUDNN_PATH` names. It is final: where it is set, nothing else is searched.
    pub fn from_variable() -> Option<Location> {
        Some(Location::given(variable("CUDNN_PATH")?.as_ref(), "CUDNN_PATH"))
    }

    /// Whether it holds any cuDNN library, whole or not.
    pub fn has_cudnn(&self) -> bool {
        entries(&self.folder).iter().filter_map(|file| file.file_name()?.to_str()).any(|name| {
            name.starts_with("libcudnn")
                && name.contains(".so.")
                && !name.starts_with("libcudnn_ext")
        })
    }
}

/// Where fetched libraries, the plan cache and compiled kernels are kept.
pub fn cache_folder() -> Option<PathBuf> {
    Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("cudnn-samples"))
}

/// Where our own compiled kernels are kept, for every program that compiles them.
pub fn kernel_folder() -> Option<PathBuf> {
    Some(cache_folder()?.join("kernels"))
}

/// Every folder to search. It is lazy, because asking Python takes a while.
pub fn folders() -> impl Iterator<Item = Location> {
    type List = fn() -> Vec<PathBuf>;
    let sources: [(&str, List); 8] = [
        ("LD_LIBRARY_PATH", library_path),
        ("this program's environment", own_environment),
        ("the loader's cache", || system_folders("libcudnn")),
        ("the active venv", || active("VIRTUAL_ENV")),
        ("the active conda environment", || active("CONDA_PREFIX")),
        ("python3's packages", python_wheels),
        ("the .venv here", || environment(".venv".as_ref())),
        (FETCHED, fetched),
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
        .flat_map(|location| install::companion_folders(&location.folder))
        .chain(toolkits().map(|toolkit| toolkit.join("lib64")))
        .collect()
}

/// The folders in which cuDNN looks for a CUDA toolkit.
pub fn toolkits() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].into_iter().filter_map(std::env::var_os);
    let installed =
        ["/usr/local", "/opt"].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let installed =
        installed.filter(|entry| entry.file_name().to_string_lossy().starts_with("cuda"));
    named
        .filter(|root| !root.is_empty())
        .map(PathBuf::from)
        .chain(installed.map(|entry| entry.path()))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<OsString> {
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

/// The folders of `LD_LIBRARY_PATH`.
pub fn library_path() -> Vec<PathBuf> {
    let folders = variable("LD_LIBRARY_PATH").map(|path| env::split_paths(&path).collect_vec());
    folders.into_iter().flatten().filter(|folder| !folder.as_os_str().is_empty()).collect()
}

/// The folders in which the loader's cache has a library with this in its name, and then its own.
pub fn system_folders(name: &str) -> Vec<PathBuf> {
    let listing =
        output_of(Command::new("/sbin/ldconfig").arg("-p"), TIME_LIMIT).unwrap_or_default();
    let files = listing
        .lines()
        .filter(|line| line.contains(name))
        .filter_map(|line| line.split_once("=> "));
    let cached = files.filter_map(|(_, file)| Some(Path::new(file).parent()?.to_owned()));
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    cached.chain([multiarch.into(), "/usr/lib64".into()]).unique().collect()
}

/// pip puts the programs in an environment's `bin`, from where they can be run without activating it.
fn own_environment() -> Vec<PathBuf> {
    let prefix =
        env::current_exe().ok().and_then(|program| Some(program.ancestors().nth(2)?.to_owned()));
    let places = prefix.into_iter().flat_map(|prefix| environment(&prefix));
    places.filter(|place| place.ends_with(WHEEL)).collect()
}

fn active(name: &str) -> Vec<PathBuf> {
    variable(name).map_or(Vec::new(), |prefix| environment(prefix.as_ref()))
}

/// The places in a venv or a conda environment.
fn environment(prefix: &Path) -> Vec<PathBuf> {
    let lib = prefix.join("lib");
    let pythons = [entries(&lib), entries(&prefix.join("lib64"))].concat();
    let packages = pythons.into_iter().map(|python| python.join("site-packages"));
    packages
        .filter(|packages| packages.is_dir())
        .map(|packages| packages.join(WHEEL))
        .chain(lib.is_dir().then(|| lib.clone()))
        .collect()
}

fn python_wheels() -> Vec<PathBuf> {
    let script = "import sys; print(*sys.path, sep='\\n')";
    let paths =
        output_of(Command::new("python3").args(["-c", script]), TIME_LIMIT).unwrap_or_default();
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
