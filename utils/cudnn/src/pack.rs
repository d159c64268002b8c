use std::ffi::c_void;
use std::sync::Arc;

use gpu::Buffer;

use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::library::function;
use crate::{Error, Handle, Plan, Result, Tensor, TensorInfo, TensorRole};

const WORKSPACE_ALIGNMENT: u64 = 128;

/// One of the three ways to name a tensor of a graph.
#[derive(Debug, Clone, Copy)]
pub enum TensorId<'name> {
    /// The token that the builder returned.
    Tensor(Tensor),
    /// cuDNN's number for it.
    Uid(i64),
    /// The name that it was given.
    Name(&'name str),
}

/// What a tensor is bound to.
#[derive(Debug, Clone)]
pub enum Binding {
    /// Device memory, for an input or an output.
    Buffer(Buffer),
    /// A number, for a tensor from [`crate::GraphBuilder::scalar`].
    Scalar(f32),
}

macro_rules! conversions {
    ($($from:ty => $to:ty, $convert:expr;)*) => {$(
        impl<'a> From<$from> for $to {
            fn from(value: $from) -> Self {
                $convert(value)
            }
        }
    )*};
}

conversions! {
    Tensor => TensorId<'a>, TensorId::Tensor;
    i64 => TensorId<'a>, TensorId::Uid;
    &'a str => TensorId<'a>, TensorId::Name;
    Buffer => Binding, Binding::Buffer;
    &'a Buffer => Binding, |buffer: &Buffer| Binding::Buffer(buffer.clone());
    f32 => Binding, Binding::Scalar;
}

/// A plan with memory for each tensor, ready to execute. It keeps that memory alive.
#[derive(Debug, Clone)]
pub struct VariantPack {
    descriptor: Arc<Descriptor>,
    plan: Plan,
    workspace: Buffer,
    /// The descriptor points into this slice for scalars, so it must never move.
    _bindings: Arc<[Binding]>,
}

impl Plan {
    /// Ties every input and output to a buffer, and every scalar to a value.
    ///
    /// A buffer that is missing, short, misaligned, from another stream, or that overlaps one that
    /// the plan writes, is [`Error::Invalid`].
    pub fn bind<'name>(
        &self,
        bindings: impl IntoIterator<Item = (impl Into<TensorId<'name>>, impl Into<Binding>)>,
        workspace: &Buffer,
    ) -> Result<VariantPack> {
        let graph = self.graph();
        let Some(handle) = graph.target().handle() else {
            return Err(Error::Invalid("a plan for a device profile cannot execute".into()));
        };
        let (mut tensors, mut values) = (Vec::<&TensorInfo>::new(), Vec::new());
        for (id, value) in bindings {
            let (tensor, value) = (graph.tensor(id)?, value.into());
            let TensorInfo { name, spec, role, uid } = tensor;
            require!(tensors.iter().all(|other| other.uid != *uid), "{name} is bound twice");
            match (role, &value) {
                (TensorRole::Scalar, Binding::Scalar(_)) => {}
                (TensorRole::Input | TensorRole::Output, Binding::Buffer(buffer)) => {
                    buffer.require(name, handle.gpu(), spec.bytes(), spec.alignment())?;
                }
                _ => {
                    return Err(Error::Invalid(format!("{name} ({role:?}) cannot take {value:?}")));
                }
            }
            tensors.push(tensor);
            values.push(value);
        }
        for tensor in graph.bound_tensors() {
            require!(tensors.iter().any(|t| t.uid == tensor.uid), "{} is not bound", tensor.name);
        }
        workspace.require(
            "the workspace",
            handle.gpu(),
            self.workspace_bytes(),
            WORKSPACE_ALIGNMENT,
        )?;
        let workspace = workspace.slice(0..self.workspace_bytes() as usize)?;

        let mut uses = vec![("the workspace", workspace.clone(), true)];
        for (tensor, value) in tensors.iter().zip(&values) {
            if let Binding::Buffer(buffer) = value {
                let used = buffer.slice(0..tensor.spec.bytes() as usize)?;
                uses.push((&tensor.name, used, tensor.role == TensorRole::Output));
            }
        }
        Buffer::require_separate(&uses)?;

        let values: Arc<[Binding]> = values.into();
        let pointer = |value: &Binding| match value {
            Binding::Buffer(buffer) => buffer.address() as *mut c_void,
            Binding::Scalar(number) => std::ptr::from_ref(number).cast_mut().cast(),
        };
        let uids: Vec<_> = tensors.iter().map(|tensor| tensor.uid).collect();
        let descriptor = Descriptor::new(handle.cudnn(), kind!(VARIANT_PACK), "")?
            .set(attr!(VARIANT_PACK_UNIQUE_IDS), &uids)?
            .set(
                attr!(VARIANT_PACK_DATA_POINTERS),
                &values.iter().map(pointer).collect::<Vec<_>>(),
            )?
            .set(attr!(VARIANT_PACK_WORKSPACE), &[workspace.address() as *mut c_void])?
            .finalize()?;
        Ok(VariantPack { descriptor, plan: self.clone(), workspace, _bindings: values })
    }
}

impl VariantPack {
    /// Queues the plan's kernels on the handle's stream, and returns before they have run.
    ///
    /// It allocates nothing, and may be captured in a CUDA graph.
    pub fn execute(&self, handle: &Handle) -> Result<()> {
        self.workspace.require("this pack", handle.gpu(), 0, 1)?;
        gpu::keep_for_recording(self);
        let (cudnn, plan) = (handle.cudnn(), &self.plan.0);
        let execute = function!(cudnn.api(), cudnnBackendExecute);
        let _turn = plan.turn.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        tracing::trace!("cudnnBackendExecute({})", self.plan.tag());
        handle.with_raw(|raw| {
            // SAFETY: `bind` checked every buffer against its tensor. `self` keeps them alive, and
            // their release is ordered after these kernels, on the same stream.
            let status = unsafe { execute(raw, plan.descriptor.raw(), self.descriptor.raw()) };
            cudnn.check(status, "cudnnBackendExecute")
        })
    }

    /// The plan that it runs.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The part of the workspace that the plan asked for.
    pub fn workspace(&self) -> &Buffer {
        &self.workspace
    }
}
