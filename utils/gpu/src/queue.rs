//! Putting work on a stream, from any thread.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::CudaStream;

use crate::Error;
use crate::keep_alive::is_recording;

/// Streams are cudarc's, and cannot hold a lock of ours. Now and then two share one of these.
static TURNS: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];

/// See [`crate::Gpu::queue`].
pub(crate) fn queue<T, E: From<Error>>(
    stream: &CudaStream,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let name = (stream.context().ordinal(), stream.cu_stream());
    let place = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as usize % TURNS.len();
    let _turn = TURNS[place].lock().unwrap_or_else(PoisonError::into_inner);
    stream.context().bind_to_thread().map_err(Error::from)?;
    let must_wait = !is_recording(stream)? && is_per_thread(stream);
    let queued = work();
    if must_wait {
        stream.synchronize().map_err(Error::from)?;
    }
    queued
}

pub(crate) fn is_per_thread(stream: &CudaStream) -> bool {
    const CU_STREAM_PER_THREAD: usize = 2;
    stream.cu_stream().addr() == CU_STREAM_PER_THREAD
}
