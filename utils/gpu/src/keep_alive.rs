//! Keeps what recorded work refers to alive for as long as the recording.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

pub(crate) type Kept = Mutex<Vec<Box<dyn Send>>>;

/// Any thread may queue on a stream that is being captured, so this is not per thread.
static CAPTURES: Mutex<Vec<Weak<Kept>>> = Mutex::new(Vec::new());
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Gives a clone of `thing` to each [`crate::Recording`] that is being captured now.
///
/// Buffers and kernels do this themselves. Call it when queuing work through an address that was
/// taken earlier.
pub fn keep_for_recording<T: Clone + Send + 'static>(thing: &T) {
    if OPEN.load(Ordering::SeqCst) > 0 {
        for kept in lock(&CAPTURES).iter().filter_map(Weak::upgrade) {
            lock(&kept).push(Box::new(thing.clone()));
        }
    }
}

/// Collects all that is used, for as long as it lives.
pub(crate) struct Collector(pub Arc<Kept>);

impl Collector {
    pub fn start() -> Self {
        let kept = Arc::<Kept>::default();
        lock(&CAPTURES).push(Arc::downgrade(&kept));
        OPEN.fetch_add(1, Ordering::SeqCst);
        Collector(kept)
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::SeqCst);
        lock(&CAPTURES).retain(|other| other.as_ptr() != Arc::as_ptr(&self.0));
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
        let collector = Collector::start();
        keep_for_recording(&inside);
        let kept = collector.0.clone();
        drop(collector);
        keep_for_recording(&outside);
        assert_eq!([&inside, &outside].map(Arc::strong_count), [2, 1]);
        drop(kept);
        assert_eq!(Arc::strong_count(&inside), 1);
    }
}
