use std::ffi::c_void;
use std::sync::Arc;

use gpu::Buffer;

use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::library::function;
use crate::{DataType, Error, Handle, Plan, Result, TensorId, TensorInfo, TensorRole};

const WORKSPACE_ALIGNMENT: u64 = 128;

/// What a tensor is bound to.
#[derive(Debug, Clone)]
pub enum Binding {
    /// Device memory, for an input or an output.
    Buffer(Buffer),
    /// A number, for a tensor from [`crate::GraphBuilder::scalar`].
    Scalar(f32),
}

/// Like [`Binding`], with a scalar of any type.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    Buffer(Buffer),
    F32(f32),
    F64(f64),
    I32(i32),
    I64(i64),
}

macro_rules! conversions {
    ($($from:ty => $to:ty, $convert:expr;)*) => {$(
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                $convert(value)
            }
        }
    )*};
}

conversions! {
    Buffer => Binding, Binding::Buffer;
    &Buffer => Binding, |buffer: &Buffer| Binding::Buffer(buffer.clone());
    f32 => Binding, Binding::Scalar;
    Buffer => Value, Value::Buffer;
    &Buffer => Value, |buffer: &Buffer| Value::Buffer(buffer.clone());
    f32 => Value, Value::F32;
    f64 => Value, Value::F64;
    i32 => Value, Value::I32;
    i64 => Value, Value::I64;
    Binding => Value, |binding| match binding {
        Binding::Buffer(buffer) => Value::Buffer(buffer),
        Binding::Scalar(number) => Value::F32(number),
    };
}

impl Value {
    /// What cuDNN is given, and for a scalar its type.
    fn pointer(&self) -> (*mut c_void, Option<DataType>) {
        fn host<T>(number: &T, dtype: DataType) -> (*mut c_void, Option<DataType>) {
            (std::ptr::from_ref(number).cast_mut().cast(), Some(dtype))
        }
        match self {
            Value::Buffer(buffer) => (buffer.address() as *mut c_void, None),
            Value::F32(number) => host(number, DataType::F32),
            Value::F64(number) => host(number, DataType::F64),
            Value::I32(number) => host(number, DataType::I32),
            Value::I64(number) => host(number, DataType::I64),
        }
    }
}

/// A plan with memory for each tensor, ready to execute. It keeps that memory alive.
#[derive(Debug, Clone)]
pub struct VariantPack {
    descriptor: Arc<Descriptor>,
    plan: Plan,
    workspace: Buffer,
    /// The descriptor points into this slice for scalars, so it must never move.
    _values: Arc<[Value]>,
}

impl Plan {
    /// Ties every input and output to a buffer, and every scalar to a value.
    ///
    /// A buffer that is missing, short, misaligned, from another stream, or that overlaps one that
    /// the plan writes, is [`Error::Invalid`].
    ///
    /// For a cudarc slice that the caller keeps, use [`Self::lend`]. For a raw device pointer, make
    /// a buffer with [`Buffer::from_raw`].
    pub fn bind<'name>(
        &self,
        bindings: impl IntoIterator<Item = (impl Into<TensorId<'name>>, impl Into<Binding>)>,
        workspace: &Buffer,
    ) -> Result<VariantPack> {
        self.bind_values(
            bindings.into_iter().map(|(id, binding)| (id, Into::<Binding>::into(binding))),
            workspace,
        )
    }

    /// Like [`Self::bind`], with scalars of any type. Each must have its tensor's.
    pub fn bind_values<'name>(
        &self,
        bindings: impl IntoIterator<Item = (impl Into<TensorId<'name>>, impl Into<Value>)>,
        workspace: &Buffer,
    ) -> Result<VariantPack> {
        let graph = self.graph();
        let Some(handle) = graph.target().handle() else {
            return Err(Error::Invalid("a plan for a device profile cannot execute".into()));
        };
        let (mut tensors, mut values) = (Vec::<&TensorInfo>::new(), Vec::new());
        for (tensor, number) in graph.tensors().iter().filter_map(|t| Some((t, t.constant?))) {
            tensors.push(tensor);
            values.push(match tensor.spec.dtype() {
                DataType::F64 => Value::F64(number),
                DataType::I32 => Value::I32(number as i32),
                DataType::I64 => Value::I64(number as i64),
                _ => Value::F32(number as f32),
            });
        }
        for (id, value) in bindings {
            let (tensor, value) = (graph.tensor(id)?, value.into());
            let TensorInfo { name, spec, role, uid, overwrites, .. } = tensor;
            require!(tensors.iter().all(|other| other.uid != *uid), "{name} is bound twice");
            require!(overwrites.is_none(), "{name} is written to the buffer of what it updates");
            match (role, &value) {
                (TensorRole::Input | TensorRole::Output, Value::Buffer(buffer)) => {
                    buffer.require(name, handle.gpu(), spec.bytes(), spec.alignment())?;
                }
                _ => require!(
                    *role == TensorRole::Scalar && value.pointer().1 == Some(spec.dtype()),
                    "{name} ({role:?}, {:?}) cannot take {value:?}",
                    spec.dtype()
                ),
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
            if let Value::Buffer(buffer) = value {
                let used = buffer.slice(0..tensor.spec.bytes() as usize)?;
                uses.push((&tensor.name, used, graph.writes(tensor)));
            }
        }
        Buffer::require_separate(&uses)?;

        let values: Arc<[Value]> = values.into();
        let (mut uids, mut pointers) = (Vec::new(), Vec::new());
        for (tensor, value) in tensors.iter().zip(&*values) {
            let update = graph.tensors().iter().find(|other| other.overwrites == Some(tensor.uid));
            for uid in [tensor.uid].into_iter().chain(update.map(|update| update.uid)) {
                uids.push(uid);
                pointers.push(value.pointer().0);
            }
        }
        let descriptor = Descriptor::new(handle.cudnn(), kind!(VARIANT_PACK), "")?
            .set(attr!(VARIANT_PACK_UNIQUE_IDS), &uids)?
            .set(attr!(VARIANT_PACK_DATA_POINTERS), &pointers)?
            .set(attr!(VARIANT_PACK_WORKSPACE), &[workspace.address() as *mut c_void])?
            .finalize()?;
        Ok(VariantPack { descriptor, plan: self.clone(), workspace, _values: values })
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
