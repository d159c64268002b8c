//! The check, in two parts: is a result right, and how accurate is it?
//!
//! The first runs inputs on which rounding cannot matter, and so needs to know nothing of the engine.
//! The second runs the user's inputs, against the bound that the plan's notes imply.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::bounds::{Bounds, Expectation, Shortcuts};
use super::inputs::{self, Fill, Kind};
use super::limits;
use super::trial::{HostResults, Results, Trial};
use super::verdict::{Differences, Verdict};
use crate::numbers::dtype::DType;
use crate::numbers::npy;
use crate::ops::tensor::{Draw, Exactness, TensorDef, Tensors};
use crate::ops::workload::Workload;
use crate::{Invalid, require};

/// With this few products in a sum, even a transform's error stays under half of one.
const SPARSE_BUDGET: u64 = 16;
/// With a relative error above this, not even the first digit can be trusted.
const NO_DIGIT: f64 = 0.1;
/// A tiny problem's outputs may all be zero by chance, so other inputs are tried this often.
const REDRAWS: u64 = 24;

/// Runs a trial's inputs. Beside the results, it tells of memory that was wrongly written or left.
pub type Machine<'a> = &'a dyn Fn(&Rc<Trial>) -> Result<Ran>;
pub type Ran = (Box<dyn Results>, Option<String>);

/// Where the user's inputs come from.
#[derive(Debug, Clone)]
pub struct Source {
    pub seed: u64,
    pub fill: Fill,
    pub load: Option<PathBuf>,
}

/// A workload with its trials, each made when it is first needed.
pub struct Checker {
    pub workload: Arc<dyn Workload>,
    pub tensors: Vec<TensorDef>,
    source: Source,
    trials: [OnceCell<Rc<Trial>>; 3],
    cautions: RefCell<BTreeSet<String>>,
    witness: RefCell<Option<Rc<Trial>>>,
}

/// One output on its way through the check.
struct Subject<'a> {
    tensor: &'a TensorDef,
    shortcuts: Shortcuts,
    /// It passed the first part, and that could have failed.
    is_right: bool,
    /// It was off by fractions there, as only a transform is.
    is_transformed: bool,
    /// Some trial could have failed it.
    is_tested: bool,
    /// Why its result on the user's inputs says little, though it is within its bounds.
    caution: Option<String>,
}

impl Checker {
    pub fn new(workload: Arc<dyn Workload>, source: Source) -> Checker {
        let (trials, cautions, witness) = Default::default();
        Checker { tensors: workload.tensors(), workload, source, trials, cautions, witness }
    }

    /// Where the user's inputs, or their results so far, did not fit their types.
    pub fn cautions(&self) -> Vec<String> {
        self.cautions.borrow().iter().cloned().collect()
    }

    /// The inputs on which the last check failed. They are the user's if those showed the fault.
    pub fn witness(&self) -> Option<Rc<Trial>> {
        self.witness.borrow().clone()
    }

    pub fn tensor(&self, name: &str) -> Result<&TensorDef> {
        let found = self.tensors.iter().find(|tensor| tensor.name == name);
        found.with_context(|| format!("the workload has no tensor {name}"))
    }

    /// The user's inputs: loaded, or drawn from the seed.
    pub fn given(&self) -> Result<&Rc<Trial>> {
        let kind = Kind::Usual(self.source.fill);
        self.trial(0, || match &self.source.load {
            Some(folder) => Ok(inputs::derived(&*self.workload, self.load(folder)?, kind)),
            None => Ok(inputs::generate(&*self.workload, self.source.seed, kind)),
        })
    }

    /// Checks these outputs, each with the shortcuts that are declared for it.
    ///
    /// The machine runs the user's inputs last. An error means that there is no verdict.
    pub fn check(&self, outputs: &[(&str, Shortcuts)], machine: Machine) -> Result<Verdict> {
        anyhow::ensure!(!outputs.is_empty(), "the run writes none of the workload's outputs");
        let mut subjects = Vec::new();
        for &(name, shortcuts) in outputs {
            let tensor = self.tensor(name)?;
            subjects.push(Subject {
                tensor,
                shortcuts,
                is_right: false,
                is_transformed: false,
                is_tested: false,
                caution: None,
            });
        }
        self.witness.take();
        let exact = self.is_it_right(&mut subjects, machine)?;
        let ran = machine(self.given()?)?;
        subjects.iter().try_for_each(|subject| self.mind_range(subject.tensor, &*ran.0))?;
        let mut verdict = how_accurate(&mut subjects, ran)?;
        if verdict.passed() {
            self.cautions
                .borrow_mut()
                .extend(subjects.iter_mut().filter_map(|subject| subject.caution.take()));
        }
        self.note_failure(&verdict, self.given()?);
        verdict.fault = verdict.fault.or(exact
            .fault
            .map(|fault| format!("on the inputs that test whether it is right, {fault}")));
        verdict.wrong.extend(exact.wrong);

        let mut redraws = 0;
        while let Some(untested) =
            subjects.iter().find(|subject| !subject.is_tested && verdict.passed())
        {
            redraws += 1;
            if redraws > REDRAWS {
                bail!(Invalid(format!(
                    "no check of {} could fail with {}: on every input tried, its bound would pass a run that computed nothing",
                    untested.tensor.name,
                    self.workload.flags()
                )));
            }
            let seed = self.source.seed.wrapping_add(redraws);
            let inputs = inputs::generate(&*self.workload, seed, Kind::Usual(Fill::Normal));
            let trial = Trial::new(self.workload.clone(), inputs);
            let Verdict { fault, wrong, .. } = how_accurate(&mut subjects, machine(&trial)?)?;
            (verdict.fault, verdict.wrong) = (fault, wrong);
            self.note_failure(&verdict, &trial);
        }
        if redraws > 0 {
            machine(self.given()?)?;
        }
        Ok(verdict)
    }

    /// Like [`Self::check`], for every output of something that runs on the host.
    pub fn check_on_host(
        &self,
        shortcuts: Shortcuts,
        compute: impl Fn(&Trial) -> Tensors,
    ) -> Result<Verdict> {
        let outputs = self.tensors.iter().filter(|tensor| tensor.output.is_some());
        let with_shortcuts: Vec<_> = outputs.map(|tensor| (tensor.name, shortcuts)).collect();
        self.check(&with_shortcuts, &|trial| {
            Ok((Box::new(HostResults::new(trial, compute(trial))), None))
        })
    }

    /// The second part alone, for one output's values on the user's inputs. It allows narrow sums.
    pub fn judge(&self, name: &str, values: &[f64], shortcuts: Shortcuts) -> Result<Verdict> {
        let tensor = self.tensor(name)?;
        let results = HostResults::new(self.given()?, [(tensor.name, values.to_vec())].into());
        let subject = Subject {
            tensor,
            shortcuts,
            is_right: true,
            is_transformed: false,
            is_tested: true,
            caution: None,
        };
        how_accurate(&mut [subject], (Box::new(results), None))
    }

    /// Writes a trial's inputs and these outputs. A tensor that is both has its input's name.
    pub fn dump(&self, folder: &Path, trial: &Trial, outputs: &Tensors) -> Result<()> {
        // Inputs that were loaded from this folder stay as the user wrote them, unrounded.
        let real = |folder: &Path| folder.canonicalize().ok();
        let is_source = self.source.load.as_deref().is_some_and(|load| real(load) == real(folder));
        if is_source && trial.id != self.given()?.id {
            return Ok(());
        }
        for TensorDef { name, storage, output, updates, .. } in &self.tensors {
            let is_updated = *updates == Some(name);
            let is_read = !is_source && (output.is_none() || is_updated);
            if let Some(values) = trial.inputs.get(name).filter(|_| is_read) {
                npy::write(&folder.join(format!("{name}.npy")), storage, values)?;
            }
            if let Some(values) = outputs.get(name).filter(|_| output.is_some()) {
                let next = if is_updated { "_next" } else { "" };
                npy::write(&folder.join(format!("{name}{next}.npy")), storage, values)?;
            }
        }
        Ok(())
    }

    fn note_failure(&self, verdict: &Verdict, trial: &Rc<Trial>) {
        if !verdict.passed() {
            self.witness.replace(Some(trial.clone()));
        }
    }

    fn load(&self, folder: &Path) -> Result<Tensors> {
        let is_users = |tensor: &&TensorDef| {
            let is_ours = |draw: &Draw| matches!(draw, Draw::Derived | Draw::Given(_));
            tensor.input.as_ref().is_some_and(|input| !is_ours(&input.usual))
        };
        let read = |TensorDef { name, storage, .. }: &TensorDef| {
            let (values, lost) = npy::read(&folder.join(format!("{name}.npy")), storage)?;
            let (dtype, count) = (storage.dtype, values.len());
            // Any bell-shaped data has a few values that are too small for a narrow type.
            let (how, harmless) = match dtype.roundoff() {
                0.0 => ("have fractions, and were rounded", 0),
                _ => ("are too small, and became zero", count / 100),
            };
            let caution = format!("{lost} of {count} values of {name} {how} in {dtype}");
            self.cautions.borrow_mut().extend((lost > harmless).then_some(caution));
            Ok((*name, values))
        };
        // Lengths and page tables stay the problem's own: cuDNN would follow wrong ones out of bounds.
        let given = self
            .tensors
            .iter()
            .filter_map(|tensor| Some(Ok((tensor.name, inputs::given(tensor)?))));
        self.tensors.iter().filter(is_users).map(read).chain(given).collect()
    }

    /// An element that overflows or vanishes agrees with its reference whatever went into it.
    fn mind_range(&self, output: &TensorDef, results: &dyn Results) -> Result<()> {
        let (name, dtype) = (output.name, output.storage.dtype);
        let magnitude = results.magnitude(output)?;
        // Our own inputs saturate a few integers on purpose, to test the clamp.
        let may_saturate = dtype == DType::I8 && self.source.load.is_none();
        let size = if may_saturate { magnitude.rms } else { magnitude.peak };
        let how = match dtype.round(size) {
            0.0 if size > f64::MIN_POSITIVE => "are too small for",
            stored if (stored - size).abs() > 0.5 + size / 8.0 => "overflow",
            _ => return Ok(()),
        };
        let peak = magnitude.peak;
        self.cautions.borrow_mut().insert(format!(
            "results in {name} {how} {dtype}, and show little: the largest is {peak:.1e}"
        ));
        Ok(())
    }

    fn trial(&self, slot: usize, inputs: impl FnOnce() -> Result<Tensors>) -> Result<&Rc<Trial>> {
        if let Some(trial) = self.trials[slot].get() {
            return Ok(trial);
        }
        limits::require_on_host(&*self.workload, 1)?;
        let trial = Trial::new(self.workload.clone(), inputs()?);
        Ok(self.trials[slot].get_or_init(|| trial))
    }

    fn exact(&self, slot: usize, budget: u64) -> Result<&Rc<Trial>> {
        self.trial(slot, || {
            Ok(inputs::generate(&*self.workload, self.source.seed, Kind::Exact { budget }))
        })
    }

    /// As many products as keep a sum, at eight standard deviations, among the type's whole numbers.
    fn dense_budget(&self) -> u64 {
        let budget = |tensor: &TensorDef| match tensor.storage.dtype {
            // FP8 is summed more widely than it is stored, so a rounded result can still be exact.
            DType::F8 => 64,
            DType::Bf16 => 1 << 10,
            _ => 1 << 16,
        };
        self.tensors.iter().map(budget).min().unwrap_or(SPARSE_BUDGET)
    }

    /// The first part. Sums that were rounded or transformed get a second chance, on fewer products.
    fn is_it_right(&self, subjects: &mut [Subject], machine: Machine) -> Result<Verdict> {
        let has_exact_form = |subject: &&mut Subject| {
            matches!(subject.exactness(), Exactness::Whole | Exactness::Near)
        };
        let mut open: Vec<_> = subjects.iter_mut().filter(has_exact_form).collect();
        let mut verdict = Verdict::default();
        for (slot, budget) in [(1, self.dense_budget()), (2, SPARSE_BUDGET)] {
            if open.is_empty() || !verdict.passed() {
                break;
            }
            let ((results, stray), is_last) = (machine(self.exact(slot, budget)?)?, slot == 2);
            verdict = Verdict::of_fault(stray);
            for subject in std::mem::take(&mut open) {
                let bounds = subject.expectation(&*results)?.right(subject.shortcuts, is_last);
                let (found, own) = subject.compare(&*results, bounds)?;
                let is_whole = subject.exactness() == Exactness::Whole;
                subject.is_transformed |= is_whole && found.has_fractions;
                subject.is_right = own.passed() && results.could_fail(subject.tensor, bounds)?;
                subject.is_tested |= subject.is_right;
                // Rounding touches most elements. A few that are far off, among exact ones, are a fault.
                let is_local = found.wrong_elements * 16 < subject.tensor.storage.elements();
                let loose = subject.expectation(&*results)?.right(subject.shortcuts, true);
                let may_be_rounding = found.squared_error.is_finite()
                    && (found.has_fractions || !is_whole)
                    && (own.passed()
                        || is_whole
                        || !is_local
                        || results.differences(subject.tensor, loose)?.wrong_elements == 0);
                match own.passed() || is_last || !may_be_rounding {
                    true => verdict = verdict.and(own),
                    false => open.push(subject),
                }
            }
            self.note_failure(&verdict, self.exact(slot, budget)?);
        }
        Ok(verdict)
    }
}

/// The second part.
fn how_accurate(subjects: &mut [Subject], (results, stray): Ran) -> Result<Verdict> {
    let (results, mut verdict) = (&*results, Verdict::of_fault(stray));
    for subject in subjects {
        let expectation = subject.expectation(results)?;
        let declared = expectation.accurate(subject.shortcuts);
        let (found, mut own) = subject.compare(results, declared)?;
        subject.caution = caution(subject.tensor, &expectation, &found, own.rel_error);
        // Where a run's own NaN spoiled the bound, the verdict already says so.
        require!(
            declared.absolute.is_finite() || !verdict.passed(),
            "the inputs are too large for any bound on {}, so it cannot be checked",
            subject.tensor.name
        );
        if !own.passed() && subject.is_right {
            let transform = subject.shortcuts.transform || subject.is_transformed;
            let tensor_cores = subject.shortcuts.tensor_cores || expectation.accuracy.hides_tf32;
            let explained =
                Shortcuts { narrow_sums: true, transform, tensor_cores, ..subject.shortcuts };
            let (name, error) = (subject.tensor.name, own.rel_error);
            own = subject.compare(results, expectation.accurate(explained))?.1;
            own.imprecision = own.passed().then(|| {
                format!("{name} is right, but its error of {error:.1e} is more than the plan's notes declare")
            });
        }
        subject.is_tested = subject.is_tested || results.could_fail(subject.tensor, declared)?;
        verdict = verdict.and(own);
    }
    Ok(verdict)
}

/// What must be said of a result that is infinite along with its reference, or has no right digit.
fn caution(
    output: &TensorDef,
    expected: &Expectation,
    found: &Differences,
    error: f64,
) -> Option<String> {
    let (name, dtype, count) = (output.name, output.storage.dtype, output.storage.elements());
    let (size, terms) = (expected.magnitude.rms, expected.scale.uncancelled);
    let is_in_range = dtype.round(expected.magnitude.peak).is_finite()
        && dtype.round(expected.magnitude.peak) != 0.0;
    if found.infinite > 0 && is_in_range {
        return Some(format!(
            "{} of {count} results in {name} are infinite, because what they are computed from overflows {dtype}",
            found.infinite
        ));
    }
    let cause = match terms > 10.0 * size {
        true => format!(
            "terms of about {terms:.1e} cancel to {size:.1e}, which is less than their rounding"
        ),
        false if (dtype.round(size) - size).abs() > size / 100.0 && size < 1.0 => {
            format!("{dtype} is too coarse for values of about {size:.1e}")
        }
        false => "on these inputs the formula magnifies the rounding of its earlier steps".into(),
    };
    (error > NO_DIGIT)
        .then(|| format!("{name} keeps no digit, with a relative error of {error:.1e}: {cause}"))
}

impl Subject<'_> {
    fn exactness(&self) -> Exactness {
        self.tensor.output.map_or(Exactness::Never, |accuracy| accuracy.exactness)
    }

    fn expectation(&self, results: &dyn Results) -> Result<Expectation> {
        let TensorDef { name, storage, output, .. } = self.tensor;
        Ok(Expectation {
            dtype: storage.dtype,
            accuracy: output.with_context(|| format!("{name} is no output of the workload"))?,
            scale: results.trial().scale(name),
            magnitude: results.magnitude(self.tensor)?,
        })
    }

    fn compare(&self, results: &dyn Results, bounds: Bounds) -> Result<(Differences, Verdict)> {
        let found = results.differences(self.tensor, bounds)?;
        let verdict = found.judge(self.tensor, bounds);
        Ok((found, verdict))
    }
}
