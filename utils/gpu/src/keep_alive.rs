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

/// Runs `capture`, and returns all that was used meanwhile.
pub(crate) fn collect<T>(capture: impl FnOnce() -> T) -> (T, Arc<Kept>) {
    let kept = Arc::<Kept>::default();
    let ours = Arc::downgrade(&kept);
    lock(&CAPTURES).push(ours.clone());
    OPEN.fetch_add(1, Ordering::SeqCst);
    let result = capture();
    OPEN.fetch_sub(1, Ordering::SeqCst);
    lock(&CAPTURES).retain(|other| !other.ptr_eq(&ours));
    (result, kept)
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
        let ((), kept) = collect(|| keep_for_recording(&inside));
        keep_for_recording(&outside);
        assert_eq!([&inside, &outside].map(Arc::strong_count), [2, 1]);
        drop(kept);
        assert_eq!(Arc::strong_count(&inside), 1);
    }
}
