//! Loading every library of one install, and none of any other.

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cudnn_sys::{Api, cudnnStatus_t};

use super::command::output_of;
use super::error::InstallError;
use super::shared_object::{self, mapped_libraries};
use crate::embedded::Embedded;
use crate::{Build, Status, Version};

const FRONT: &str = "libcudnn.so.9";

/// A cold network file system can take this long to read cuDNN.
const PROBE_LIMIT: Duration = Duration::from_secs(60);

/// Sub-libraries after `graph`, in loading order, each with the first version that has it.
const PARTS: [(&str, u32); 8] = [
    ("ops", 90000),
    ("cnn", 90000),
    ("adv", 90000),
    ("heuristic", 90000),
    ("engines_precompiled", 90000),
    ("engines_runtime_compiled", 90000),
    ("engines_tensor_ir", 92100),
    ("ext", 92200),
];

/// Where wheels and toolkits keep cuBLASLt and NVRTC, given cuDNN's library folder.
pub fn companion_folders(folder: &Path) -> Vec<PathBuf> {
    let places = [".", "../../cu13/lib", "../../cublas/lib", "../../cuda_nvrtc/lib"];
    places.map(|relative| folder.join(relative)).into()
}

pub(crate) struct Loaded {
    pub api: Api,
    pub build: Build,
    pub nvrtc: Option<PathBuf>,
}

fn part(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("libcudnn_{name}.so.9"))
}

/// Opens one cuDNN library and looks up whichever of our functions it has.
pub(crate) fn open_api(file: &Path) -> Result<ManuallyDrop<Api>, InstallError> {
    let library = ManuallyDrop::into_inner(shared_object::open_part(file)?);
    // SAFETY: the bindings were generated from cuDNN 9's headers, whose ABI is stable.
    let api = unsafe { Api::from_library(library) };
    let corrupt = |error: libloading::Error| InstallError::Corrupt {
        file: file.to_owned(),
        detail: error.to_string(),
    };
    api.map(ManuallyDrop::new).map_err(corrupt)
}

/// The path of `graph`, which knows the version and needs no other part.
fn graph_file(folder: &Path) -> Result<PathBuf, InstallError> {
    if !folder.join(FRONT).exists() {
        let other_major = [7, 8, 10].map(|major| folder.join(format!("libcudnn.so.{major}")));
        return Err(match other_major.into_iter().find(|file| file.exists()) {
            _ if part(folder, "graph").exists() => InstallError::Incomplete(folder.join(FRONT)),
            Some(file) => InstallError::WrongMajor(file),
            None => InstallError::Missing(folder.to_owned()),
        });
    }
    Ok(part(folder, "graph"))
}

/// Like [`identify`], in a child process.
pub(crate) fn probe(folder: &Path) -> Result<Build, InstallError> {
    let file = graph_file(folder)?;
    shared_object::check(&file)?;
    let answer = Embedded::identify()
        .and_then(|program| output_of(Command::new(&program.path).arg(&file), PROBE_LIMIT))
        .map_err(|cause| InstallError::Unidentified {
            file: file.clone(),
            detail: cause.to_string(),
        })?;
    let answer = answer.lines().last().unwrap_or_default();
    match answer.split(' ').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
        Ok(&[version, cuda, newest]) => Ok(build([version, cuda, newest])),
        _ => Err(shared_object::blame(&file, answer.to_owned())),
    }
}

fn build([version, cuda, newest]: [u32; 3]) -> Build {
    Build { version: Version(version), cuda, newest_arch: newest / 10 }
}

/// Loads `graph` alone, and asks it.
fn identify(folder: &Path) -> Result<Build, InstallError> {
    let file = graph_file(folder)?;
    refuse_foreign_mappings(folder)?;
    let graph = open_api(&file)?;
    let (Ok(version), Ok(cuda), Ok(newest)) =
        (&graph.cudnnGetVersion, &graph.cudnnGetCudartVersion, &graph.cudnnGetMaxDeviceVersion)
    else {
        return Err(InstallError::Corrupt { file, detail: "it has no cudnnGetVersion".into() });
    };
    // SAFETY: the three take no arguments and return constants.
    Ok(build(unsafe { [version(), cuda(), newest()] }.map(|number| number as u32)))
}

/// cuDNN opens its parts by name, and so would take them from any install on the loader's path.
/// Opening each by absolute path first leaves it nothing to look for.
pub(crate) fn load(
    folder: &Path,
    elsewhere: &dyn Fn() -> Vec<PathBuf>,
) -> Result<Loaded, InstallError> {
    let build = identify(folder)?;
    for name in parts(build) {
        let file = part(folder, name);
        let api = open_api(&file)?;
        let check = match name {
            "ops" => &api.cudnnOpsVersionCheck,
            "cnn" => &api.cudnnCnnVersionCheck,
            "adv" => &api.cudnnAdvVersionCheck,
            _ => continue,
        };
        // SAFETY: a version check takes no arguments.
        let status = check.as_ref().map_or(cudnnStatus_t(0), |check| unsafe { check() });
        if status.0 != 0 {
            let (status, version) = (Status(status.0), build.version);
            let detail = format!("its version check gives {status} beside graph {version}");
            return Err(InstallError::Mixed { file, detail });
        }
    }

    let [name, nvrtc] = companions(build);
    open_companion(&name, folder, elsewhere)
        .map_err(|detail| InstallError::CublasLtMissing { name, detail })?;
    let nvrtc = open_companion(&nvrtc, folder, elsewhere)
        .ok()
        .filter(|nvrtc| gpu::Nvrtc::open(nvrtc).is_ok());

    let api = ManuallyDrop::into_inner(open_api(&folder.join(FRONT))?);
    Ok(Loaded { api, build, nvrtc })
}

/// The part of [`load`] that does not start CUDA. It stops at the first fault, which `load` will report.
pub(crate) fn map(folder: &Path) -> Option<()> {
    let build = identify(folder).ok()?;
    parts(build).try_for_each(|name| open_api(&part(folder, name)).ok().map(drop))?;
    let open = |name: &String| open_companion(name, folder, &Vec::new).ok().map(drop);
    companions(build).iter().try_for_each(open)
}

fn parts(build: Build) -> impl Iterator<Item = &'static str> {
    PARTS.into_iter().filter(move |(_, since)| build.version.0 >= *since).map(|(name, _)| name)
}

fn companions(build: Build) -> [String; 2] {
    ["cublasLt", "nvrtc"].map(|name| format!("lib{name}.so.{}", build.cuda_major()))
}

/// Opens a library beside cuDNN, else on the loader's path, else `elsewhere`.
fn open_companion(
    name: &str,
    folder: &Path,
    elsewhere: &dyn Fn() -> Vec<PathBuf>,
) -> Result<PathBuf, String> {
    let open_in = |folders: Vec<PathBuf>| {
        let file = folders.iter().find_map(|folder| folder.join(name).canonicalize().ok())?;
        let whole = shared_object::check(&file).map_err(|error| error.to_string());
        Some(whole.and_then(|()| shared_object::open(&file)).map(|_| file))
    };
    open_in(companion_folders(folder)).unwrap_or_else(|| {
        let by_name = shared_object::open(name.as_ref()).map(|_| PathBuf::from(name));
        by_name.or_else(|detail| open_in(elsewhere()).unwrap_or(Err(detail)))
    })
}

/// The folder of the cuDNN that this process has mapped, if it has: because the program links it, or
/// because a framework has loaded it.
pub fn mapped_folder() -> Option<PathBuf> {
    let files = mapped_libraries();
    let named = |start: &str| {
        files.iter().find(|file| {
            file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start))
        })
    };
    // The front library loads the others only when it is first called.
    named("libcudnn_graph.").or_else(|| named(FRONT))?.parent().map(Path::to_owned)
}

/// The loader reuses a library that is already mapped under the same name, whatever its folder.
fn refuse_foreign_mappings(folder: &Path) -> Result<(), InstallError> {
    let holds = |mapped: &PathBuf, file: PathBuf| {
        file.canonicalize().is_ok_and(|file| file.parent() == Some(mapped))
    };
    match mapped_folder() {
        Some(mapped)
            if !holds(&mapped, part(folder, "graph")) && !holds(&mapped, folder.join(FRONT)) =>
        {
            Err(InstallError::AlreadyOpen(mapped))
        }
        _ => Ok(()),
    }
}
