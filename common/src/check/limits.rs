//! Refusing a problem that is too big for the memory there is, before anything is allocated.

use anyhow::Result;
use cudnn::Target;

use crate::device::host_memory::{self, Room};
use crate::ops::workload::Workload;
use crate::report::output::bytes;
use crate::require;

/// The user's inputs, and the exact ones.
pub const USUAL_TRIALS: u64 = 2;

/// For what each thread holds while it works, whatever the problem's size.
const SLACK: u64 = 32 << 20;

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
    let scratch = workload.scratch_values().saturating_mul(8).max(workload.bytes());
    let needed = copies.fold(scratch, u64::saturating_add).saturating_add(SLACK);
    let Room { bytes: available, limit } = host_memory::room();
    require!(
        needed <= available,
        "{} needs {} of host memory for its data and reference, and {limit} leaves {}",
        workload.flags(),
        bytes(needed),
        bytes(available)
    );
    Ok(())
}
