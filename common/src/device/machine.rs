//! What can be learnt of a machine without starting its driver.

use std::fs;
use std::time::SystemTime;

use gpu::Driver;
use serde::Serialize;

/// Where and when a report was made, and by which version of the samples.
#[derive(Debug, Clone, Serialize)]
pub struct Stamp {
    pub host: String,
    /// In UTC.
    pub time: String,
    pub version: &'static str,
}

impl Stamp {
    /// Under Slurm the host is the node's name, which is what `scontrol` takes.
    pub fn now() -> Stamp {
        let node = std::env::var("SLURMD_NODENAME").ok().filter(|name| !name.is_empty());
        Stamp {
            host: node.unwrap_or_else(|| {
                rustix::system::uname().nodename().to_string_lossy().into_owned()
            }),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            version: env!("CARGO_PKG_VERSION"),
        }
    }
}

/// Whether `auto` means a GPU here, working or not.
pub fn has_gpu_or_driver() -> bool {
    !Driver::load().is_err_and(|error| error.is_driver_absent()) || !pci_cards().is_empty()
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
