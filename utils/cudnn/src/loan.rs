//! Executing a plan on cudarc slices that the caller keeps.

use std::marker::PhantomData;

use gpu::cudarc::driver::{CudaStream, SyncOnDrop};
use gpu::cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};
use gpu::{Buffer, Slice};
use zerocopy::FromBytes;

use crate::error::require;
use crate::{Binding, Handle, Plan, Result, TensorId, VariantPack};

trait Borrowed {
    /// The address, once `stream` has waited for other users. Dropping the guard tells later ones.
    fn claim<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

struct Shared<'memory, S, T>(&'memory S, PhantomData<T>);
struct Exclusive<'memory, S, T>(&'memory mut S, PhantomData<T>);

impl<T, S: DevicePtr<T>> Borrowed for Shared<'_, S, T> {
    fn claim<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T, S: DevicePtrMut<T>> Borrowed for Exclusive<'_, S, T> {
    fn claim<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.0.device_ptr_mut(stream)
    }
}

/// Collects a plan's memory: see [`Plan::lend`]. The first mistake is kept for [`Self::bind`].
#[must_use]
pub struct Loan<'memory> {
    plan: Plan,
    values: Result<Vec<(i64, Binding)>>,
    borrowed: Vec<Box<dyn Borrowed + 'memory>>,
}

/// A plan with borrowed memory, ready to execute. The loan ends when it is dropped.
pub struct BorrowedPack<'memory> {
    pack: VariantPack,
    borrowed: Vec<Box<dyn Borrowed + 'memory>>,
}

impl Plan {
    /// Starts binding this plan to cudarc slices or views that stay the caller's.
    ///
    /// ```no_run
    /// # use cudnn::gpu::cudarc::driver::CudaSlice;
    /// # fn run(plan: cudnn::Plan, handle: cudnn::Handle, [x, w, mut y]: [CudaSlice<f32>; 3])
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// let workspace = handle.gpu().alloc(plan.workspace_bytes() as usize)?;
    /// plan.lend().read("x", &x).read("w", &w).write("y", &mut y).bind(&workspace)?.execute(&handle)?;
    /// let result = handle.gpu().stream().clone_dtoh(&y)?;
    /// # Ok(()) }
    /// ```
    ///
    /// The slices may belong to any stream of the handle's context: cudarc orders the work.
    pub fn lend<'memory>(&self) -> Loan<'memory> {
        Loan { plan: self.clone(), values: Ok(Vec::new()), borrowed: Vec::new() }
    }
}

impl<'memory> Loan<'memory> {
    /// Lends memory that the plan only reads.
    pub fn read<'name, T: 'memory>(
        self,
        tensor: impl Into<TensorId<'name>>,
        memory: &'memory impl Slice<T>,
    ) -> Self {
        let (bytes, home) = (memory.num_bytes(), DeviceSlice::stream(memory).clone());
        self.borrow(tensor.into(), Shared(memory, PhantomData), bytes, &home, false)
    }

    /// Lends memory that the plan writes. Any bits must be a valid `T`, as they are for numbers.
    pub fn write<'name, T: FromBytes + 'memory>(
        self,
        tensor: impl Into<TensorId<'name>>,
        memory: &'memory mut (impl Slice<T> + DevicePtrMut<T>),
    ) -> Self {
        let (bytes, home) = (memory.num_bytes(), DeviceSlice::stream(memory).clone());
        self.borrow(tensor.into(), Exclusive(memory, PhantomData), bytes, &home, true)
    }

    /// Binds anything that [`Plan::bind`] takes.
    pub fn value<'name>(
        mut self,
        tensor: impl Into<TensorId<'name>>,
        value: impl Into<Binding>,
    ) -> Self {
        self.values = self.values.and_then(|mut values| {
            values.push((self.plan.graph().tensor(tensor)?.uid, value.into()));
            Ok(values)
        });
        self
    }

    /// Checks everything, as [`Plan::bind`] does.
    pub fn bind(self, workspace: &Buffer) -> Result<BorrowedPack<'memory>> {
        let pack = self.plan.bind_by_uid(self.values?, workspace)?;
        Ok(BorrowedPack { pack, borrowed: self.borrowed })
    }

    fn borrow(
        mut self,
        id: TensorId,
        mut memory: impl Borrowed + 'memory,
        bytes: usize,
        home: &CudaStream,
        may_write: bool,
    ) -> Self {
        let graph = self.plan.graph();
        let buffer = graph.tensor(id).and_then(|tensor| {
            let (name, gpu) = (&tensor.name, graph.handle()?.gpu());
            require!(may_write || !graph.writes(tensor), "{name} is written: lend it with `write`");
            require!(home.context() == gpu.stream().context(), "{name} is on another GPU");
            let is_tracked = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
            require!(
                home == &**gpu.stream() || (is_tracked(home) && is_tracked(gpu.stream())),
                "{name} belongs to a stream that cudarc does not order with the plan's. Allocate it on the handle's stream, or make the handle with Gpu::from_stream"
            );
            refuse_capture(gpu)?;
            // SAFETY: the buffer never leaves the pack, which holds the borrow. Each execution is
            // entered in the slice's events, so cudarc frees it only after that work.
            Ok(unsafe { Buffer::from_raw(gpu, memory.claim(gpu.stream()).0, bytes) })
        });
        self.borrowed.push(Box::new(memory));
        match buffer {
            Ok(buffer) => self.value(id, buffer),
            Err(mistake) => Loan { values: self.values.and(Err(mistake)), ..self },
        }
    }
}

impl BorrowedPack<'_> {
    /// Queues the plan's kernels on the handle's stream, and returns before they have run.
    ///
    /// It cannot be captured in a CUDA graph, which could be replayed after the loan has ended. To
    /// capture, bind [`Buffer`]s. [`Plan::execute_raw`] can be captured too.
    pub fn execute(&mut self, handle: &Handle) -> Result<()> {
        self.pack.workspace().require("this pack", handle.gpu(), 0, 1)?;
        refuse_capture(handle.gpu())?;
        let stream = handle.gpu().stream();
        let _claims: Vec<_> = self.borrowed.iter_mut().map(|memory| memory.claim(stream)).collect();
        self.pack.execute(handle)
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        self.pack.plan()
    }
}

fn refuse_capture(gpu: &gpu::Gpu) -> Result<()> {
    require!(!gpu.is_capturing()?, "borrowed memory cannot be captured: bind buffers for that");
    Ok(())
}
