use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::descriptor::{Attribute, Descriptor};
use crate::{Cudnn, DeviceProfile, Handle, Result};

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

    /// Bytes of device memory.
    pub fn memory(&self) -> u64 {
        match self {
            Target::Gpu(handle) => handle.gpu().info().memory,
            Target::Profile(profile) => profile.memory(),
        }
    }

    /// The same device with a handle of its own, for another thread to build plans with.
    pub fn for_another_thread(&self) -> Result<Target> {
        match self {
            Target::Gpu(handle) => Handle::new(handle.cudnn(), handle.gpu()).map(Target::Gpu),
            Target::Profile(_) => Ok(self.clone()),
        }
    }

    /// Does `work` for each item on up to `threads` threads, each with a target of its own. The
    /// results keep the items' order. It is for building plans, which may each compile for a second.
    pub fn on_threads<Item: Sync, T: Send>(
        &self,
        threads: usize,
        items: &[Item],
        work: impl Fn(&Target, &Item) -> T + Sync,
    ) -> Result<Vec<T>> {
        let threads = threads.min(items.len());
        if threads <= 1 {
            return Ok(items.iter().map(|item| work(self, item)).collect());
        }
        let next = AtomicUsize::new(0);
        let take_items = || {
            let own = self.for_another_thread()?;
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let done = indices.map_while(|index| Some((index, work(&own, items.get(index)?))));
            Result::Ok(done.collect::<Vec<_>>())
        };
        let shares: Result<Vec<_>> = thread::scope(|scope| {
            let running: Vec<_> = (0..threads).map(|_| scope.spawn(take_items)).collect();
            let ended = running.into_iter().map(|thread| thread.join());
            ended
                .map(|share| share.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        let mut results: Vec<_> = shares?.into_iter().flatten().collect();
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    /// Whether the two are clones of one handle or profile.
    pub(crate) fn is(&self, other: &Target) -> bool {
        match (self, other) {
            (Target::Gpu(ours), Target::Gpu(theirs)) => ours.raw() == theirs.raw(),
            (Target::Profile(ours), Target::Profile(theirs)) => {
                ours.descriptor.raw() == theirs.descriptor.raw()
            }
            _ => false,
        }
    }

    /// Runs backend calls that may use the handle, directly or through a graph that holds it.
    pub(crate) fn locked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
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
            (Target::Gpu(handle), Some(attribute), _) => descriptor.set(attribute, &[handle.raw()]),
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
