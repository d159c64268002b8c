use std::ffi::{CStr, c_char, c_uint, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::{Arc, PoisonError};

use cudarc::driver::{CudaGraph, sys};

use crate::keep_alive::{Collector, Kept, capture_number};
use crate::{Driver, Error, Gpu, Result};

/// Work captured as a CUDA graph. One launch replays all of it, with no gaps between kernels.
///
/// It borrows the closure that it captured, and holds the buffers and kernels that the closure used.
/// One from [`Self::capture_owned`] borrows nothing, and so can be stored and sent to another thread.
pub struct Recording<'work> {
    gpu: Gpu,
    graph: CudaGraph,
    used: Arc<Kept>,
    work: PhantomData<&'work ()>,
}

// SAFETY: a CUDA graph belongs to no thread, and the borrowed closure is never called again.
unsafe impl Send for Recording<'_> {}

impl Recording<'static> {
    /// Captures one call of `work`, and keeps `work` with all that it owns.
    pub fn capture_owned<E: From<Error>>(
        gpu: &Gpu,
        work: impl Fn() -> Result<(), E> + Send + 'static,
    ) -> Result<Self, E> {
        let Recording { graph, used, .. } = Recording::capture(gpu, 1, &work)?;
        used.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(work));
        Ok(Recording { gpu: gpu.clone(), graph, used, work: PhantomData })
    }
}

impl<'work> Recording<'work> {
    /// Captures what `repeats` calls of `work` put on the stream. Nothing runs yet.
    pub fn capture<E: From<Error>>(
        gpu: &Gpu,
        repeats: usize,
        work: &'work dyn Fn() -> Result<(), E>,
    ) -> Result<Self, E> {
        let capture = Capture::begin(gpu)?;
        let used = Collector::start(capture_number(gpu.stream())?);
        (0..repeats).try_for_each(|_| work())?;
        let graph = capture.end()?.ok_or_else(|| Error::Invalid("nothing was captured".into()))?;
        Ok(Recording { gpu: gpu.clone(), graph, used: used.0.clone(), work: PhantomData })
    }

    /// Queues the captured work.
    pub fn replay(&self) -> Result<()> {
        self.gpu.queue(|| Ok(self.graph.launch()?))
    }

    /// Each node in order: a kernel's mangled name, `memset` or `memcpy`. Needs a 12.3 driver.
    pub fn node_names(&self) -> Result<Vec<String>> {
        let (graph, mut count) = (self.graph.cu_graph(), 0);
        // SAFETY: the graph is live; a null array asks for the count alone.
        unsafe { sys::cuGraphGetNodes(graph, null_mut(), &mut count) }.result()?;
        let mut nodes = vec![null_mut(); count];
        // SAFETY: `nodes` has room for `count` entries.
        unsafe { sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count) }.result()?;

        let mut names = Vec::new();
        for node in nodes {
            let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
            // SAFETY: the node belongs to the live graph.
            unsafe { sys::cuGraphNodeGetType(node, &mut kind) }.result()?;
            names.push(match kind {
                sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL => kernel_name(node)?,
                sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET => "memset".to_owned(),
                sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY => "memcpy".to_owned(),
                _ => continue,
            });
        }
        Ok(names)
    }
}

/// An open capture. It ends however the work does, or the stream would stay unusable.
struct Capture<'gpu>(&'gpu Gpu);

impl<'gpu> Capture<'gpu> {
    fn begin(gpu: &'gpu Gpu) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        gpu.stream().begin_capture(mode)?;
        Ok(Capture(gpu))
    }

    fn end(self) -> Result<Option<CudaGraph>> {
        ManuallyDrop::new(self).instantiate()
    }

    fn instantiate(&self) -> Result<Option<CudaGraph>> {
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        Ok(self.0.stream().end_capture(flags)?)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        self.instantiate().ok();
    }
}

fn kernel_name(node: sys::CUgraphNode) -> Result<String> {
    type GetName = unsafe extern "C" fn(*mut *const c_char, *mut c_void) -> c_uint;
    let driver = Driver::load()?;
    let mut name = null();
    // SAFETY: both look-ups have the signature `GetName`. The parameters are integers and
    // pointers, so zero is valid for them, and the driver owns the name that it returns.
    unsafe {
        let of_function = driver.function::<GetName>("cuFuncGetName")?;
        let of_kernel = driver.function::<GetName>("cuKernelGetName")?;
        let mut parameters: sys::CUDA_KERNEL_NODE_PARAMS = std::mem::zeroed();
        sys::cuGraphKernelNodeGetParams_v2(node, &mut parameters).result()?;
        let status = match parameters.func.is_null() {
            true => of_kernel(&mut name, parameters.kern.cast()),
            false => of_function(&mut name, parameters.func.cast()),
        };
        Ok(match status {
            0 => CStr::from_ptr(name).to_string_lossy().into_owned(),
            _ => "unnamed kernel".to_owned(),
        })
    }
}
