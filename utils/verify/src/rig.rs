//! Running the check's trials on the GPU.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use cudnn::{Handle, Result, TensorInfo, VariantPack};
use gpu::{Buffer, Nvrtc};
use itertools::Itertools;

use crate::accuracy::Precision;
use crate::bounds::Shortcuts;
use crate::checker::Checker;
use crate::device::{Kernels, View};
use crate::draw::Tensors;
use crate::evaluate::{self, Evaluation, Intermediates, Values};
use crate::memory::{self, Memory, OTHER_POISON, POISON, RESERVE};
use crate::results::Results;
use crate::seen::{Seen, Written};
use crate::summary::is_undefined;
use crate::tensor::TensorDef;
use crate::trial::{Trial, relative_error};
use crate::value::Value;
use crate::verdict::Verdict;

/// Tensors up to this size are cheap to copy and to read back.
const SMALL_BYTES: usize = 16 << 20;

/// Work that queues on the GPU's stream.
pub type Launch<'a> = &'a dyn Fn() -> Result<()>;

/// One run to check.
pub struct Job<'a> {
    /// The outputs that it writes, each with the shortcuts declared for it.
    pub outputs: Vec<(&'a str, Shortcuts)>,
    /// Other memory that it writes: workspaces and intermediate tensors.
    pub scratch: Vec<(&'a str, Buffer)>,
    /// It runs once for each trial.
    pub launch: Launch<'a>,
}

impl<'a> Job<'a> {
    /// A run that has no scratch memory and takes no shortcuts.
    pub fn new(outputs: &[&'a str], launch: Launch<'a>) -> Self {
        let outputs = outputs.iter().map(|&name| (name, Shortcuts::default())).collect();
        Job { outputs, scratch: Vec::new(), launch }
    }

    /// The names of its outputs.
    pub fn names(&self) -> Vec<&'a str> {
        self.outputs.iter().map(|(name, _)| *name).collect()
    }
}

/// A checker with its tensors on a GPU.
pub struct Rig {
    /// It has the trials.
    pub checker: Rc<Checker>,
    /// What a job must read and write.
    pub memory: Memory,
    kernels: OnceCell<Kernels>,
    /// The last for each trial that the GPU has evaluated.
    references: RefCell<BTreeMap<u64, Reference>>,
    seen: Seen<Results>,
}

struct Reference {
    /// The bytes of the intermediates that it was evaluated from.
    intermediates: Vec<Vec<u8>>,
    expected: Rc<Values>,
}

impl Rig {
    /// Allocates every tensor, and uploads the user's inputs.
    pub fn new(handle: &Handle, checker: Rc<Checker>) -> Result<Rig> {
        let memory = Memory::new(handle, checker.given()?.clone())?;
        let (kernels, references, seen) = Default::default();
        Ok(Rig { checker, memory, kernels, references, seen })
    }

    /// From now on the GPU evaluates the reference and compares, if that [suits it](crate::Computation::suits_gpu)
    /// and it has the memory. Says whether it does.
    pub fn evaluate_on_gpu(&self, nvrtc: &Nvrtc) -> Result<bool> {
        let (computation, gpu) = (&self.checker.computation, self.memory.gpu());
        let outputs = computation.tensors.iter().filter(|tensor| tensor.output.is_some());
        let values = outputs.map(|tensor| 3 * tensor.storage.elements()).sum::<u64>()
            + computation.virtual_values();
        if self.kernels.get().is_none()
            && computation.suits_gpu()
            && 8 * values + RESERVE <= gpu.free_memory()?
        {
            self.kernels.set(Kernels::new(gpu, nvrtc)?).ok();
        }
        Ok(self.kernels.get().is_some())
    }

    /// The job of a chain of packs: what they write, and what their notes declare.
    pub fn job<'a>(&self, packs: &'a [VariantPack], launch: Launch<'a>) -> Result<Job<'a>> {
        let (plans, mut job) =
            (packs.iter().map(|pack| pack.plan().clone()).collect_vec(), Job::new(&[], launch));
        let computation = &self.checker.computation;
        for (pack, graph) in packs.iter().map(|pack| (pack, pack.plan().graph())) {
            for TensorInfo { name, .. } in
                graph.bound_tensors().filter(|tensor| graph.writes(tensor))
            {
                match computation.tensor(name) {
                    Ok(_) => job
                        .outputs
                        .push((name, Shortcuts::behind(name, &plans, &computation.intermediates))),
                    Err(_) => job.scratch.push((name, pack.buffer(&**name)?.clone())),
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
        let verdict = self.checker.check(&job.outputs, &|trial| self.run(job, trial))?;
        if !verdict.passed() {
            self.references.take();
            self.memory.forget_copies();
            self.memory.load(self.checker.given()?, |tensor| tensor.output.is_none())?;
        }
        Ok(verdict)
    }

    /// How accurate these outputs are as they lie in memory now. What wrote them has passed [`Self::check`].
    pub fn judge(&self, outputs: &[(&str, Shortcuts)]) -> Result<Verdict> {
        let names = outputs.iter().map(|(name, _)| *name).collect_vec();
        self.checker.judge(outputs, &self.results(&names, self.checker.given()?)?)
    }

    /// The relative L2 error of an output as it is now, with nothing taken from a run on the way.
    pub fn error_from_inputs(&self, output: &str) -> Result<f64> {
        let (trial, actual) = (self.checker.given()?, self.memory.read(output)?);
        let Some(kernels) = self.kernels.get() else { return trial.error_of(output, &actual) };
        let expected = self.evaluate(trial, kernels, Intermediates::Unrounded)?;
        let expected = expected
            .get(output)
            .ok_or_else(|| cudnn::Error::Invalid(format!("{output} is no output")))?;
        Ok(relative_error(&actual, expected.on_host()?))
    }

    /// Writes the user's inputs, and these outputs as they are now.
    pub fn dump(&self, folder: &Path, outputs: &[&str]) -> Result<()> {
        self.dump_of(self.checker.given()?, folder, outputs)
    }

    /// Dumps the inputs on which a job fails, with its results. The user's own may not show the fault.
    pub fn dump_failure(&self, job: &Job, folder: &Path) -> Result<()> {
        self.check(job)?;
        let Some(trial) = self.checker.witness() else { return Ok(()) };
        self.run_over(POISON, job, &trial)?;
        self.dump_of(&trial, folder, &job.names())?;
        self.memory.load(self.checker.given()?, |_| true)
    }

    /// Runs once more from the user's inputs as they are now, less what earlier runs have updated.
    pub fn run_afresh(&self, launch: Launch) -> Result<()> {
        self.memory.load(self.checker.given()?, |tensor| tensor.output.is_some())?;
        launch()
    }

    /// Whether several more runs give the same bits in `outputs`.
    pub fn repeats(&self, outputs: &[&str], runs: usize, launch: Launch) -> Result<bool> {
        let buffers: Vec<_> = outputs.iter().map(|name| self.memory.buffer(name)).try_collect()?;
        // On a shared GPU each wait costs a turn, so small results are set aside and read at the end.
        let is_small = buffers.iter().map(Buffer::len).sum::<usize>() <= SMALL_BYTES;
        let set_aside = |buffer: &Buffer| {
            let copy = self.memory.gpu().alloc(buffer.len())?;
            copy.copy_from(buffer).map(|()| copy)
        };
        let run = |_| -> Result<Vec<Buffer>> {
            self.run_afresh(launch)?;
            Ok(if is_small {
                buffers.iter().map(set_aside).try_collect()?
            } else {
                buffers.clone()
            })
        };
        let read = |buffers: Result<Vec<Buffer>>| -> Result<Vec<Vec<u8>>> {
            Ok(buffers?.iter().map(Buffer::read).try_collect()?)
        };
        let batches = (0..runs).chunks(if is_small { runs.max(1) } else { 1 });
        let results = batches.into_iter().flat_map(|batch| batch.map(run).collect_vec());
        results.map(read).process_results(|mut results| results.all_equal())
    }

    fn dump_of(&self, trial: &Rc<Trial>, folder: &Path, outputs: &[&str]) -> Result<()> {
        let (results, mut defined) = (self.results(outputs, trial)?, Tensors::new());
        for &name in outputs {
            let (mut values, expected) = (
                self.memory.read(name)?,
                results.expected(self.checker.computation.tensor(name)?)?,
            );
            let both = Arc::make_mut(&mut values).iter_mut().zip(expected.on_host()?.iter());
            both.filter(|(_, expected)| is_undefined(**expected))
                .for_each(|(value, _)| *value = 0.0);
            defined.insert(name.to_owned(), values);
        }
        self.checker.dump(folder, trial, &defined)
    }

    fn run(&self, job: &Job, trial: &Rc<Trial>) -> Result<Results> {
        let mut stray = self.run_over(POISON, job, trial)?;
        for name in job.names() {
            if self.checker.computation.tensor(name)?.storage.dtype().roundoff() == 0.0 {
                let first = self.memory.read(name)?;
                stray = stray.or(self.run_over(OTHER_POISON, job, trial)?);
                let changed = first
                    .iter()
                    .zip(self.memory.read(name)?.iter())
                    .filter(|(a, b)| a != b)
                    .count();
                let fault = format!(
                    "{changed} of {} elements of {name} are not written, or vary",
                    first.len()
                );
                stray = stray.or((changed > 0).then_some(fault));
            }
        }
        let mut results = self.results(&job.names(), trial)?;
        results.stray = stray;
        Ok(results)
    }

    /// Loads a trial, poisons what the job writes, runs it, and looks at the guard bands.
    fn run_over(&self, poison: u8, job: &Job, trial: &Trial) -> Result<Option<String>> {
        let mut written = job.scratch.clone();
        for name in job.names() {
            written.push((name, self.memory.buffer(name)?));
        }
        written.iter().try_for_each(|(_, buffer)| memory::poison(buffer, poison))?;
        self.memory.load(trial, |_| true)?;
        (job.launch)()?;
        self.memory.gpu().synchronize()?;
        let damage = written.iter().map(|(name, buffer)| memory::damage_around(name, buffer));
        Ok(damage.filter_map(Result::transpose).next().transpose()?)
    }

    /// These outputs as they are in memory, beside the trial's reference.
    fn results(&self, outputs: &[&str], trial: &Rc<Trial>) -> Result<Results> {
        let computation = &self.checker.computation;
        let Some(kernels) = self.kernels.get() else {
            let intermediates = computation.intermediates.iter().map(String::as_str);
            return self.results_on_host(outputs.iter().copied().chain(intermediates), trial);
        };
        let actual = |&name: &&str| {
            let view =
                View { buffer: self.memory.buffer(name)?, spec: self.memory.storage(name)?.spec };
            Ok((
                name.to_owned(),
                Value::new(&view.spec.clone(), None, Some((kernels.clone(), view))),
            ))
        };
        let expected = self.reference(trial, kernels)?;
        let actual = outputs.iter().map(actual).collect::<Result<_>>()?;
        Ok(Results::new(trial, expected, actual, Some(kernels.clone())))
    }

    fn results_on_host<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        trial: &Rc<Trial>,
    ) -> Result<Results> {
        let memory = &self.memory;
        let read = |name: &str| {
            Ok((name.to_owned(), memory.storage(name)?.spec, memory.buffer(name)?.read()?))
        };
        let tensors = names.unique().map(read).collect::<Result<_>>()?;
        self.seen.get_or(Written { trial: trial.id, tensors }, |Written { tensors, .. }| {
            let unpack = |(name, _, bytes): (String, _, _)| {
                memory.storage(&name).map(|storage| (name, storage.unpack(bytes)))
            };
            Results::on_host(trial, tensors.into_iter().map(unpack).try_collect()?)
        })
    }

    /// Plans that follow the same forward pass find the same intermediates, and so share a reference.
    fn reference(&self, trial: &Trial, kernels: &Kernels) -> Result<Rc<Values>> {
        let buffers = trial.computation.intermediates.iter().map(|name| self.memory.buffer(name));
        let buffers: Vec<Buffer> = buffers.try_collect()?;
        let stored = |tensor: &TensorDef| self.in_memory(tensor, None, kernels);
        let evaluate =
            || self.evaluate(trial, kernels, Intermediates::Stored(&stored)).map(Rc::new);
        if buffers.iter().map(Buffer::len).sum::<usize>() > SMALL_BYTES {
            return evaluate();
        }
        let intermediates: Vec<_> = buffers.iter().map(Buffer::read).try_collect()?;
        let mut references = self.references.borrow_mut();
        let expected = match references.remove(&trial.id) {
            Some(known) if known.intermediates == intermediates => known.expected,
            _ => evaluate()?,
        };
        references.insert(trial.id, Reference { intermediates, expected: expected.clone() });
        Ok(expected)
    }

    fn evaluate(
        &self,
        trial: &Trial,
        kernels: &Kernels,
        intermediates: Intermediates,
    ) -> Result<Values> {
        // A faulty plan may have written to its inputs. Those that are also outputs hold its results.
        self.memory.load(trial, |tensor| tensor.output.is_none())?;
        let (computation, input) = (&trial.computation, &|tensor: &TensorDef| {
            self.in_memory(tensor, trial.inputs.get(&tensor.name), kernels)
        });
        Evaluation {
            computation,
            input,
            are_exact: trial.is_exact,
            precision: Precision::Reference,
            intermediates,
            kernels: Some(kernels),
        }
        .run()
    }

    /// A tensor as the kernels can read it in place, unless a run has overwritten it or its layout has changed.
    fn in_memory(
        &self,
        TensorDef { name, storage, output, .. }: &TensorDef,
        values: Option<&Arc<Vec<f64>>>,
        kernels: &Kernels,
    ) -> Result<Value> {
        let is_overwritten = values.is_some() && output.is_some();
        if is_overwritten || self.memory.storage(name)?.spec != storage.spec {
            return Ok(evaluate::logical(
                storage,
                &values.cloned().map_or_else(|| self.memory.read(name), Ok)?,
            ));
        }
        let view = View { buffer: self.memory.buffer(name)?, spec: storage.spec.clone() };
        Ok(Value::new(&storage.spec, values.cloned(), Some((kernels.clone(), view))))
    }
}
