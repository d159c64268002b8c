//! Each GPU's health over the run: under load, and whether its memory failed meanwhile.

use std::ffi::OsStr;

use common::device::checkup::GpuInfo;
use common::device::health::{Health, Monitor};
use common::device::install::{self, Gpus};
use common::report::output::count;

use crate::result::{Fault, TaskResult};

const READ: &str = "CUDNN_SAMPLES_PROBE_HEALTH";

/// In a child, reads NVML and exits. On a failing GPU that may never return.
pub fn answer_parent() {
    common::child::die_with_parent();
    install::answer(READ, |gpus: &OsStr| {
        let gpus: Vec<GpuInfo> =
            serde_json::from_slice(gpus.as_encoded_bytes()).unwrap_or_default();
        let monitor = Monitor::open();
        gpus.iter()
            .map(|gpu| monitor.as_ref()?.read(&gpu.uuid, &gpu.pci_address))
            .collect::<Vec<_>>()
    });
}

/// Replaces the doctor's readings from before the run. Returns a fault for new uncorrected errors.
pub fn update(gpus: &mut [GpuInfo], results: &[TaskResult]) -> Vec<Fault> {
    let ask = || {
        install::ask_child(READ, serde_json::json!(gpus).to_string().as_ref(), Gpus::Visible).ok()
    };
    let now: Vec<Option<Health>> =
        gpus.iter().any(|gpu| gpu.health.is_some()).then(ask).flatten().unwrap_or_default();
    let mut faults = Vec::new();
    for (at, gpu) in gpus.iter_mut().enumerate() {
        let loaded = results
            .iter()
            .rev()
            .filter(|result| result.device == gpu.index)
            .find_map(|result| result.health.clone());
        let Some(last) = now.get(at).cloned().flatten().or(loaded.clone()) else { continue };
        let before = gpu.health.as_ref().and_then(|health| health.ecc_uncorrected);
        if let Some(new @ 1..) =
            before.zip(last.ecc_uncorrected).map(|(before, after)| after.saturating_sub(before))
        {
            faults.push(Fault {
                gpu: Some(gpu.index),
                message: format!("{} during the run", count(new, "uncorrected ECC error")),
            });
        }
        let (ecc_corrected, ecc_uncorrected) = (last.ecc_corrected, last.ecc_uncorrected);
        gpu.health = Some(Health { ecc_corrected, ecc_uncorrected, ..loaded.unwrap_or(last) });
    }
    faults
}
