use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudnn_sys::cudnnHandle_t;
use gpu::cudarc::driver::result::memset_d8_async;
use gpu::{Buffer, Gpu};

use crate::library::call;
use crate::{Cudnn, Result};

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
    /// What a fence writes to.
    spare: Buffer,
}

// SAFETY: a handle may move between threads.
unsafe impl Send for OwnedHandle {}
// SAFETY: `raw` is used only while `turn` is locked.
unsafe impl Sync for OwnedHandle {}

impl Handle {
    /// Creates a handle that queues its work on `gpu`'s stream.
    pub fn new(cudnn: Cudnn, gpu: &Gpu) -> Result<Self> {
        gpu.make_current()?;
        let (mut raw, spare) = (null_mut(), gpu.alloc(4)?);
        // SAFETY: `raw` outlives the call.
        unsafe { call!(cudnn, cudnnCreate(&mut raw)) }?;
        let handle = OwnedHandle { cudnn, gpu: gpu.clone(), raw, turn: Mutex::new(()), spare };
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

    /// Keeps the next kernel from starting early. Some of cuDNN's are launched to overlap the end of
    /// the kernel ahead of them, and read its results too soon. They cannot overlap a memset.
    pub(crate) fn fence(&self) -> Result<()> {
        let (spare, stream) = (&self.0.spare, self.gpu().stream().cu_stream());
        // SAFETY: the handle owns the memory, and whoever captures this keeps the handle.
        let queued = unsafe { memset_d8_async(spare.address(), 0, spare.len(), stream) };
        Ok(queued.map_err(gpu::Error::from)?)
    }

    /// For a descriptor to refer to. Whoever finalizes that descriptor must hold the lock.
    pub(crate) fn raw(&self) -> cudnnHandle_t {
        self.0.raw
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
