use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::sync::OnceLock;

use cudarc::driver::CudaContext;
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{DeviceInfo, Error, Gpu, Result};

const LIBRARY: &str = "libcuda.so.1";

/// Among the newest calls that we make through cudarc, which panics on a missing one.
const NEWEST_CALL: &str = "cuGraphInstantiateWithFlags";

/// The CUDA driver's library, loaded but not yet started.
#[derive(Debug, Clone, Copy)]
pub struct Driver(&'static Library);

impl Driver {
    /// Loads `libcuda.so.1`. It stays loaded until the process ends.
    pub fn load() -> Result<Self> {
        static LOADED: OnceLock<Result<Library>> = OnceLock::new();
        // SAFETY: the driver's initialisers have no preconditions.
        let open = || unsafe { Library::new(LIBRARY) }.map_err(|e| Error::load(LIBRARY, &e));
        LOADED
            .get_or_init(|| open().inspect(|_| drop(load_alias())))
            .as_ref()
            .map(Driver)
            .map_err(Clone::clone)
    }

    /// The newest CUDA that the driver serves: 13000 is 13.0. It works before [`Self::start`].
    pub fn version(&self) -> Result<u32> {
        type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_uint;
        let mut version = 0;
        // SAFETY: this is the function's C signature, and `version` outlives the call.
        match unsafe { self.function::<GetVersion>("cuDriverGetVersion")?(&mut version) } {
            0 => Ok(version as u32),
            code => Err(Error::Init(code)),
        }
    }

    /// Calls `cuInit`. The other methods do so as needed.
    pub fn start(&self) -> Result<()> {
        // SAFETY: this is the function's C signature, and its flags must be zero.
        match unsafe { self.function::<unsafe extern "C" fn(c_uint) -> c_uint>("cuInit")?(0) } {
            // SAFETY: the function is looked up, never called.
            0 => unsafe { self.function::<unsafe extern "C" fn()>(NEWEST_CALL) }.map(drop),
            code => Err(Error::Init(code)),
        }
    }

    /// Every visible GPU. This creates no context, so it also works on a busy one.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.start()?;
        (0..CudaContext::device_count()? as usize).map(DeviceInfo::query).collect()
    }

    /// Opens a GPU's primary context, with a new stream.
    ///
    /// cudarc's event tracking stays on, so its slices are safe to use on further streams.
    pub fn open(&self, ordinal: usize) -> Result<Gpu> {
        self.start()?;
        Gpu::from_stream(CudaContext::new(ordinal)?.new_stream()?)
    }

    /// Opens a GPU's primary context, with another library's stream. 0 is the default stream.
    ///
    /// # Safety
    /// The stream must be one of that context's, and live for as long as work is put on it.
    pub unsafe fn open_on_stream(&self, ordinal: usize, stream: usize) -> Result<Gpu> {
        self.start()?;
        // SAFETY: the caller vouches for the stream.
        Gpu::from_stream(unsafe { CudaContext::new(ordinal)?.wrap_borrowed_stream(stream as _) })
    }

    /// Looks up a function that cudarc lacks, or binds under a name that only new drivers have.
    ///
    /// # Safety
    /// `F` must be the function's C signature.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &'static str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.0.get::<F>(name) }.map(|f| *f).map_err(|_| Error::MissingFunction(name))
    }
}

/// cudarc opens `libcuda.so`, which in a toolkit's `stubs` folder is no driver. Once a library of
/// that name is loaded the loader looks no further, and this one leads to the driver that is open.
fn load_alias() -> io::Result<()> {
    let mut file = File::from(memfd_create("libcuda-alias", MemfdFlags::CLOEXEC)?);
    file.write_all(include_bytes!(concat!(env!("OUT_DIR"), "/alias")))?;
    // The descriptor stays open, since the loader would take a later file of that number for this one.
    // SAFETY: the library holds no code.
    let alias = unsafe { Library::new(format!("/proc/self/fd/{}", file.into_raw_fd())) };
    alias.map(std::mem::forget).map_err(io::Error::other)
}
