//! Device memory that shows what a kernel did wrong, and the limits on a problem's size.

use anyhow::Result;
use cudnn::Target;
use gpu::{Buffer, Gpu};
use sysinfo::{MemoryRefreshKind, System};

use super::output::bytes;
use crate::host::workload::Workload;
use crate::require;

const GUARD_BYTES: usize = 4096;
const GUARD: u8 = 0xa5;

/// NaN in every floating-point type.
pub const POISON: u8 = 0xff;
/// int8 has no NaN, so its outputs are checked again over this second value.
pub const OTHER_POISON: u8 = 0x55;

/// A poisoned buffer with room for a guard band on each side.
pub fn guarded(gpu: &Gpu, bytes: u64) -> gpu::Result<Buffer> {
    let whole = gpu.alloc((bytes as usize).saturating_add(2 * GUARD_BYTES))?;
    whole.fill(POISON)?;
    whole.slice(GUARD_BYTES..GUARD_BYTES + bytes as usize)
}

/// Fills a buffer with `poison`, and the bands around it with a pattern.
pub fn arm(buffer: &Buffer, poison: u8) -> gpu::Result<()> {
    buffer.fill(poison)?;
    buffer.margins(GUARD_BYTES).iter().try_for_each(|band| band.fill(GUARD))
}

/// Says where the bands that [`arm`] wrote have changed, if they have.
pub fn trespass(name: &str, buffer: &Buffer) -> gpu::Result<Option<String>> {
    for (band, side) in buffer.margins(GUARD_BYTES).iter().zip(["before the start", "past the end"])
    {
        let changed = band.read()?.iter().filter(|&&byte| byte != GUARD).count();
        if changed > 0 {
            return Ok(Some(format!("{changed} bytes were written {side} of {name}")));
        }
    }
    Ok(None)
}

/// Refuses a workload whose tensors do not fit in a device's whole memory.
pub fn require_on_device(workload: &dyn Workload, target: &Target) -> Result<()> {
    let (name, memory) = match target {
        Target::Gpu(handle) => (target.name(), handle.gpu().info().memory),
        Target::Profile(profile) => (target.name(), profile.memory()),
    };
    let needed = workload.bytes();
    require!(
        needed <= memory,
        "{} needs {} of memory, and {name} has {}",
        workload.flags(),
        bytes(needed),
        bytes(memory)
    );
    Ok(())
}

/// Refuses a workload that this machine cannot hold as f64, with a second copy of each output.
pub fn require_on_host(workload: &dyn Workload) -> Result<()> {
    let copies = workload.tensors().into_iter().map(|tensor| {
        tensor.storage.elements().saturating_mul(if tensor.is_output() { 16 } else { 8 })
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
