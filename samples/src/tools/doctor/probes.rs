//! The questions that load a library. Each is answered by a child process, which may die of it.

use std::ffi::OsStr;
use std::path::Path;

use common::device::finding::Finding;
use common::device::install::{self, Gpus};
use common::device::open::{self, Place};
use common::report::json::cuda_libraries;
use cudnn::search::Location;
use cudnn::{
    Conv, DataType, DeviceProfile, Graph, Heuristic, Layout, PlanFilter, Target, TensorSpec,
};
use serde::{Deserialize, Serialize};
use tools::machine::checkup::{DriverInfo, GpuInfo};
use tools::machine::health::Monitor;

const DRIVER: &str = "CUDNN_SAMPLES_PROBE_DRIVER";
const LOAD: &str = "CUDNN_SAMPLES_PROBE_LOAD";
const PLAN: &str = "CUDNN_SAMPLES_PROBE_PLAN";
const GPU: &str = "CUDNN_SAMPLES_PROBE_GPU";

/// What the smoke test needs free, besides one context.
const NEEDED_MEMORY: u64 = 512 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct DriverAnswer {
    pub info: Option<DriverInfo>,
    pub gpus: Vec<GpuInfo>,
    pub finding: Option<Finding>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub libraries: Vec<String>,
    pub findings: Vec<Finding>,
    /// A GPU's device profile.
    pub profile: Option<String>,
    pub free_bytes: Option<u64>,
}

/// In a child, answers the parent's question and exits.
pub fn answer_parent() {
    common::child::die_with_parent();
    install::answer(DRIVER, |_| look_at_driver());
    install::answer(LOAD, |folder| with_libraries(look_at_cudnn(folder, false)));
    install::answer(PLAN, |folder| with_libraries(look_at_cudnn(folder, true)));
    install::answer(GPU, |subject| {
        let subject = Path::new(subject);
        let index = subject.file_name().and_then(|index| index.to_str()?.parse().ok());
        with_libraries(look_at_gpu(index.unwrap_or_default(), subject.parent().unwrap_or(subject)))
    });
}

pub fn driver() -> DriverAnswer {
    install::ask_child(DRIVER, "".as_ref(), Gpus::Visible).unwrap_or_else(|how| {
        let finding = Finding::error(
            "driver_error",
            format!("starting the driver {how}"),
            "Read the NVRM lines of dmesg, and reinstall the driver or reboot.",
        );
        DriverAnswer { finding: Some(finding), ..DriverAnswer::default() }
    })
}

/// Loads an install. With `plan`, also asks it for a plan, which calls the driver if there is one.
pub fn cudnn(location: &Location, plan: bool) -> Answer {
    let (question, gpus) = if plan { (PLAN, Gpus::Visible) } else { (LOAD, Gpus::Hidden) };
    let answer = install::ask_child(question, location.folder.as_os_str(), gpus);
    answer.unwrap_or_else(|how| Answer {
        findings: vec![Finding::cudnn_crashed(&location.folder, how)],
        ..Answer::default()
    })
}

pub fn gpu(index: usize, location: &Location) -> Answer {
    let subject = location.folder.join(index.to_string());
    let mut answer =
        install::ask_child(GPU, subject.as_ref(), Gpus::Visible).unwrap_or_else(|how| {
            let finding = Finding::error(
                "gpu_error",
                format!("opening GPU {index} {how}"),
                "Look for Xid lines in dmesg.",
            );
            Answer { findings: vec![finding], ..Answer::default() }
        });
    answer.findings.iter_mut().for_each(|finding| finding.gpu = Some(index));
    answer
}

fn with_libraries(answer: Result<Answer, Finding>) -> Answer {
    let answer =
        answer.unwrap_or_else(|finding| Answer { findings: vec![finding], ..Answer::default() });
    Answer { libraries: cuda_libraries(), ..answer }
}

fn look_at_driver() -> DriverAnswer {
    let (driver, monitor) = (gpu::Driver::load(), Monitor::open());
    let info = driver.as_ref().ok().map(|driver| {
        let path = cuda_libraries().pop();
        // The library's real name ends in the driver's version, except under WSL2, where it is 1.1.
        let from_name = || {
            let (_, version) = path.as_ref()?.rsplit_once(".so.")?;
            (version.find('.') == Some(3)).then(|| version.to_owned())
        };
        let version = monitor.as_ref().and_then(Monitor::driver_version).or_else(from_name);
        DriverInfo { path, cuda_version: driver.version().ok(), version }
    });
    let describe =
        |gpu::DeviceInfo { ordinal, name, arch, memory, uuid, pci_address, exclusive, .. }| {
            let health = monitor.as_ref().and_then(|monitor| monitor.read(&uuid, &pci_address));
            GpuInfo {
                index: ordinal,
                name,
                arch,
                memory_bytes: memory,
                uuid,
                pci_address,
                exclusive,
                free_bytes: None,
                health,
            }
        };
    match driver.and_then(|driver| driver.devices()) {
        Ok(gpus) if gpus.is_empty() => DriverAnswer {
            info,
            gpus: Vec::new(),
            finding: Some(Finding::no_device("it counts 0")),
        },
        Ok(gpus) => {
            DriverAnswer { info, gpus: gpus.into_iter().map(describe).collect(), finding: None }
        }
        Err(error) => {
            DriverAnswer { info, gpus: Vec::new(), finding: Some(Finding::of_driver(&error)) }
        }
    }
}

fn look_at_cudnn(folder: &OsStr, plan: bool) -> Result<Answer, Finding> {
    let cudnn = install::open(&Location { folder: folder.into(), source: "the search" })?;
    if plan {
        // Only newer versions can plan for a device profile. The GPU's own probe plans on the others.
        DeviceProfile::bundled(cudnn, "h100")
            .map_or(Ok(()), |profile| require_plan(&profile.into()))?;
    }
    let no_nvrtc = cudnn.nvrtc().is_none().then(|| Finding::nvrtc_missing(cudnn.build()));
    Ok(Answer { findings: no_nvrtc.into_iter().collect(), ..Answer::default() })
}

fn look_at_gpu(index: usize, folder: &Path) -> Result<Answer, Finding> {
    let Place { target, mut findings, .. } = open::open_gpu(index, Some(folder))?;
    let Some(Target::Gpu(handle)) = target else { return Ok(Answer::default()) };
    // The install's own probe tells of the rest.
    findings.retain(|finding| finding.code == "nvrtc_too_old");
    require_plan(&handle.clone().into())?;
    let free = handle.gpu().free_memory().map_err(|error| Finding::of_driver(&error))?;
    let busy =
        (free < NEEDED_MEMORY).then(|| Finding::gpu_busy(handle.gpu().info(), free, NEEDED_MEMORY));
    let profile = DeviceProfile::of(&handle).ok().map(|profile| profile.to_json());
    Ok(Answer {
        findings: findings.into_iter().chain(busy).collect(),
        profile,
        free_bytes: Some(free),
        ..Answer::default()
    })
}

/// A whole install has plans for a plain convolution. One with a foreign part may offer none.
fn require_plan(target: &Target) -> Result<(), Finding> {
    let plan = || {
        let named = |name, dims: [u64; 4]| {
            (name, TensorSpec::new(DataType::F32, &dims, Layout::ChannelsLast))
        };
        let (x, w) = (named("x", [1, 8, 8, 8]), named("w", [8, 8, 3, 3]));
        let graph = Graph::function("y", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, Conv::new(2)));
        let configs = graph.build(target)?.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
        anyhow::ensure!(
            !PlanFilter::new()
                .without_compiling_for_profiles()
                .build_first(&configs)
                .plans()
                .is_empty(),
            "it has no plan"
        );
        Ok(())
    };
    plan().map_err(|error: anyhow::Error| {
        let message =
            format!("{:?} loads, but cannot plan a plain convolution: {error}", target.cudnn());
        Finding::error(
            "cudnn_mixed",
            message,
            "Install one whole cuDNN 9 into an empty folder, and pass that folder to --cudnn.",
        )
    })
}
