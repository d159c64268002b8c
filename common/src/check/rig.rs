//! A workload's tensors on the GPU, and running the check's trials there.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use check_kernels::Kernels;
use cudnn::{Binding, DataType, Handle, Plan, TensorInfo, TensorRole, VariantPack};
use gpu::{Buffer, Gpu, Nvrtc};
use itertools::Itertools;

use super::bounds::Shortcuts;
use super::checker::{Checker, Ran};
use super::device_reference::DeviceResults;
use super::memory::{self, OTHER_POISON, POISON};
use super::timing::Run;
use super::trial::{HostResults, Trial};
use super::verdict::Verdict;
use crate::device::finding::Finding;
use crate::device::open::RESERVE;
use crate::numbers::dims::{Layout, Storage};
use crate::numbers::dtype::DType;
use crate::ops::tensor::{TensorDef, Tensors};
use crate::ops::workload::DeviceFormula;
use crate::require;

/// One run to check.
pub struct Job<'a> {
    /// The workload's outputs that it writes, each with the shortcuts declared for it.
    pub outputs: Vec<(&'a str, Shortcuts)>,
    /// Other memory that it writes: workspaces and intermediate tensors.
    pub scratch: Vec<(&'a str, Buffer)>,
    pub run: Run<'a>,
}

impl<'a> Job<'a> {
    /// A run that has no scratch memory and takes no shortcuts.
    pub fn new(outputs: &[&'a str], run: Run<'a>) -> Self {
        let outputs = outputs.iter().map(|&name| (name, Shortcuts::default())).collect();
        Job { outputs, scratch: Vec::new(), run }
    }

    pub fn names(&self) -> Vec<&'a str> {
        self.outputs.iter().map(|(name, _)| *name).collect()
    }
}

pub struct Rig {
    pub handle: Handle,
    pub checker: Rc<Checker>,
    buffers: RefCell<BTreeMap<String, Buffer>>,
    workspace: RefCell<Buffer>,
    /// Tensors that are not in their workload's layout now.
    layouts: RefCell<BTreeMap<String, Layout>>,
    /// Each trial's inputs, so that changing trials costs only a copy on the device.
    uploaded: RefCell<BTreeMap<(&'static str, u64), Buffer>>,
    device_reference: OnceCell<(Kernels, DeviceFormula)>,
    device_results: RefCell<BTreeMap<u64, DeviceResults>>,
}

impl Rig {
    /// Allocates every tensor, and uploads the user's inputs.
    pub fn new(handle: &Handle, checker: Rc<Checker>) -> Result<Rig> {
        let gpu = handle.gpu();
        let (free, needed) = (gpu.free_memory()?, checker.workload.bytes().saturating_add(RESERVE));
        if free < needed {
            return Err(Finding::gpu_busy(gpu.info(), free, needed).into());
        }
        let rig = Rig {
            handle: handle.clone(),
            checker,
            buffers: RefCell::default(),
            workspace: memory::guarded(gpu, 0)?.into(),
            layouts: RefCell::default(),
            uploaded: RefCell::default(),
            device_reference: OnceCell::new(),
            device_results: RefCell::default(),
        };
        for TensorDef { name, storage, .. } in &rig.checker.tensors {
            rig.buffer_or_new(name, storage.bytes())?;
        }
        rig.load(rig.checker.given()?, |_| true).map(|()| rig)
    }

    pub fn gpu(&self) -> &Gpu {
        self.handle.gpu()
    }

    pub fn buffer(&self, name: &str) -> Result<Buffer> {
        let found = self.buffers.borrow().get(name).cloned();
        found.with_context(|| format!("the workload has no tensor {name}"))
    }

    /// The memory of a tensor, allocated now if the workload does not have it.
    pub fn buffer_or_new(&self, name: &str, bytes: u64) -> Result<Buffer> {
        if self.buffer(name).is_err() {
            self.buffers.borrow_mut().insert(name.to_owned(), memory::guarded(self.gpu(), bytes)?);
        }
        self.buffer(name)
    }

    /// Scratch memory for a plan. Plans run one at a time, so they all share it.
    pub fn workspace(&self, bytes: u64) -> Result<Buffer> {
        if (self.workspace.borrow().len() as u64) < bytes {
            self.workspace.replace(memory::guarded(self.gpu(), bytes)?);
        }
        Ok(self.workspace.borrow().slice(0..bytes as usize)?)
    }

    /// The largest workspace that can be had now.
    pub fn room_for_workspace(&self) -> Result<u64> {
        let free = self.gpu().free_memory()?.saturating_sub(RESERVE);
        Ok(free.max(self.workspace.borrow().len() as u64))
    }

    /// Ties a plan to the buffers and constants that have its tensors' names, and to the workspace.
    /// Some tensors may have buffers of the caller's `instead`.
    pub fn bind(&self, plan: &Plan, instead: &[(&str, Buffer)]) -> Result<VariantPack> {
        let constants = self.checker.workload.constants();
        let value = |tensor: &TensorInfo| -> Result<Binding> {
            if let Some((_, buffer)) = instead.iter().find(|(name, _)| *name == tensor.name) {
                return Ok(buffer.into());
            }
            if plan.graph().steers(tensor) {
                let values = self.read(&tensor.name)?.into_iter().map(|value| value as i32);
                return Ok(values.collect_vec().into());
            }
            match constants.iter().find(|(name, _)| *name == tensor.name) {
                Some(&(_, number)) => self.constant(tensor, number),
                None => Ok(self.buffer_or_new(&tensor.name, tensor.spec.bytes())?.into()),
            }
        };
        let values =
            plan.graph().bound_tensors().map(|tensor| anyhow::Ok((tensor.uid, value(tensor)?)));
        let values: Vec<_> = values.try_collect()?;
        Ok(plan.bind(values, &self.workspace(plan.workspace_bytes())?)?)
    }

    fn constant(
        &self,
        TensorInfo { name, spec, role, .. }: &TensorInfo,
        number: f64,
    ) -> Result<Binding> {
        let dtype = DType::ALL.iter().find(|&&dtype| spec.dtype() == dtype.into());
        Ok(match (role, spec.dtype(), self.buffer(name)) {
            (TensorRole::Scalar, DataType::I32 | DataType::I64, _) => (number as i64).into(),
            (TensorRole::Scalar, ..) => number.into(),
            (.., Ok(filled)) => filled.into(),
            (_, DataType::I64, _) => {
                let buffer = self.buffer_or_new(name, spec.bytes())?;
                buffer.write(&(number as i64).to_le_bytes()).map(|()| buffer)?.into()
            }
            _ => {
                let dtype =
                    dtype.with_context(|| format!("{name} has a type that cannot be filled"))?;
                let (buffer, mut one) =
                    (self.buffer_or_new(name, spec.bytes())?, vec![0; dtype.bytes()]);
                dtype.encode(number, &mut one);
                buffer.write(&one.repeat(buffer.len() / one.len())).map(|()| buffer)?.into()
            }
        })
    }

    /// A tensor's values as they are on the GPU now, in logical order.
    pub fn read(&self, name: &str) -> Result<Vec<f64>> {
        Ok(self.storage(name)?.unpack(&self.buffer(name)?.read()?))
    }

    /// Like [`Self::read`], for several.
    pub fn read_all(&self, names: &[&str]) -> Result<Tensors> {
        names.iter().map(|name| Ok((self.checker.tensor(name)?.name, self.read(name)?))).collect()
    }

    /// Replaces a tensor's values, until the next check.
    pub fn write(&self, name: &str, values: &[f64]) -> Result<()> {
        Ok(self.buffer(name)?.write(&self.storage(name)?.pack(values))?)
    }

    /// Moves tensors to another layout, for a provider that needs it. Outputs lose their values.
    pub fn relayout(&self, names: &[&str], layout: Layout) -> Result<()> {
        for &name in names {
            if self.storage(name)?.layout != layout {
                self.layouts.borrow_mut().insert(name.to_owned(), layout);
                self.uploaded.borrow_mut().retain(|(tensor, _), _| *tensor != name);
                self.load(self.checker.given()?, |tensor| tensor.name == name)?;
            }
        }
        Ok(())
    }

    /// From now on, checks against the workload's reference on the GPU.
    pub fn use_device_reference(&self, nvrtc: &Nvrtc) -> Result<()> {
        let (workload, kernels) = (&self.checker.workload, Kernels::compile(self.gpu(), nvrtc)?);
        let formula = workload.device_reference();
        require!(formula.is_some(), "there is no --reference device for {}", workload.flags());
        formula.map(|formula| self.device_reference.set((kernels, formula)));
        Ok(())
    }

    /// The job of a chain of packs: what they write, and what their notes declare.
    pub fn job<'a>(&self, packs: &'a [VariantPack], run: Run<'a>) -> Result<Job<'a>> {
        let (plans, mut job) =
            (packs.iter().map(|pack| pack.plan().clone()).collect_vec(), Job::new(&[], run));
        for graph in packs.iter().map(|pack| pack.plan().graph()) {
            for TensorInfo { name, .. } in
                graph.bound_tensors().filter(|tensor| graph.writes(tensor))
            {
                let shortcuts =
                    Shortcuts::behind(name, &plans, self.checker.workload.intermediates());
                match self.checker.tensor(name) {
                    Ok(_) => job.outputs.push((name, shortcuts)),
                    Err(_) => job.scratch.push((name, self.buffer(name)?)),
                }
            }
        }
        // The packs of a chain share one workspace, so the guard goes after the largest.
        let largest =
            packs.iter().map(VariantPack::workspace).max_by_key(|workspace| workspace.len());
        job.scratch.extend(largest.map(|workspace| ("the workspace", workspace.clone())));
        Ok(job)
    }

    /// Runs the job on each trial. Afterwards the user's inputs and their results are on the GPU.
    pub fn check(&self, job: &Job) -> Result<Verdict> {
        self.checker.check(&job.outputs, &|trial| self.run(job, trial))
    }

    /// Dumps the inputs on which a job fails, with its results. The user's own may not show the fault.
    pub fn dump_failure(&self, job: &Job, folder: &Path) -> Result<()> {
        self.check(job)?;
        let Some(trial) = self.checker.witness() else { return Ok(()) };
        self.run_over(POISON, job, &trial)?;
        self.checker.dump(folder, &trial, &self.read_all(&job.names())?)?;
        self.load(self.checker.given()?, |_| true)
    }

    /// Runs once more from the user's inputs as they are now, less what earlier runs have updated.
    pub fn run_afresh(&self, run: Run) -> Result<()> {
        self.load(self.checker.given()?, |tensor| tensor.output.is_some())?;
        Ok(run()?)
    }

    /// Whether several more runs give the same bits in `outputs`.
    pub fn repeats(&self, outputs: &[&str], runs: usize, run: Run) -> Result<bool> {
        let bits = |_| self.run_afresh(run).and_then(|()| self.bytes_of(outputs));
        (0..runs).map(bits).process_results(|mut results| results.all_equal())
    }

    fn run(&self, job: &Job, trial: &Rc<Trial>) -> Result<Ran> {
        let outputs: Vec<_> =
            job.names().iter().map(|name| self.checker.tensor(name)).try_collect()?;
        let mut stray = self.run_over(POISON, job, trial)?;
        for output in outputs.iter().filter(|output| output.storage.dtype.roundoff() == 0.0) {
            let first = self.read(output.name)?;
            stray = stray.or(self.run_over(OTHER_POISON, job, trial)?);
            let (name, count) = (output.name, first.len());
            let changed = first.iter().zip(self.read(name)?).filter(|(a, b)| *a != b).count();
            let fault = format!("{changed} of {count} elements of {name} are not written, or vary");
            stray = stray.or((changed > 0).then_some(fault));
        }
        let Some(on_device) = self.device_results.borrow().get(&trial.id).cloned() else {
            let names =
                job.names().into_iter().chain(self.checker.workload.intermediates().to_vec());
            let actual = self.read_all(&names.unique().collect_vec())?;
            return Ok((Box::new(HostResults::new(trial, actual)), stray));
        };
        Ok((Box::new(on_device), stray))
    }

    /// Loads a trial, poisons what the job writes, runs it, and looks at the guard bands.
    fn run_over(&self, poison: u8, job: &Job, trial: &Rc<Trial>) -> Result<Option<String>> {
        let mut written = job.scratch.clone();
        for name in job.names() {
            written.push((name, self.buffer(name)?));
        }
        written.iter().try_for_each(|(_, buffer)| memory::poison(buffer, poison))?;
        self.load(trial, |_| true)?;
        self.compute_on_device(trial)?;
        (job.run)()?;
        self.gpu().synchronize()?;
        let damage = written.iter().map(|(name, buffer)| memory::damage_around(name, buffer));
        Ok(damage.filter_map(Result::transpose).next().transpose()?)
    }

    fn load(&self, trial: &Trial, wanted: impl Fn(&TensorDef) -> bool) -> Result<()> {
        for tensor in
            self.checker.tensors.iter().filter(|tensor| tensor.input.is_some() && wanted(tensor))
        {
            let (buffer, key) = (self.buffer(tensor.name)?, (tensor.name, trial.id));
            if let Some(copy) = self.uploaded.borrow().get(&key) {
                buffer.copy_from(copy)?;
                continue;
            }
            self.write(tensor.name, &trial.inputs[tensor.name])?;
            // Copies only save time, so they never take memory that a workspace may need.
            if 8 * buffer.len() as u64 <= self.gpu().free_memory()?.saturating_sub(RESERVE) {
                let copy = self.gpu().alloc(buffer.len())?;
                copy.copy_from(&buffer)?;
                self.uploaded.borrow_mut().insert(key, copy);
            }
        }
        Ok(())
    }

    fn compute_on_device(&self, trial: &Rc<Trial>) -> Result<()> {
        let is_new = !self.device_results.borrow().contains_key(&trial.id);
        if let Some((kernels, formula)) = self.device_reference.get().filter(|_| is_new) {
            let buffer = |name: &str| self.buffer(name);
            let expected = formula(kernels, &buffer)?;
            let results = DeviceResults::new(trial.clone(), kernels.clone(), expected, &buffer)?;
            self.device_results.borrow_mut().insert(trial.id, results);
        }
        Ok(())
    }

    fn bytes_of(&self, names: &[&str]) -> Result<Vec<Vec<u8>>> {
        names.iter().map(|name| Ok(self.buffer(name)?.read()?)).collect()
    }

    fn storage(&self, name: &str) -> Result<Storage> {
        let mut storage = self.checker.tensor(name)?.storage.clone();
        storage.layout = self.layouts.borrow().get(name).copied().unwrap_or(storage.layout);
        Ok(storage)
    }
}
