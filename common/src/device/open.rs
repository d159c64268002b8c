//! Opening the device that `--device` names.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, thread};

use anyhow::Result;
use cudnn::{BundledProfile, Cudnn, DeviceProfile, Handle, Needs, Target};
use gpu::{Driver, Gpu, Nvrtc};
use itertools::Itertools;
use verify::memory::RESERVE;

use super::finding::{Finding, Severity};
use super::install::{self, Choice};
use super::machine::has_gpu_or_driver;
use crate::Invalid;

/// The value of `--device`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Device {
    Auto,
    Gpu(usize),
    Profile(&'static BundledProfile),
    ProfileFile(PathBuf),
    Host,
}

impl FromStr for Device {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = text.trim().to_ascii_lowercase();
        let bundled = DeviceProfile::BUNDLED.iter().find(|profile| profile.name == name);
        match (name.as_str(), name.parse(), bundled) {
            ("auto", ..) => Ok(Device::Auto),
            ("host" | "cpu", ..) => Ok(Device::Host),
            (_, Ok(ordinal), _) => Ok(Device::Gpu(ordinal)),
            (.., Some(profile)) => Ok(Device::Profile(profile)),
            _ if Path::new(text).exists() => Ok(Device::ProfileFile(text.into())),
            _ => Err(Invalid(format!(
                "expected auto, a GPU's index, host, {}, or the path of a device profile that exists",
                DeviceProfile::BUNDLED.iter().map(|profile| profile.name).join(", ")
            ))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Auto => f.write_str("auto"),
            Device::Gpu(ordinal) => ordinal.fmt(f),
            Device::Profile(profile) => f.write_str(profile.name),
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
    let h100 = &DeviceProfile::BUNDLED[0];
    let choose = |arch| install::choose(cudnn, Needs::profile(arch));
    match device {
        Device::Host => host(None, Vec::new()),
        Device::Auto if has_gpu_or_driver() => open(&Device::Gpu(0), cudnn),
        Device::Auto => match choose(Some(h100.arch)) {
            Choice { location: Err(finding), .. } if install::named(cudnn).is_none() => {
                let found_something =
                    Some(finding).filter(|finding| finding.code != "cudnn_missing");
                let notes = found_something.map(|finding| finding.with_severity(Severity::Note));
                let why = "there is no NVIDIA driver, and no cuDNN that plans without one";
                host(Some(why), notes.into_iter().collect())
            }
            choice => {
                let place = open_profile(&Device::Profile(h100), choice, h100.json)?;
                Ok(Place { why: Some("there is no NVIDIA driver"), ..place })
            }
        },
        Device::Gpu(ordinal) => open_gpu(*ordinal, cudnn).map_err(|finding| {
            let can_plan = choose(None).location.is_ok_and(|found| install::loads(&found));
            with_way_out(finding, if can_plan { "h100" } else { "host" })
        }),
        Device::Profile(profile) => open_profile(device, choose(Some(profile.arch)), profile.json),
        Device::ProfileFile(path) => open_profile(device, choose(None), &files::read_text(path)?),
    }
}

/// Like [`open`], for a tool that has nothing to do on the host, and so must not advise it.
pub fn open_target(device: &Device, cudnn: Option<&Path>) -> Result<Target> {
    let place = open(device, cudnn).map_err(|error| match error.downcast::<Finding>() {
        Ok(finding) => Finding { fix: finding.fix.replace(&way_out("host"), ""), ..finding }.into(),
        Err(error) => error,
    })?;
    let no_cudnn = || {
        let finding = install::choose(cudnn, Needs::profile(None)).location.err();
        finding.unwrap_or_else(|| Finding::cudnn_missing(&[]))
    };
    Ok(place.target.ok_or_else(no_cudnn)?)
}

fn way_out(device: &str) -> String {
    format!("\nUntil then, --device {device} works.")
}

fn with_way_out(finding: Finding, device: &str) -> anyhow::Error {
    Finding { fix: finding.fix + &way_out(device), ..finding }.into()
}

fn open_profile(
    device: &Device,
    Choice { location, passed_over }: Choice,
    json: &str,
) -> Result<Place> {
    let cudnn = location
        .and_then(|found| install::open(&found))
        .map_err(|finding| with_way_out(finding, "host"))?;
    let profile = DeviceProfile::from_json(cudnn, json)
        .map_err(|error| Invalid(format!("--device {device}: {error}")))?;
    let hidden = profile.why_no_compiled_engines().map(Finding::compiled_engines_hidden);
    let mut place = place(device.clone(), profile.into(), passed_over);
    place.findings.extend(hidden);
    Ok(place)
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
    // This starts the driver, and compute-sanitizer crashes at exit if cuDNN loads meanwhile.
    // A driver that is too old explains whatever else it does wrong, so the search goes on anyway.
    let arch = driver.devices().ok().and_then(|gpus| Some(gpus.get(ordinal)?.arch));
    let needs = Needs::gpu(driver.version().ok(), arch);
    // Making a context and reading cuDNN each take a good part of a second, so they overlap.
    let (gpu, Choice { location, passed_over }) = thread::scope(|scope| {
        let search = scope.spawn(|| {
            let choice = install::choose(flag, needs);
            if let (Ok(location), Some(_)) = (&choice.location, arch) {
                Cudnn::preload(&location.folder);
            }
            choice
        });
        let gpu = open_context(driver, ordinal);
        (gpu, search.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let gpu = gpu.map_err(|fault| match &location {
        Err(finding) if finding.code == "driver_too_old" => finding.clone(),
        _ => fault,
    })?;
    // Opening starts CUDA on this thread's current GPU. On any other thread that would be GPU 0.
    let cudnn = install::open(&location?)?;
    let info = gpu.info();
    Finding::gpu_too_old(&info.name, info.arch).map_or(Ok(()), Err)?;
    let handle = Handle::new(cudnn, &gpu).map_err(|error| match gpu.free_memory() {
        Ok(free) if free < RESERVE => Finding::gpu_busy(info, free, RESERVE),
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
    let no_nvrtc = match target.cudnn().nvrtc() {
        Some(nvrtc) => {
            let known = Nvrtc::open(nvrtc).and_then(|nvrtc| nvrtc.archs());
            known.ok().and_then(|known| Finding::nvrtc_too_old(&known, target.arch()))
        }
        None => Some(Finding::nvrtc_missing(target.cudnn().build())),
    };
    Place {
        device,
        target: Some(target),
        why: None,
        findings: passed_over.chain(no_nvrtc).collect(),
    }
}
