//! The environment's cuDNN, and a handle for each of the caller's streams.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use cudnn::search::Location;
use cudnn::{Cudnn, DeviceProfile, Handle, Needs, Target};
use gpu::{Driver, Gpu};
use pyo3::prelude::*;

use crate::errors::Raise;

/// A GPU's number, or a device profile's name or path.
#[derive(FromPyObject)]
pub enum Device {
    Gpu(usize),
    Profile(PathBuf),
}

/// By GPU and stream. A plan that was captured needs its handle for as long as it is replayed, so none is dropped.
static HANDLES: Mutex<BTreeMap<(usize, usize), Handle>> = Mutex::new(BTreeMap::new());

/// The one that is loaded already, or else the one that this Python's frameworks would load.
pub fn cudnn(py: Python, needs: Needs) -> PyResult<Cudnn> {
    if Cudnn::current().is_none()
        && cudnn::mapped_folder().is_none()
        && Location::from_variable().is_none()
    {
        let paths: Vec<PathBuf> = py.import("sys")?.getattr("path")?.extract()?;
        let mut wheels =
            paths.iter().map(|path| Location::given(&path.join("nvidia/cudnn/lib"), "sys.path"));
        if let Some(wheel) = wheels.find(Location::has_cudnn) {
            Cudnn::open_with(&wheel.folder, cudnn::search::companion_folders).raise()?;
        }
    }
    Cudnn::find_for(needs).raise()
}

/// A GPU, with work going to a stream of the caller's. 0 is the default stream.
pub fn gpu(ordinal: usize, stream: usize) -> PyResult<Gpu> {
    // SAFETY: the stream is the caller's, who keeps it while it names it.
    Driver::load().and_then(|driver| unsafe { driver.open_on_stream(ordinal, stream) }).raise()
}

pub fn handle(py: Python, ordinal: usize, stream: usize) -> PyResult<Handle> {
    let handles = || HANDLES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(handle) = handles().get(&(ordinal, stream)) {
        return Ok(handle.clone());
    }
    let gpu = gpu(ordinal, stream)?;
    gpu.make_current().raise()?;
    let handle = Handle::new(cudnn(py, Needs::gpu(None, Some(gpu.info().arch)))?, &gpu).raise()?;
    Ok(handles().entry((ordinal, stream)).or_insert(handle).clone())
}

impl Device {
    pub fn open(&self, py: Python) -> PyResult<Target> {
        let path = match self {
            Device::Gpu(ordinal) => return handle(py, *ordinal, 0).map(Target::from),
            Device::Profile(path) => path,
        };
        let cudnn = cudnn(py, Needs::profile(None))?;
        let profile = match Path::is_file(path) {
            true => DeviceProfile::load(cudnn, path),
            false => DeviceProfile::bundled(cudnn, &path.to_string_lossy()),
        };
        profile.map(Target::from).raise()
    }
}

/// Puts back the GPU that was current, which the caller's library relies on.
pub struct KeepCurrent(Option<gpu::cudarc::driver::sys::CUcontext>);

impl KeepCurrent {
    pub fn new() -> KeepCurrent {
        let has_driver = Driver::load().is_ok();
        KeepCurrent(
            has_driver
                .then(|| gpu::cudarc::driver::result::ctx::get_current().ok().flatten())
                .flatten(),
        )
    }
}

impl Drop for KeepCurrent {
    fn drop(&mut self) {
        // SAFETY: the context was current when this call began, and a library keeps its own alive.
        self.0.map(|context| unsafe { gpu::cudarc::driver::result::ctx::set_current(context) });
    }
}
