use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaStream, result::device};

use crate::{Error, Result};

/// What the driver says about a GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its index among the visible GPUs.
    pub ordinal: usize,
    /// The model, such as `NVIDIA H200`.
    pub name: String,
    /// The compute capability: 90 is sm_90.
    pub arch: u32,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// Bytes of device memory.
    pub memory: u64,
    /// The bytes that this memory can move in a second, by its clock and its bus.
    pub bandwidth: u64,
    /// The most bytes of shared memory that one block may have.
    pub shared_memory: u32,
    /// The UUID as `nvidia-smi` prints it.
    pub uuid: String,
    /// The PCI address as `lspci -D` prints it.
    pub pci_address: String,
    /// Whether only one process at a time may use it.
    pub exclusive: bool,
    /// Whether it shares the host's memory, as a GB10 or a Jetson does.
    pub integrated: bool,
}

impl DeviceInfo {
    pub(crate) fn query(ordinal: usize) -> Result<Self> {
        let id = device::get(ordinal as i32)?;
        let attribute = |name: CUdevice_attribute| -> Result<u32> {
            // SAFETY: `id` came from the driver.
            Ok(unsafe { device::get_attribute(id, name) }? as u32)
        };
        let name = device::get_name(id)?;
        Ok(DeviceInfo {
            ordinal,
            uuid: uuid(&name, device::get_uuid(id)?.bytes.map(|byte| byte.to_ne_bytes()[0])),
            name,
            arch: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            sm_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            // SAFETY: `id` came from the driver.
            memory: unsafe { device::total_mem(id) }? as u64,
            // The clock is in kHz with two transfers to a tick, and the bus is in bits.
            bandwidth: 2000 / 8
                * u64::from(attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?)
                * u64::from(attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?),
            shared_memory: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            pci_address: format!(
                "{:04x}:{:02x}:{:02x}.0",
                attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?,
            ),
            exclusive: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? != 0,
            integrated: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        })
    }
}

/// The driver names a MIG slice after its card and its size, as in `NVIDIA H100 MIG 1g.10gb`.
fn uuid(name: &str, bytes: [u8; 16]) -> String {
    let digits = hex::encode(bytes);
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    format!("{}-{}", if name.contains(" MIG ") { "MIG" } else { "GPU" }, groups.join("-"))
}

/// On shared memory the driver counts the page cache as taken, though the kernel would give it up.
fn free_with_page_cache(free: u64, meminfo: &str) -> u64 {
    let available = meminfo.split_whitespace().skip_while(|word| *word != "MemAvailable:").nth(1);
    available.and_then(|kib| kib.parse::<u64>().ok()).map_or(free, |kib| free.max(kib << 10))
}

/// One GPU and one stream on it. Clones share the stream.
#[derive(Debug, Clone)]
pub struct Gpu {
    stream: Arc<CudaStream>,
    info: Arc<DeviceInfo>,
}

impl Gpu {
    /// Uses a stream that the caller made with cudarc.
    pub fn from_stream(stream: Arc<CudaStream>) -> Result<Self> {
        let info = Arc::new(DeviceInfo::query(stream.context().ordinal())?);
        Ok(Gpu { stream, info })
    }

    /// The model, size and address of this GPU.
    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The stream, for use with cudarc.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// Makes this GPU current on the calling thread, as other CUDA libraries expect.
    pub fn make_current(&self) -> Result<()> {
        Ok(self.stream.context().bind_to_thread()?)
    }

    /// Calls `work`, which puts kernels on the stream, with this GPU current. `work` must not use a
    /// [`crate::Buffer`]'s or a [`crate::Kernel`]'s own methods for that, since they call this.
    ///
    /// No other thread's work comes between those kernels. A capture that is no [`crate::Recording`]'s
    /// is refused, because it would not keep their memory alive. CUDA's per-thread stream orders
    /// nothing between threads, so there this waits until they have run.
    pub fn queue<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        crate::queue::queue(&self.stream, work)
    }

    /// Waits for the stream. A kernel's fault is reported here, not at its launch.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    /// Frees the stack that the driver reserves for every possible thread, half of a new context's
    /// memory. The driver reserves it again for a kernel that needs one.
    pub fn release_stack(&self) -> Result<()> {
        Ok(self.stream.context().set_limit(cudarc::driver::sys::CUlimit::CU_LIMIT_STACK_SIZE, 0)?)
    }

    /// Bytes that no process has allocated.
    pub fn free_memory(&self) -> Result<u64> {
        let free = self.stream.context().mem_get_info()?.0 as u64;
        let meminfo = self.info.integrated.then(|| std::fs::read_to_string("/proc/meminfo").ok());
        Ok(meminfo.flatten().map_or(free, |meminfo| free_with_page_cache(free, &meminfo)))
    }

    /// Whether the stream is being captured, so that its work is recorded and does not run.
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mig_slice_has_its_own_prefix() {
        let digits = "01010101-0101-0101-0101-010101010101";
        assert_eq!(uuid("NVIDIA A100-SXM4-40GB MIG 1g.5gb", [1; 16]), format!("MIG-{digits}"));
        assert_eq!(uuid("NVIDIA A100-SXM4-40GB", [1; 16]), format!("GPU-{digits}"));
    }

    #[test]
    fn the_page_cache_is_free_on_shared_memory() {
        let meminfo = "MemTotal: 9000 kB\nMemFree: 1 kB\nMemAvailable:   8000 kB\n";
        assert_eq!(free_with_page_cache(1024, meminfo), 8000 << 10);
    }
}
