//! Refusing a problem that is too big for the memory there is, before anything is allocated.

use anyhow::Result;
use cudnn::Target;
use sysinfo::{MemoryRefreshKind, System};

use crate::ops::workload::Workload;
use crate::report::output::bytes;
use crate::require;

/// The user's inputs, and the exact ones.
pub const USUAL_TRIALS: u64 = 2;

/// Refuses a workload whose tensors do not fit in a device's whole memory.
pub fn require_on_device(workload: &dyn Workload, target: &Target) -> Result<()> {
    require!(
        workload.bytes() <= target.memory(),
        "{} needs {} of memory, and {} has {}",
        workload.flags(),
        bytes(workload.bytes()),
        target.name(),
        bytes(target.memory())
    );
    Ok(())
}

/// Refuses a workload of which this machine cannot hold so many more trials as f64, and one result.
pub fn require_on_host(workload: &dyn Workload, trials: u64) -> Result<()> {
    let copies = workload.tensors().into_iter().map(|tensor| {
        tensor.storage.elements().saturating_mul(8 * (trials + u64::from(tensor.output.is_some())))
    });
    let needed = copies.fold(workload.bytes(), u64::saturating_add);
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    let available = system.available_memory().min(container);
    require!(
        needed <= available,
        "{} needs {} of host memory for its data and reference, and {} is available",
        workload.flags(),
        bytes(needed),
        bytes(available)
    );
    Ok(())
}
