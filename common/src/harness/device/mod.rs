//! Where a sample runs: on a GPU, on a device profile or on the host.

pub mod finding;
pub mod install;
pub mod search;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, thread};

use anyhow::Result;
use cudnn::{DeviceProfile, Handle, Target};
use gpu::{Driver, Gpu};

use self::finding::{Finding, Severity};
use crate::Invalid;

/// h100 and h200 were read from the cards. The others are h100 edited to published figures.
pub const PROFILES: [(&str, &str); 5] = [
    ("h100", include_str!("../../../../utils/cudnn/devices/h100.json")),
    ("h200", include_str!("../../../../utils/cudnn/devices/h200.json")),
    ("a100", include_str!("../../../../utils/cudnn/devices/a100.json")),
    ("rtx4090", include_str!("../../../../utils/cudnn/devices/rtx4090.json")),
    ("t4", include_str!("../../../../utils/cudnn/devices/t4.json")),
];

/// The value of `--device`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Device {
    Auto,
    Gpu(usize),
    /// An index into [`PROFILES`].
    Profile(usize),
    ProfileFile(PathBuf),
    Host,
}

impl FromStr for Device {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim().to_ascii_lowercase();
        match (name.as_str(), name.parse(), PROFILES.iter().position(|(known, _)| *known == name)) {
            ("auto", ..) => Ok(Device::Auto),
            ("host", ..) => Ok(Device::Host),
            (_, Ok(ordinal), _) => Ok(Device::Gpu(ordinal)),
            (.., Some(index)) => Ok(Device::Profile(index)),
            _ if Path::new(text).exists() => Ok(Device::ProfileFile(text.into())),
            _ => Err(Invalid(format!(
                "expected auto, a GPU's index, host, {}, or the path of a profile that exists",
                PROFILES.map(|(name, _)| name).join(", ")
            ))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Auto => f.write_str("auto"),
            Device::Gpu(ordinal) => ordinal.fmt(f),
            Device::Profile(index) => f.write_str(PROFILES[*index].0),
            Device::ProfileFile(path) => path.display().fmt(f),
            Device::Host => f.write_str("host"),
        }
    }
}

/// An opened device.
pub struct Place {
    /// Never [`Device::Auto`].
    pub device: Device,
    /// `None` on the host.
    pub target: Option<Target>,
    /// Why `auto` chose it, if it is no GPU.
    pub why: Option<&'static str>,
    /// Installs that were passed over, and what this one lacks.
    pub findings: Vec<Finding>,
}

/// Opens `device`. A machine that cannot serve it gives a [`Finding`].
pub fn open(device: &Device, cudnn: Option<&Path>) -> Result<Place> {
    let host = |why, findings| Ok(Place { device: Device::Host, target: None, why, findings });
    match device {
        Device::Host => host(None, Vec::new()),
        Device::Auto if has_gpu_or_driver() => open(&Device::Gpu(0), cudnn),
        Device::Auto => match install::choose(cudnn, None).location {
            Ok(location) => {
                // A folder that the search found need not be searched for again.
                let found = search::named(cudnn).map_or(Some(&*location.folder), |_| cudnn);
                let place = open(&Device::Profile(0), found)?;
                Ok(Place { why: Some("there is no NVIDIA driver"), ..place })
            }
            Err(finding) => {
                let found_something =
                    Some(finding).filter(|finding| finding.code != "cudnn_missing");
                let notes = found_something.map(|finding| finding.with_severity(Severity::Note));
                host(Some("there is no NVIDIA driver and no cuDNN 9"), notes.into_iter().collect())
            }
        },
        Device::Gpu(ordinal) => open_gpu(*ordinal, cudnn).map_err(|finding| {
            let can_plan =
                install::choose(cudnn, None).location.is_ok_and(|it| install::loads(&it));
            with_way_out(finding, if can_plan { "h100" } else { "host" })
        }),
        Device::Profile(index) => open_profile(device, cudnn, PROFILES[*index].1),
        Device::ProfileFile(path) => open_profile(device, cudnn, &files::read_text(path)?),
    }
}

fn with_way_out(finding: Finding, device: &str) -> anyhow::Error {
    Finding { fix: format!("{} Until then, --device {device} works.", finding.fix), ..finding }
        .into()
}

fn open_profile(device: &Device, flag: Option<&Path>, json: &str) -> Result<Place> {
    let install::Choice { location, passed_over } = install::choose(flag, None);
    let cudnn = location
        .and_then(|found| install::open(&found))
        .map_err(|finding| with_way_out(finding, "host"))?;
    let profile = DeviceProfile::from_json(cudnn, json)
        .map_err(|error| Invalid(format!("--device {device}: {error}")))?;
    Ok(place(device.clone(), profile.into(), passed_over))
}

fn open_context(driver: Driver, ordinal: usize) -> Result<Gpu, Finding> {
    let driver_fault = |error: gpu::Error| Finding::of_driver(&error);
    let count = driver.devices().map_err(driver_fault)?.len();
    if ordinal >= count {
        return Err(Finding::no_device(&format!("it counts {count}, and --device is {ordinal}")));
    }
    let gpu = driver.open(ordinal).map_err(driver_fault)?;
    gpu.release_stack().and_then(|()| gpu.make_current()).map_err(driver_fault)?;
    Ok(gpu)
}

pub fn open_gpu(ordinal: usize, flag: Option<&Path>) -> Result<Place, Finding> {
    let driver = Driver::load().map_err(|error| Finding::of_driver(&error))?;
    let version = driver.version().ok();
    // Making a context and searching for cuDNN each take a good part of a second, so they overlap.
    let (gpu, install::Choice { location, passed_over }) = thread::scope(|scope| {
        let search = scope.spawn(|| install::choose(flag, version));
        let gpu = open_context(driver, ordinal);
        (gpu, search.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let too_old = |build, folder: &Path| Finding::driver_too_old(version?, build, folder);
    // A driver that is too old explains whatever else it does wrong.
    let gpu = gpu.map_err(|fault| match &location {
        Ok(found) => {
            let build = install::identify(found).ok();
            build.and_then(|build| too_old(build, &found.folder)).unwrap_or(fault)
        }
        Err(finding) if finding.code == "driver_too_old" => finding.clone(),
        Err(_) => fault,
    })?;
    // Loading starts CUDA on this thread's current GPU. On any other thread that would be GPU 0.
    // And compute-sanitizer crashes at exit if cuDNN loads while the driver starts.
    let cudnn = install::open(&location?)?;
    too_old(cudnn.build(), cudnn.folder()).map_or(Ok(()), Err)?;
    let info = gpu.info();
    Finding::arch_unsupported(&info.name, info.arch, cudnn.build().newest_arch)
        .map_or(Ok(()), Err)?;
    let handle = Handle::new(cudnn, &gpu).map_err(|error| match gpu.free_memory() {
        Ok(free) if free < super::bench::RESERVE => {
            Finding::gpu_busy(info, free, super::bench::RESERVE)
        }
        _ => Finding::error(
            "cudnn_init_failed",
            error,
            "Run again with CUDNN_LOGLEVEL_DBG=1 for cuDNN's own account.",
        ),
    })?;
    Ok(place(Device::Gpu(ordinal), handle.into(), passed_over))
}

fn place(device: Device, target: Target, passed_over: Vec<Finding>) -> Place {
    let passed_over = passed_over.into_iter().map(|finding| Finding {
        message: format!("passed over an install: {}", finding.message),
        ..finding.with_severity(Severity::Note)
    });
    let no_nvrtc =
        target.cudnn().nvrtc().is_none().then(|| Finding::nvrtc_missing(target.cudnn().build()));
    Place {
        device,
        target: Some(target),
        why: None,
        findings: passed_over.chain(no_nvrtc).collect(),
    }
}

/// Whether `auto` means a GPU here, working or not.
pub fn has_gpu_or_driver() -> bool {
    !Driver::load().is_err_and(|error| driver_is_absent(&error)) || !pci_cards().is_empty()
}

/// Whether the loader found no `libcuda.so.1` at all, as opposed to a broken one.
fn driver_is_absent(error: &gpu::Error) -> bool {
    matches!(error, gpu::Error::Load { detail, .. } if detail.starts_with("libcuda.so.1: cannot open"))
}

/// The PCI addresses of NVIDIA's GPUs, which the kernel lists with or without a driver.
pub fn pci_cards() -> Vec<String> {
    let is_gpu = |device: &fs::DirEntry| {
        let read = |name: &str| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    };
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    devices.filter(is_gpu).map(|device| device.file_name().to_string_lossy().into_owned()).collect()
}

/// `CUDA_VISIBLE_DEVICES`, if it is set. Empty hides every GPU.
pub fn visible_devices() -> Option<String> {
    std::env::var_os("CUDA_VISIBLE_DEVICES").map(|value| value.to_string_lossy().into_owned())
}
