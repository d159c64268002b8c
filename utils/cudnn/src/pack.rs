//! Executing a plan: on memory that was checked once, or on raw pointers.

use std::ffi::c_void;
use std::sync::{Arc, PoisonError};

use gpu::Buffer;
use itertools::Itertools;
use zerocopy::IntoBytes;

use crate::binding::{self, Binding, Given};
use crate::descriptor::Descriptor;
use crate::error::require;
use crate::library::function;
use crate::slots::{Memory, Pack};
use crate::{Error, Handle, Plan, Result, TensorId};

/// A plan with memory for each tensor, ready to execute. It keeps that memory alive.
#[derive(Debug, Clone)]
pub struct VariantPack(Arc<Bound>);

#[derive(Debug)]
struct Bound {
    descriptor: Descriptor,
    plan: Plan,
    workspace: Buffer,
    /// What each uid was bound to, and what the descriptor points to for it.
    tensors: Vec<(i64, Binding, Memory)>,
}

impl Plan {
    /// Ties every input and output to a buffer, and every scalar to a value: see [`Binding`].
    ///
    /// A buffer that is missing, short, misaligned, from another stream, or that overlaps one that
    /// the plan writes, is [`Error::Invalid`].
    ///
    /// For a cudarc slice that the caller keeps, use [`Self::lend`].
    pub fn bind<'name>(
        &self,
        bindings: impl IntoIterator<Item = (impl Into<TensorId<'name>>, impl Into<Binding>)>,
        workspace: &Buffer,
    ) -> Result<VariantPack> {
        let resolve = |(id, binding)| Ok((self.graph().tensor(id)?.uid, Into::into(binding)));
        self.bind_by_uid(bindings.into_iter().map(resolve).collect::<Result<_>>()?, workspace)
    }

    pub(crate) fn bind_by_uid(
        &self,
        bindings: Vec<(i64, Binding)>,
        workspace: &Buffer,
    ) -> Result<VariantPack> {
        let (graph, handle) = (self.graph(), self.graph().handle()?);
        let addresses = |name: &str, buffer: &Buffer| {
            Ok(buffer.require(name, handle.gpu(), buffer.len() as u64, 1)?)
        };
        let mut given = Vec::new();
        for (uid, Binding(binding)) in &bindings {
            let tensor = graph.tensor(*uid)?;
            given.push((tensor, binding.try_map(|buffer| addresses(&tensor.name, buffer))?));
        }
        let scratch = (addresses("the workspace", workspace)?, self.workspace_bytes());
        binding::check(graph.source(), &given, scratch)?;

        let mut tensors = Vec::new();
        for ((uid, binding), (tensor, _)) in bindings.into_iter().zip(given) {
            let memory = match &binding.0 {
                Given::Memory(buffer) | Given::Trusted(buffer) => Memory::Device(buffer.clone()),
                // No one else has this copy, so it stays as it was checked.
                Given::Indices(values) => {
                    let copy = handle.gpu().upload(values.as_bytes())?;
                    copy.require(&tensor.name, handle.gpu(), 1, tensor.spec.alignment())?;
                    Memory::Device(copy)
                }
                number => Memory::host(&number.as_scalar(tensor.spec.dtype()).unwrap_or_default()),
            };
            tensors.push((uid, binding, memory));
        }
        let workspace = workspace.slice(0..self.workspace_bytes() as usize)?;
        let pointer = |uid| {
            let found = tensors.iter().find(|(bound, ..)| *bound == uid);
            found.map(|(.., memory)| memory.pointer()).ok_or_else(|| self.unbound(uid))
        };
        let (slots, scratch) = (graph.slots(), workspace.address() as *mut c_void);
        let mut pack = Pack::default();
        slots.pack(handle.cudnn(), pointer, scratch, &mut pack)?;
        let descriptor = pack.descriptor.expect("packing leaves one");
        Ok(VariantPack(Arc::new(Bound { descriptor, plan: self.clone(), workspace, tensors })))
    }

    /// Queues the plan's kernels on the handle's stream, with a raw pointer for each of the graph's
    /// [bound tensors](crate::Graph::bound_tensors). A scalar's points to its value on the host.
    ///
    /// It checks no memory and never waits. After the first call only cuDNN allocates, for its list of any new pointers. The handle may be any of the plan's GPU, and its stream
    /// may be in anyone's capture.
    ///
    /// # Safety
    /// The pointers must meet all that [`Self::bind`] checks and that [`Binding::trusted`] asks for.
    /// Their memory and this plan must stay alive until the kernels have run, and until the last
    /// replay of any capture that holds them, as must the handle.
    pub unsafe fn execute_raw<'name>(
        &self,
        handle: &Handle,
        pointers: &[(impl Into<TensorId<'name>> + Copy, *mut c_void)],
        workspace: *mut c_void,
    ) -> Result<()> {
        let [ours, theirs] =
            [self.graph().handle()?, handle].map(|handle| handle.gpu().info().ordinal);
        require!(ours == theirs, "a plan for GPU {ours} cannot run on GPU {theirs}");
        let graph = self.graph();
        let pointer = |uid| {
            let tensor = &graph.tensors()[uid as usize - 1];
            let found = pointers.iter().find(|(id, _)| graph.source().is(tensor, (*id).into()));
            found.map(|&(_, pointer)| pointer).ok_or_else(|| self.unbound(uid))
        };
        let mut room = self.0.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let pack = graph.slots().pack(handle.cudnn(), pointer, workspace, &mut room)?;
        // SAFETY: the caller vouches for the memory, and the turn is ours.
        unsafe { self.launch(handle, pack) }
    }

    /// # Safety
    /// The pack's memory must suit the plan, and the caller must hold the plan's turn.
    unsafe fn launch(&self, handle: &Handle, pack: &Descriptor) -> Result<()> {
        let (cudnn, plan) = (handle.cudnn(), &self.0);
        let execute = function!(cudnn.api(), cudnnBackendExecute);
        tracing::trace!("cudnnBackendExecute({})", self.tag());
        handle.with_raw(|raw| {
            if plan.needs_fence {
                handle.fence()?;
            }
            // SAFETY: the caller vouches for the pack.
            let status = unsafe { execute(raw, plan.descriptor.raw(), pack.raw()) };
            cudnn.check(status, "cudnnBackendExecute")
        })
    }

    fn unbound(&self, uid: i64) -> Error {
        let names = self.graph().tensor(uid).map(|tensor| &tensor.name);
        Error::Invalid(format!("{} is not bound", names.iter().join("")))
    }
}

impl VariantPack {
    /// Queues the plan's kernels on the handle's stream, and returns before they have run.
    ///
    /// It allocates nothing, and may be captured by a [`gpu::Recording`].
    pub fn execute(&self, handle: &Handle) -> Result<()> {
        let Bound { descriptor, plan, workspace, .. } = &*self.0;
        workspace.require("this pack", handle.gpu(), 0, 1)?;
        gpu::keep_for_recording(self);
        gpu::keep_for_recording(handle);
        handle.gpu().queue(|| {
            let _turn = plan.0.turn.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: `bind` checked every buffer against its tensor. `self` keeps them alive, and
            // their release is ordered after these kernels.
            unsafe { plan.launch(handle, descriptor) }
        })
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// The part of the workspace that the plan asked for.
    pub fn workspace(&self) -> &Buffer {
        &self.0.workspace
    }

    /// The buffer that a tensor is bound to.
    pub fn buffer<'name>(&self, id: impl Into<TensorId<'name>>) -> Result<&Buffer> {
        let tensor = self.plan().graph().tensor(id)?;
        match self.0.tensors.iter().find(|(uid, ..)| *uid == tensor.uid) {
            Some((.., Memory::Device(buffer))) => Ok(buffer),
            _ => Err(Error::Invalid(format!("{} has no buffer", tensor.name))),
        }
    }

    /// The backend descriptor, valid while this pack lives.
    pub fn as_raw(&self) -> cudnn_sys::cudnnBackendDescriptor_t {
        self.0.descriptor.raw()
    }

    pub(crate) fn binding(&self, uid: i64) -> Option<&Binding> {
        self.0.tensors.iter().find(|(bound, ..)| *bound == uid).map(|(_, binding, _)| binding)
    }
}
