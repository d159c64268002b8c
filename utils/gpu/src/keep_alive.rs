//! Keeps what recorded work refers to alive for as long as the recording.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cudarc::driver::{CudaStream, sys};

use crate::{Driver, Error, Result};

pub(crate) type Kept = Mutex<Vec<Box<dyn Send>>>;

/// Any thread may queue on a stream that is being captured, so this is not per thread. Each
/// has the driver's number for it.
static CAPTURES: Mutex<Vec<(u64, Weak<Kept>)>> = Mutex::new(Vec::new());
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Gives a clone of `thing` to each [`crate::Recording`] that is being captured now.
///
/// Buffers and kernels do this themselves. Call it when queuing work through an address that was
/// taken earlier.
pub fn keep_for_recording<T: Clone + Send + 'static>(thing: &T) {
    if OPEN.load(Ordering::SeqCst) > 0 {
        for kept in lock(&CAPTURES).iter().filter_map(|(_, kept)| kept.upgrade()) {
            lock(&kept).push(Box::new(thing.clone()));
        }
    }
}

thread_local!(static IS_VOUCHED_FOR: Cell<bool> = const { Cell::new(false) });

/// Calls `work`, whose kernels another library may be capturing.
///
/// # Safety
/// The memory and the kernels that `work` uses must outlive every replay of such a capture.
pub unsafe fn in_any_capture<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_VOUCHED_FOR.set(self.0);
        }
    }
    let _restore = Restore(IS_VOUCHED_FOR.replace(true));
    work()
}

/// Calls `work`, which loads libraries or kernels and queues nothing. That would otherwise break a capture that is under way.
pub fn beside_any_capture<T>(work: impl FnOnce() -> T) -> Result<T> {
    Driver::load()?.start()?;
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` outlives the call, which swaps it with this thread's.
    let mut swap = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result();
    swap()?;
    let result = work();
    Ok(swap().map(|()| result)?)
}

/// Whether the stream is in a recording's capture. It must be in no other.
pub(crate) fn is_recording(stream: &CudaStream) -> Result<bool> {
    if stream.capture_status()? == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Ok(false);
    }
    let number = capture_number(stream)?;
    match IS_VOUCHED_FOR.get() || lock(&CAPTURES).iter().any(|(ours, _)| *ours == number) {
        true => Ok(true),
        false => Err(Error::Invalid(
            "this capture could outlive the memory and kernels that it records: capture with gpu::Recording, or execute on raw pointers".into(),
        )),
    }
}

/// The driver's number for the capture that a stream is in. cudarc binds a call that only new drivers have.
pub(crate) fn capture_number(stream: &CudaStream) -> Result<u64> {
    type Unused = *mut c_void;
    type Info = unsafe extern "C" fn(
        sys::CUstream,
        *mut c_uint,
        *mut u64,
        Unused,
        Unused,
        Unused,
    ) -> c_uint;
    let (name, mut status, mut number) = ("cuStreamGetCaptureInfo_v2", 0, 0);
    // SAFETY: this is the function's C signature, and its last three results are optional.
    let code = unsafe {
        let info = Driver::load()?.function::<Info>(name)?;
        info(stream.cu_stream(), &mut status, &mut number, null_mut(), null_mut(), null_mut())
    };
    if code == 0 { Ok(number) } else { Err(Error::Cuda { code, name: format!("{name} failed") }) }
}

/// Collects all that is used, for as long as it lives.
pub(crate) struct Collector(pub Arc<Kept>);

impl Collector {
    pub fn start(capture: u64) -> Self {
        let kept = Arc::<Kept>::default();
        lock(&CAPTURES).push((capture, Arc::downgrade(&kept)));
        OPEN.fetch_add(1, Ordering::SeqCst);
        Collector(kept)
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::SeqCst);
        lock(&CAPTURES).retain(|(_, other)| other.as_ptr() != Arc::as_ptr(&self.0));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_capture_uses_lives_as_long_as_it() {
        let (inside, outside) = (Arc::new(()), Arc::new(()));
        let collector = Collector::start(1);
        keep_for_recording(&inside);
        let kept = collector.0.clone();
        drop(collector);
        keep_for_recording(&outside);
        assert_eq!([&inside, &outside].map(Arc::strong_count), [2, 1]);
        drop(kept);
        assert_eq!(Arc::strong_count(&inside), 1);
    }
}
