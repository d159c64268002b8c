use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudnn_sys::cudnnHandle_t;
use gpu::Gpu;

use crate::descriptor::{Attribute, Descriptor};
use crate::library::call;
use crate::{Cudnn, DeviceProfile, Result};

/// cuDNN's state for one GPU and one stream. Clones share it.
///
/// cuDNN forbids two threads to use a handle at once, so they take turns here. Threads that should
/// work in parallel each need their own.
#[derive(Debug, Clone)]
pub struct Handle(Arc<OwnedHandle>);

#[derive(Debug)]
struct OwnedHandle {
    cudnn: Cudnn,
    gpu: Gpu,
    raw: cudnnHandle_t,
    turn: Mutex<()>,
}

// SAFETY: a handle may move between threads.
unsafe impl Send for OwnedHandle {}
// SAFETY: `raw` is used only while `turn` is locked.
unsafe impl Sync for OwnedHandle {}

impl Handle {
    /// Creates a handle that queues its work on `gpu`'s stream.
    pub fn new(cudnn: Cudnn, gpu: &Gpu) -> Result<Self> {
        gpu.make_current()?;
        let mut raw = null_mut();
        // SAFETY: `raw` outlives the call.
        unsafe { call!(cudnn, cudnnCreate(&mut raw)) }?;
        let handle = OwnedHandle { cudnn, gpu: gpu.clone(), raw, turn: Mutex::new(()) };
        // SAFETY: the handle is live, and keeps the stream alive.
        unsafe { call!(cudnn, cudnnSetStream(raw, gpu.stream().cu_stream().cast())) }?;
        Ok(Handle(Arc::new(handle)))
    }

    /// The library.
    pub fn cudnn(&self) -> Cudnn {
        self.0.cudnn
    }

    /// The GPU and stream.
    pub fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    /// Lends the raw handle, with its GPU current and other threads kept out.
    pub fn with_raw<T>(&self, work: impl FnOnce(cudnnHandle_t) -> Result<T>) -> Result<T> {
        let _turn = self.0.turn.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        self.gpu().make_current()?;
        work(self.0.raw)
    }
}

impl Drop for OwnedHandle {
    fn drop(&mut self) {
        if let (Ok(()), Ok(destroy)) = (self.gpu.make_current(), &self.cudnn.api().cudnnDestroy) {
            // SAFETY: graphs and plans hold a clone of their handle, so none is left.
            unsafe { destroy(self.raw) };
        }
    }
}

/// What to plan for. Planning calls are the same for both; only a GPU can execute.
#[derive(Debug, Clone)]
pub enum Target {
    /// A real GPU.
    Gpu(Handle),
    /// A description of one.
    Profile(DeviceProfile),
}

impl Target {
    /// The library.
    pub fn cudnn(&self) -> Cudnn {
        match self {
            Target::Gpu(handle) => handle.cudnn(),
            Target::Profile(profile) => profile.cudnn(),
        }
    }

    /// The handle, on a real GPU.
    pub fn handle(&self) -> Option<&Handle> {
        match self {
            Target::Gpu(handle) => Some(handle),
            Target::Profile(_) => None,
        }
    }

    /// The GPU's model.
    pub fn name(&self) -> &str {
        match self {
            Target::Gpu(handle) => &handle.gpu().info().name,
            Target::Profile(profile) => profile.name(),
        }
    }

    /// The compute capability: 90 is sm_90.
    pub fn arch(&self) -> u32 {
        match self {
            Target::Gpu(handle) => handle.gpu().info().arch,
            Target::Profile(profile) => profile.arch(),
        }
    }

    /// Streaming multiprocessors.
    pub fn sm_count(&self) -> u32 {
        match self {
            Target::Gpu(handle) => handle.gpu().info().sm_count,
            Target::Profile(profile) => profile.sm_count(),
        }
    }

    /// The same device with a handle of its own, for another thread to build plans with.
    pub fn for_another_thread(&self) -> Result<Target> {
        match self {
            Target::Gpu(handle) => Handle::new(handle.cudnn(), handle.gpu()).map(Target::Gpu),
            Target::Profile(_) => Ok(self.clone()),
        }
    }

    /// Runs backend calls that may use the handle, directly or through a graph that holds it.
    pub(crate) fn in_turn<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Target::Gpu(handle) => handle.with_raw(|_| work()),
            Target::Profile(_) => work(),
        }
    }

    /// Tells `descriptor` the device, through whichever attribute it has for this kind of target.
    pub(crate) fn attach(
        &self,
        descriptor: Descriptor,
        for_handle: Option<Attribute>,
        for_profile: Option<Attribute>,
    ) -> Result<Descriptor> {
        match (self, for_handle, for_profile) {
            (Target::Gpu(handle), Some(attribute), _) => descriptor.set(attribute, &[handle.0.raw]),
            (Target::Profile(profile), _, Some(attribute)) => {
                descriptor.link(attribute, &[&profile.descriptor])
            }
            _ => Ok(descriptor),
        }
    }
}

impl From<Handle> for Target {
    fn from(handle: Handle) -> Self {
        Target::Gpu(handle)
    }
}

impl From<DeviceProfile> for Target {
    fn from(profile: DeviceProfile) -> Self {
        Target::Profile(profile)
    }
}
