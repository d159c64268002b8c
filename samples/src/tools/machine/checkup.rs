//! The doctor's report, which the smoke test reads too.

use serde::{Deserialize, Serialize};

use super::health::Health;
use common::catalogue::Least;
use common::device::finding::{Finding, Severity};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkup {
    pub driver: Option<DriverInfo>,
    pub gpus: Vec<GpuInfo>,
    /// NVIDIA GPUs on the PCI bus, whether CUDA sees them or not.
    pub pci_cards: usize,
    pub cuda_visible_devices: Option<String>,
    /// Every cuDNN that was found.
    pub installs: Vec<InstallInfo>,
    /// What a sample would map.
    pub libraries: Vec<String>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DriverInfo {
    pub path: Option<String>,
    /// The newest CUDA that it serves: 13000 is 13.0.
    pub cuda_version: Option<u32>,
    /// Such as 580.95.05.
    pub version: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuInfo {
    pub index: usize,
    pub name: String,
    pub arch: u32,
    pub memory_bytes: u64,
    pub uuid: String,
    pub pci_address: String,
    pub exclusive: bool,
    /// What was free beside one context, if the GPU was opened.
    pub free_bytes: Option<u64>,
    pub health: Option<Health>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InstallInfo {
    pub path: String,
    /// How the search came to it.
    pub source: String,
    pub version: Option<u32>,
    pub cuda_major: Option<u32>,
    pub in_use: bool,
}

impl Checkup {
    pub fn in_use(&self) -> Option<&InstallInfo> {
        self.installs.iter().find(|install| install.in_use)
    }

    /// Whether this machine's cuDNN, with a GPU of `arch`, is enough for something.
    pub fn meets(&self, least: Least, arch: u32) -> bool {
        let version = self.in_use().and_then(|install| install.version);
        arch >= least.arch
            && version.is_none_or(|version| version >= least.cudnn.0)
            && !self.findings.iter().any(|finding| least.unless.contains(&finding.code.as_str()))
    }

    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.severity == Severity::Error)
    }
}
