//! What is wrong with a machine, with the evidence and a fix. The doctor and the samples share it.

use std::fmt;
use std::fs::{self, File};
use std::path::Path;

use bytesize::ByteSize;
use cudnn::search::Location;
use cudnn::{Build, InstallError};
use gpu::DeviceInfo;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{machine, python};
use verify::host_memory;

/// The oldest GPU that the samples support, and that cuDNN has supported since 9.11.
const OLDEST_ARCH: u32 = 75;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Error,
    Warning,
    Note,
}

crate::spelled!(Severity { Error: "error", Warning: "warning", Note: "note" });

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// A stable name, such as `driver_missing`.
    pub code: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
    /// The one GPU that it concerns, if not all.
    pub gpu: Option<usize>,
}

impl std::error::Error for Finding {}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\nFix: {}", self.code, self.message, self.fix)
    }
}

/// How to get back a whole cuDNN for the one in `folder`.
fn reinstall(folder: &Path) -> String {
    let afresh = "Install one whole cuDNN 9 into an empty folder, for example with scripts/fetch_cudnn.sh, and pass that folder to --cudnn.";
    python::repair(folder).map_or(afresh.into(), |command| format!("Run: {command}"))
}

const NEWER: &str = "Run scripts/fetch_cudnn.sh for a newer cuDNN. The samples find it, unless --cudnn or CUDNN_PATH names another.";

/// With more room than this, a memory limit is not why a library failed. CUDA reserves the most.
const AMPLE_MEMORY: u64 = 64 << 30;

/// Whether the loader ran out of room.
fn is_unmapped(error: &impl fmt::Display) -> bool {
    let text = error.to_string().to_lowercase();
    ["failed to map segment", "cannot map zero-fill", "cannot allocate memory"]
        .iter()
        .any(|words| text.contains(words))
}

/// 13000 as 13.0.
pub fn cuda_version(version: u32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

impl Finding {
    pub fn error(code: &str, message: impl fmt::Display, fix: &str) -> Finding {
        Finding {
            code: code.into(),
            severity: Severity::Error,
            message: message.to_string(),
            fix: fix.into(),
            gpu: None,
        }
    }

    pub fn with_severity(self, severity: Severity) -> Finding {
        Finding { severity, ..self }
    }

    /// Whether it concerns a program that uses cuDNN, and not the machine or cuDNN itself.
    pub fn is_about_a_program(&self) -> bool {
        self.code.starts_with("program_")
    }

    /// Explains why the driver did not load or start, or a GPU did not open.
    pub fn of_driver(error: &gpu::Error) -> Finding {
        let serves_cuda_12 = || {
            gpu::Driver::load()
                .and_then(|driver| driver.version())
                .is_ok_and(|version| version >= 12000)
        };
        let is_starved = matches!(error, gpu::Error::Init(2)) || is_unmapped(error);
        if let Some(finding) = Finding::memory_limit(error).filter(|_| is_starved) {
            return finding;
        }
        let code = match error {
            _ if error.is_driver_absent() => {
                return Finding::driver_missing(error);
            }
            gpu::Error::MissingFunction(_) if !serves_cuda_12() => {
                return Finding::error(
                    "driver_too_old",
                    error,
                    "Install NVIDIA driver 525 or newer.",
                );
            }
            gpu::Error::Init(code) | gpu::Error::Cuda { code, .. } => *code,
            _ => 0,
        };
        let from = cudnn::mapped_libraries()
            .into_iter()
            .find(|file| file.to_string_lossy().contains("/libcuda.so"));
        let evidence = format!("{error}, from {}", from.unwrap_or("libcuda.so.1".into()).display());
        let (code, cause, fix) = match code {
            34 => (
                "driver_stub",
                "the toolkit's stub library was loaded in place of the driver",
                "Take the stubs folder out of LD_LIBRARY_PATH: it is only for linking.",
            ),
            2 | 46 => (
                "gpu_busy",
                "other processes hold the GPU's memory, or hold it in exclusive mode",
                "Find them with nvidia-smi, and wait for them or choose another GPU with --device.",
            ),
            802 => (
                "fabric_manager",
                "the NVSwitch fabric is not ready",
                "Start the fabric manager of the driver's version: systemctl start nvidia-fabricmanager.",
            ),
            803 | 804 => (
                "driver_mismatch",
                "the driver's library and its kernel module do not match",
                "Reboot if the driver was upgraded. In a container, take the compat folder off the loader's path.",
            ),
            _ => match Finding::no_permission(Path::new("/dev"), |node| {
                File::options().read(true).write(true).open(node).map(drop)
            }) {
                Some(finding) => return finding,
                None if code == 100 || code == 101 => return Finding::no_device(&evidence),
                None => (
                    "driver_error",
                    "the driver does not work",
                    "Read the NVRM lines of dmesg, and reinstall the driver or reboot.",
                ),
            },
        };
        Finding::error(code, format!("{cause} ({evidence})"), fix)
    }

    fn driver_missing(error: &gpu::Error) -> Finding {
        let count = machine::pci_cards().len();
        let cards = format!("{count} NVIDIA GPU{}", if count == 1 { "" } else { "s" });
        Finding::error(
            "driver_missing",
            format!("no NVIDIA driver is visible, and the PCI bus has {cards} ({error})"),
            "Install the NVIDIA driver. In a container, start it with --gpus all.",
        )
    }

    pub fn no_device(evidence: &str) -> Finding {
        let (cause, fix) = match machine::visible_devices() {
            Some(value) => (
                format!(" with CUDA_VISIBLE_DEVICES={value:?}"),
                "Unset CUDA_VISIBLE_DEVICES, or set it to indices that nvidia-smi -L lists.",
            ),
            None => (
                String::new(),
                "Check that nvidia-smi -L lists the GPU. In a container, start it with --gpus all.",
            ),
        };
        Finding::error("no_device", format!("CUDA sees no such GPU{cause} ({evidence})"), fix)
    }

    /// A finding if `open` is denied the driver's control node in `folder`, or every GPU's node.
    fn no_permission(
        folder: &Path,
        open: impl Fn(&Path) -> std::io::Result<()>,
    ) -> Option<Finding> {
        let is_denied = |name: &String| {
            open(&folder.join(name))
                .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
        };
        let names = fs::read_dir(folder)
            .ok()?
            .flatten()
            .filter_map(|node| node.file_name().into_string().ok())
            .sorted()
            .collect_vec();
        let is_gpu = |name: &&String| {
            name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok())
        };
        let shared = names
            .iter()
            .filter(|name| ["nvidiactl", "nvidia-uvm"].contains(&name.as_str()))
            .find(|name| is_denied(name));
        let gpus = names.iter().filter(is_gpu).collect_vec();
        let denied =
            shared.or(gpus.first().copied().filter(|_| gpus.iter().all(|name| is_denied(name))))?;
        Some(Finding::error(
            "no_permission",
            format!("this user may not open {}", folder.join(denied).display()),
            "Join the group that owns /dev/nvidia* (often video), and log in again.",
        ))
    }

    /// A finding if a GPU of `arch` is older than the samples support.
    pub fn gpu_too_old(name: &str, arch: u32) -> Option<Finding> {
        let message = format!(
            "{name} is sm_{arch}, older than sm_{OLDEST_ARCH}, where cuDNN's support starts since 9.11"
        );
        (arch < OLDEST_ARCH)
            .then(|| Finding::error("arch_unsupported", message, "Use a Turing or newer GPU."))
    }

    pub fn gpu_busy(gpu: &DeviceInfo, free: u64, needed: u64) -> Finding {
        let [free, total, needed] = [free, gpu.memory, needed].map(ByteSize);
        Finding::error(
            "gpu_busy",
            format!("GPU {} has {free} of {total} free, and {needed} is needed", gpu.ordinal),
            "Find the other processes with nvidia-smi, and wait for them or choose another GPU with --device.",
        )
    }

    /// A finding if a limit on memory was set, and may be the cause of `evidence`.
    pub fn memory_limit(evidence: impl fmt::Display) -> Option<Finding> {
        let room = host_memory::under_a_limit().filter(|room| room.bytes < AMPLE_MEMORY)?;
        let message = format!("{} leaves too little memory ({evidence})", room.limit);
        let fix =
            "Lift that limit. cuDNN alone maps about 2 GiB, and CUDA works only without ulimit -v.";
        Some(Finding::error("memory_limit", message, fix))
    }

    /// A finding if `folder` should hold a cuDNN, and that is gone or may not be read.
    fn out_of_reach(Location { folder, .. }: &Location) -> Option<Finding> {
        let front = folder.join("libcudnn.so.9");
        let is_denied =
            |error: std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied;
        if fs::read_dir(folder).is_err_and(is_denied) || File::open(&front).is_err_and(is_denied) {
            let message = format!("this user may not read {}", front.display());
            let fix = "Have its owner run chmod a+rX on it and the folders above it, or fetch your own with scripts/fetch_cudnn.sh.";
            return Some(Finding::error("no_permission", message, fix));
        }
        let message = match (front.exists(), front.read_link(), python::repair(folder)) {
            (false, Ok(to), _) => {
                format!("{} is a link to {}, which is gone", front.display(), to.display())
            }
            (false, _, Some(_)) => {
                format!("{} is recorded as installed, and is gone", front.display())
            }
            _ => return None,
        };
        Some(Finding::error("cudnn_incomplete", message, &reinstall(folder)))
    }

    pub fn cudnn_missing(searched: &[Location]) -> Finding {
        if let Some(finding) = searched.iter().find_map(Finding::out_of_reach) {
            return finding;
        }
        let places = searched
            .iter()
            .map(|place| format!("\n  {} ({})", place.folder.display(), place.source))
            .join("");
        let fix = match searched {
            [named] if ["--cudnn", "CUDNN_PATH"].contains(&named.source) => &format!(
                "Make {} the folder that holds libcudnn.so.9, or leave it out to search. scripts/fetch_cudnn.sh fetches cuDNN.",
                named.source
            ),
            _ => "Run scripts/fetch_cudnn.sh, or name cuDNN's folder with --cudnn or CUDNN_PATH.",
        };
        Finding::error("cudnn_missing", format!("there is no cuDNN in:{places}"), fix)
    }

    /// Explains why the cuDNN at `location` did not open.
    pub fn of_install(error: &InstallError, location: &Location) -> Finding {
        let starved = Finding::memory_limit(error).filter(|_| is_unmapped(error));
        if let Some(finding) = starved.or_else(|| Finding::out_of_reach(location)) {
            return finding;
        }
        let reinstall = &*reinstall(&location.folder);
        let (code, fix) = match error {
            InstallError::Missing(_) => {
                return Finding::cudnn_missing(std::slice::from_ref(location));
            }
            InstallError::WrongMajor(_) => {
                ("cudnn_wrong_major", "Install cuDNN 9, for example with scripts/fetch_cudnn.sh.")
            }
            InstallError::DriverTooOld { driver: driver @ 12000.., .. } => (
                "driver_too_old",
                &*format!(
                    "Upgrade the driver, or use a cuDNN that suits it: scripts/fetch_cudnn.sh --cuda {}.",
                    driver / 1000
                ),
            ),
            InstallError::DriverTooOld { .. } => {
                ("driver_too_old", "Install NVIDIA driver 525 or newer.")
            }
            InstallError::GpuTooNew { .. } => ("arch_unsupported", NEWER),
            InstallError::NoProfiles { .. } => ("cudnn_too_old", NEWER),
            InstallError::Incomplete(_) => ("cudnn_incomplete", reinstall),
            InstallError::Mixed { .. } => ("cudnn_mixed", reinstall),
            InstallError::AlreadyOpen(_) => {
                ("cudnn_mixed", "Take the other cuDNN out of LD_PRELOAD.")
            }
            InstallError::CublasLtMissing { .. } => (
                "cublaslt_missing",
                "Install cuBLAS for cuDNN's CUDA version (pip: nvidia-cublas for 13, nvidia-cublas-cu12 for 12), or run scripts/fetch_cudnn.sh.",
            ),
            InstallError::Dependency { .. } => (
                "dependency_missing",
                "Install or repair the library named. libz.so.1 comes from the package zlib1g or zlib.",
            ),
            _ if error.to_string().contains("Permission denied") => {
                ("no_permission", "Have its owner run chmod a+r on it.")
            }
            _ => ("cudnn_corrupt", reinstall),
        };
        Finding::error(code, error, fix)
    }

    /// For a child that died or hung while it loaded the cuDNN in `folder`.
    pub fn cudnn_crashed(folder: &Path, how: impl fmt::Display) -> Finding {
        let message = format!("loading the cuDNN in {} {how}", folder.display());
        let is_tight = host_memory::under_a_limit().is_some_and(|room| room.bytes < 4 << 30);
        let starved = Finding::memory_limit(&message).filter(|_| is_tight);
        starved.unwrap_or_else(|| Finding::error("cudnn_corrupt", message, &reinstall(folder)))
    }

    /// A warning if NVRTC, which knows these architectures, is older than a GPU.
    pub fn nvrtc_too_old(known: &[u32], arch: u32) -> Option<Finding> {
        let message = format!(
            "NVRTC does not know sm_{arch}, so cuDNN's run-time compiled engines may fail. The samples' own kernels are compiled for an older GPU"
        );
        let fix =
            "Upgrade NVRTC (pip: nvidia-cuda-nvrtc), or run scripts/fetch_cudnn.sh --cuda 13.";
        let finding = Finding::error("nvrtc_too_old", message, fix);
        (!known.contains(&arch)).then(|| finding.with_severity(Severity::Warning))
    }

    pub fn compiled_engines_hidden(cause: &str) -> Finding {
        let message = format!(
            "a library cannot be loaded from memory ({cause}), so cuDNN offers this device profile no run-time compiled engine"
        );
        let fix =
            "Allow executable memory files (sysctl vm.memfd_noexec=0), or plan on another machine.";
        Finding::error("compiled_engines_hidden", message, fix).with_severity(Severity::Warning)
    }

    pub fn nvrtc_missing(build: Build) -> Finding {
        let is_tight = host_memory::under_a_limit().is_some_and(|room| room.bytes < 128 << 20);
        if let Some(finding) = Finding::memory_limit("NVRTC cannot be loaded").filter(|_| is_tight)
        {
            return finding;
        }
        let major = build.cuda_major();
        let message = format!(
            "libnvrtc.so.{major} cannot be loaded, so cuDNN offers no run-time compiled engine and most fusions have no plan"
        );
        let fix = "Install NVRTC (pip: nvidia-cuda-nvrtc for CUDA 13, nvidia-cuda-nvrtc-cu12 for 12), or run scripts/fetch_cudnn.sh.";
        Finding::error("nvrtc_missing", message, fix).with_severity(Severity::Warning)
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn only_a_denied_node_that_matters_is_no_permission() {
        let dev = tempfile::tempdir().unwrap();
        for name in ["nvidiactl", "nvidia0", "nvidia1", "nvidia-modeset"] {
            File::create(dev.path().join(name)).unwrap();
        }
        let with_denied = |denied: &[&str]| {
            let open = |node: &Path| match denied.iter().any(|name| node.ends_with(name)) {
                true => Err(ErrorKind::PermissionDenied.into()),
                false => Ok(()),
            };
            Finding::no_permission(dev.path(), open)
        };
        assert!(with_denied(&["nvidiactl"]).is_some_and(
            |found| found.code == "no_permission" && found.message.ends_with("nvidiactl")
        ));
        assert!(with_denied(&["nvidia0", "nvidia1"]).is_some());
        assert_eq!(with_denied(&["nvidia0", "nvidia-modeset"]), None);
    }

    #[test]
    fn gpus_outside_cudnns_range_are_unsupported() {
        let build = r#"{"version": 91000, "cuda": 12090, "newest_arch": 120}"#;
        let place = Location { folder: "lib".into(), source: "a test" };
        let code = |arch| {
            let tested = cudnn::Needs::gpu(None, Some(arch))
                .test(serde_json::from_str(build).unwrap(), &place.folder);
            let too_new = tested.err().map(|error| Finding::of_install(&error, &place));
            too_new.or(Finding::gpu_too_old("GPU", arch)).map(|finding| finding.code)
        };
        assert_eq!([75, 90, 120, 121].map(code), [const { None }; 4]);
        assert!(
            [61, 70, 130].map(code).iter().all(|code| code.as_deref() == Some("arch_unsupported"))
        );
    }
}
