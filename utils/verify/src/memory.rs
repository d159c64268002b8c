//! A computation's tensors in device memory that shows what a kernel did wrong.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use cudnn::{
    Binding, Graph, Handle, Plan, Result, TensorInfo, TensorRole, TensorSpec, VariantPack,
};
use gpu::{Buffer, Gpu};

use crate::storage::Storage;
use crate::tensor::TensorDef;
use crate::trial::Trial;

/// Device memory to leave for cuDNN's kernels and the driver.
pub const RESERVE: u64 = 256 << 20;

const GUARD_BYTES: usize = 4096;
const GUARD: u8 = 0xa5;

/// NaN in every floating-point type.
pub const POISON: u8 = 0xff;
/// Integers have no NaN, so such outputs are written again over this second value.
pub(crate) const OTHER_POISON: u8 = 0x55;

/// A poisoned buffer with room for a guard band on each side.
pub fn guarded(gpu: &Gpu, bytes: u64) -> gpu::Result<Buffer> {
    let whole = gpu.alloc((bytes as usize).saturating_add(2 * GUARD_BYTES))?;
    whole.fill(POISON)?;
    whole.slice(GUARD_BYTES..GUARD_BYTES + bytes as usize)
}

/// Fills a buffer with `poison`, and the bands around it with a pattern.
pub fn poison(buffer: &Buffer, poison: u8) -> gpu::Result<()> {
    buffer.fill(poison)?;
    buffer.margins(GUARD_BYTES).iter().try_for_each(|band| band.fill(GUARD))
}

/// Says where the bands that [`poison`] wrote have changed, if they have.
pub fn damage_around(name: &str, buffer: &Buffer) -> gpu::Result<Option<String>> {
    for (band, side) in buffer.margins(GUARD_BYTES).iter().zip(["before the start", "past the end"])
    {
        let changed = band.read()?.iter().filter(|&&byte| byte != GUARD).count();
        if changed > 0 {
            return Ok(Some(format!("{changed} bytes were written {side} of {name}")));
        }
    }
    Ok(None)
}

/// A guarded buffer for each tensor, by name, and one workspace.
pub struct Memory {
    handle: Handle,
    given: Rc<Trial>,
    buffers: RefCell<BTreeMap<String, Buffer>>,
    workspace: RefCell<Buffer>,
    /// Tensors that are not in their computation's layout now.
    layouts: RefCell<BTreeMap<String, TensorSpec>>,
    /// The copies of int8x32 filters that plans read.
    reordered: RefCell<BTreeMap<String, Buffer>>,
    /// Each trial's inputs, so that changing trials costs only a copy on the device.
    uploaded: RefCell<BTreeMap<(String, u64), Buffer>>,
}

impl Memory {
    pub(crate) fn new(handle: &Handle, given: Rc<Trial>) -> Result<Memory> {
        let (buffers, layouts, reordered, uploaded) = Default::default();
        let (handle, workspace) = (handle.clone(), guarded(handle.gpu(), 0)?.into());
        let memory = Memory { handle, given, buffers, workspace, layouts, reordered, uploaded };
        for TensorDef { name, storage, .. } in &memory.given.computation.tensors {
            memory.buffer_or_new(name, storage.spec.bytes())?;
        }
        memory.load(&memory.given, |_| true).map(|()| memory)
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        self.handle.gpu()
    }

    /// The memory of a tensor.
    pub fn buffer(&self, name: &str) -> Result<Buffer> {
        let found = self.buffers.borrow().get(name).cloned();
        found.ok_or_else(|| cudnn::Error::Invalid(format!("there is no tensor {name}")))
    }

    /// The same, allocated now if the computation does not have it.
    pub fn buffer_or_new(&self, name: &str, bytes: u64) -> Result<Buffer> {
        let is_ours = self.given.computation.tensor(name).is_ok();
        if !self.buffer(name).is_ok_and(|buffer| is_ours || buffer.len() as u64 == bytes) {
            self.buffers.borrow_mut().insert(name.to_owned(), guarded(self.gpu(), bytes)?);
        }
        self.buffer(name)
    }

    /// Scratch memory for a plan. Plans run one at a time, so they all share it.
    pub fn workspace(&self, bytes: u64) -> Result<Buffer> {
        if (self.workspace.borrow().len() as u64) < bytes {
            self.workspace.replace(guarded(self.gpu(), bytes)?);
        }
        Ok(self.workspace.borrow().slice(0..bytes as usize)?)
    }

    /// Frees the workspace, once no pack holds it.
    pub fn release_workspace(&self) -> Result<()> {
        self.workspace.replace(guarded(self.gpu(), 0)?);
        Ok(())
    }

    /// The largest workspace that can be had now.
    pub fn room_for_workspace(&self) -> Result<u64> {
        let free = self.gpu().free_memory()?.saturating_sub(RESERVE);
        Ok(free.max(self.workspace.borrow().len() as u64))
    }

    /// Ties a plan to the buffers and constants that have its tensors' names, and to the workspace.
    /// Some tensors may have buffers of the caller's `instead`.
    pub fn bind(&self, plan: &Plan, instead: &[(&str, Buffer)]) -> Result<VariantPack> {
        let mut bindings = Vec::new();
        for tensor @ TensorInfo { name, spec, uid, .. } in plan.graph().bound_tensors() {
            let binding = match instead.iter().find(|(ours, _)| ours == name) {
                Some((_, buffer)) => buffer.into(),
                None if spec.is_reordered() => self.reorder(name)?.into(),
                None => self.binding(plan.graph(), tensor)?,
            };
            bindings.push((*uid, binding));
        }
        plan.bind(bindings, &self.workspace(plan.workspace_bytes())?)
    }

    /// What one tensor of a graph is bound to.
    pub fn binding(
        &self,
        graph: &Graph,
        tensor @ TensorInfo { name, spec, role, .. }: &TensorInfo,
    ) -> Result<Binding> {
        if let Some(values) = self.given.inputs.get(name).filter(|_| graph.steers(tensor)) {
            return Ok(Vec::from_iter(values.iter().map(|&value| value as i32)).into());
        }
        Ok(match self.given.computation.hints.constants.get(name) {
            Some(&number) if *role == TensorRole::Scalar && spec.dtype().roundoff() == 0.0 => {
                (number as i64).into()
            }
            Some(&number) if *role == TensorRole::Scalar => number.into(),
            Some(&number) => {
                let (buffer, mut one) = (
                    self.buffer_or_new(name, spec.bytes())?,
                    vec![0; spec.dtype().bytes() as usize],
                );
                spec.dtype().encode(number, &mut one);
                buffer.write(&one.repeat(buffer.len() / one.len())).map(|()| buffer)?.into()
            }
            None => self.buffer_or_new(name, spec.bytes())?.into(),
        })
    }

    /// A tensor's values as they are on the GPU now, in logical order.
    pub fn read(&self, name: &str) -> Result<Arc<Vec<f64>>> {
        Ok(self.storage(name)?.unpack(self.buffer(name)?.read()?))
    }

    /// Replaces a tensor's values, until the next check.
    pub fn write(&self, name: &str, values: &Arc<Vec<f64>>) -> Result<()> {
        let storage = self.storage(name)?;
        require!(
            values.len() as u64 == storage.elements(),
            "{name} needs {} values",
            storage.elements()
        );
        Ok(self.buffer(name)?.write(&storage.pack(values))?)
    }

    /// Gives a tensor other packed strides, for a kernel that needs them. An output loses its values.
    pub fn restride(&self, name: &str, strides: &[u64]) -> Result<()> {
        let old = self.storage(name)?.spec;
        let new = old.clone().with_strides(strides);
        let fits = strides.len() == old.dims().len()
            && new.bytes() == old.bytes()
            && !crate::layout::overlaps(&new);
        require!(fits, "{name} cannot have the strides {strides:?} in the same memory");
        if new != old {
            self.layouts.borrow_mut().insert(name.to_owned(), new);
            self.uploaded.borrow_mut().retain(|(tensor, _), _| tensor != name);
            self.load(&self.given, |tensor| tensor.name == name)?;
        }
        Ok(())
    }

    /// How a tensor lies in memory now.
    pub fn storage(&self, name: &str) -> Result<Storage> {
        let mut storage = self.given.computation.tensor(name)?.storage.clone();
        storage.spec = self.layouts.borrow().get(name).cloned().unwrap_or(storage.spec);
        Ok(storage)
    }

    /// A faulty kernel may have written anywhere, so the next trial is uploaded again.
    pub(crate) fn forget_copies(&self) {
        self.uploaded.take();
    }

    pub(crate) fn load(&self, trial: &Trial, wanted: impl Fn(&TensorDef) -> bool) -> Result<()> {
        for TensorDef { name, .. } in trial
            .computation
            .tensors
            .iter()
            .filter(|tensor| tensor.input.is_some() && wanted(tensor))
        {
            let (buffer, key) = (self.buffer(name)?, (name.clone(), trial.id));
            let copy = self.uploaded.borrow().get(&key).cloned();
            match &copy {
                Some(copy) => buffer.copy_from(copy)?,
                None => self.write(name, &trial.inputs[name])?,
            }
            // Copies only save time, so they never take memory that a workspace may need.
            if copy.is_none()
                && 8 * buffer.len() as u64 <= self.gpu().free_memory()?.saturating_sub(RESERVE)
            {
                let copy = self.gpu().alloc(buffer.len())?;
                copy.copy_from(&buffer)?;
                self.uploaded.borrow_mut().insert(key, copy);
            }
            if self.reordered.borrow().contains_key(name) {
                self.reorder(name)?;
            }
        }
        Ok(())
    }

    /// Brings a filter's reordered copy up to date.
    fn reorder(&self, name: &str) -> Result<Buffer> {
        let new = cudnn::reorder_int8x32_filter(
            &self.handle,
            &self.storage(name)?.spec,
            &self.buffer(name)?,
        )?;
        let mut copies = self.reordered.borrow_mut();
        match copies.get(name) {
            Some(copy) => Ok(copy.copy_from(&new).map(|()| copy.clone())?),
            None => Ok(copies.entry(name.to_owned()).or_insert(new).clone()),
        }
    }
}
