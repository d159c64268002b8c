//! A workload's tensors on the GPU, and the check that every run goes through.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cudnn::Handle;
use gpu::{Buffer, Gpu};

use super::Harness;
use super::device::finding::Finding;
use super::device_reference::DeviceReference;
use super::memory::{self, OTHER_POISON, POISON};
use super::timing::Run;
use crate::host::check::{Shortcuts, Verdict};
use crate::host::dims::{Layout, Storage};
use crate::host::dtype::DType;
use crate::host::reference::Reference;
use crate::host::workload::{TensorDef, Tensors};

/// Device memory to leave for cuDNN's kernels and the driver.
pub const RESERVE: u64 = 256 << 20;

/// One run to check.
#[derive(Clone)]
pub struct Job<'a> {
    /// The workload's outputs that it writes.
    pub outputs: Vec<&'a str>,
    /// Other memory that it writes: workspaces and intermediate tensors.
    pub scratch: Vec<(&'a str, Buffer)>,
    pub shortcuts: Shortcuts,
    pub run: Run<'a>,
}

impl<'a> Job<'a> {
    /// A run that has no scratch memory and takes no shortcuts.
    pub fn new(outputs: &[&'a str], run: Run<'a>) -> Self {
        Job { outputs: outputs.to_vec(), scratch: Vec::new(), shortcuts: Shortcuts::default(), run }
    }
}

/// What a lesson gets on a GPU. The inputs are already uploaded.
#[derive(Clone)]
pub struct Bench<'a> {
    pub(super) harness: &'a Harness,
    handle: &'a Handle,
    reference: &'a Reference,
    buffers: RefCell<BTreeMap<String, Buffer>>,
    workspace: RefCell<Buffer>,
    /// Tensors that are not in their workload's layout now.
    layouts: RefCell<BTreeMap<String, Layout>>,
    pub(super) device_reference: OnceCell<DeviceReference>,
}

impl<'a> Bench<'a> {
    pub(super) fn new(harness: &'a Harness, handle: &'a Handle) -> Result<Self> {
        let gpu = handle.gpu();
        let (free, needed) = (gpu.free_memory()?, harness.workload.bytes().saturating_add(RESERVE));
        if free < needed {
            return Err(Finding::gpu_busy(gpu.info(), free, needed).into());
        }
        let reference = harness.reference()?;
        let mut buffers = BTreeMap::new();
        for TensorDef { name, storage, .. } in reference.tensors() {
            let buffer = memory::guarded(gpu, storage.bytes())?;
            if let Some(values) = reference.inputs().get(name) {
                buffer.write(&storage.pack(values))?;
            }
            buffers.insert(name.to_string(), buffer);
        }
        Ok(Bench {
            harness,
            handle,
            reference,
            buffers: buffers.into(),
            workspace: memory::guarded(gpu, 0)?.into(),
            layouts: RefCell::default(),
            device_reference: OnceCell::new(),
        })
    }

    /// The same memory and reference, with results recorded in a comparison's section.
    pub fn for_section<'b>(&'b self, harness: &'b Harness) -> Bench<'b> {
        Bench { harness, ..self.clone() }
    }

    pub fn handle(&self) -> &'a Handle {
        self.handle
    }

    pub fn device(&self) -> &'a Gpu {
        self.handle.gpu()
    }

    /// The inputs and the right outputs, on the host.
    pub fn reference(&self) -> &'a Reference {
        self.reference
    }

    /// The memory of a tensor.
    pub fn buffer(&self, name: &str) -> Result<Buffer> {
        self.buffers
            .borrow()
            .get(name)
            .cloned()
            .with_context(|| format!("the workload has no tensor {name}"))
    }

    /// The memory of several tensors.
    pub fn buffers<const N: usize>(&self, names: [&str; N]) -> Result<[Buffer; N]> {
        let buffers = names.iter().map(|name| self.buffer(name)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| buffers[index].clone()))
    }

    /// The memory of a tensor, allocated now if the workload does not have it.
    pub fn buffer_or_new(&self, name: &str, bytes: u64) -> Result<Buffer> {
        if self.buffer(name).is_err() {
            self.buffers
                .borrow_mut()
                .insert(name.to_owned(), memory::guarded(self.device(), bytes)?);
        }
        self.buffer(name)
    }

    /// Scratch memory for a plan. Plans run one at a time, so they all share it.
    pub fn workspace(&self, bytes: u64) -> Result<Buffer> {
        if (self.workspace.borrow().len() as u64) < bytes {
            self.workspace.replace(memory::guarded(self.device(), bytes)?);
        }
        Ok(self.workspace.borrow().slice(0..bytes as usize)?)
    }

    /// The largest workspace that can be had now.
    pub fn room_for_workspace(&self) -> Result<u64> {
        Ok(self
            .device()
            .free_memory()?
            .saturating_sub(RESERVE)
            .max(self.workspace.borrow().len() as u64))
    }

    /// The workload's tensor with this name.
    pub fn tensor(&self, name: &str) -> Result<&'a TensorDef> {
        let found = self.reference.tensors().iter().find(|tensor| tensor.name == name);
        found.with_context(|| format!("the workload has no tensor {name}"))
    }

    /// A tensor's values as they are on the GPU now, in logical order.
    pub fn read(&self, name: &str) -> Result<Vec<f64>> {
        Ok(self.storage(name)?.unpack(&self.buffer(name)?.read()?))
    }

    /// Replaces a tensor's values on the GPU. The reference does not follow.
    pub fn write(&self, name: &str, values: &[f64]) -> Result<()> {
        Ok(self.buffer(name)?.write(&self.storage(name)?.pack(values))?)
    }

    /// Adds a tensor of ones that is not the workload's.
    pub fn add_ones(&self, name: &str, dtype: DType, count: u64) -> Result<()> {
        let mut one = vec![0; dtype.bytes()];
        dtype.encode(1.0, &mut one);
        let ones = one.repeat(count as usize);
        Ok(self.buffer_or_new(name, ones.len() as u64)?.write(&ones)?)
    }

    /// Moves tensors to another layout, for a provider that needs it. Outputs lose their values.
    pub fn relayout(&self, names: &[&str], layout: Layout) -> Result<()> {
        for name in names {
            if self.storage(name)?.layout != layout {
                self.layouts.borrow_mut().insert(name.to_string(), layout);
                self.reference
                    .inputs()
                    .get(name)
                    .map(|values| self.write(name, values))
                    .transpose()?;
            }
        }
        Ok(())
    }

    fn storage(&self, name: &str) -> Result<Storage> {
        let mut storage = self.tensor(name)?.storage.clone();
        storage.layout = self.layouts.borrow().get(name).copied().unwrap_or(storage.layout);
        Ok(storage)
    }

    /// Poisons what the job writes, runs it, and checks the guard bands and every output.
    ///
    /// The caller records the verdict. An error means that the job did not run to its end.
    pub fn check(&self, job: &Job) -> Result<Verdict> {
        anyhow::ensure!(!job.outputs.is_empty(), "the run writes none of the workload's outputs");
        let (mut written, mut outputs) = (job.scratch.clone(), Vec::new());
        for name in &job.outputs {
            written.push((name, self.buffer(name)?));
            outputs.push(self.tensor(name)?);
        }
        let has_int8 = outputs.iter().any(|output| output.storage.dtype == DType::I8);
        let mut verdict = Verdict::default();
        for poison in [POISON].into_iter().chain(has_int8.then_some(OTHER_POISON)) {
            written.iter().try_for_each(|(_, buffer)| memory::arm(buffer, poison))?;
            (job.run)()?;
            self.device().synchronize()?;
            for (name, buffer) in &written {
                verdict =
                    verdict.and(Verdict { rel_error: 0.0, fault: memory::trespass(name, buffer)? });
            }
            let following = self.reference.following(|name| self.read(name))?;
            let reference = following.as_ref().unwrap_or(self.reference);
            for output in &outputs {
                verdict = verdict.and(match self.device_reference.get() {
                    Some(on_device) => {
                        on_device.judge(&self.buffer(output.name)?, job.shortcuts)?
                    }
                    None => reference.judge(output, &self.read(output.name)?, job.shortcuts),
                });
            }
            if !verdict.passed() {
                return Ok(verdict);
            }
        }
        self.harness.update(|report| report.verified += 1);
        Ok(verdict)
    }

    /// Whether several more runs give the same bits in `outputs`.
    pub fn repeats(&self, outputs: &[&str], runs: usize, run: Run) -> Result<bool> {
        let bits = |_| {
            run()?;
            outputs.iter().map(|name| Ok(self.buffer(name)?.read()?)).collect::<Result<Vec<_>>>()
        };
        itertools::process_results((0..runs).map(bits), |mut results| {
            itertools::Itertools::all_equal(&mut results)
        })
    }

    /// Under `--dump`, writes these outputs as they are on the GPU now.
    pub fn dump(&self, outputs: &[&str]) -> Result<()> {
        self.harness.dump(|| {
            outputs
                .iter()
                .map(|name| Ok((self.tensor(name)?.name, self.read(name)?)))
                .collect::<Result<Tensors>>()
        })
    }
}
