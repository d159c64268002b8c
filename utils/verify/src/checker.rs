//! The check, in two parts: is a result right, and how accurate is it?
//!
//! The first runs inputs on which rounding cannot matter, and so needs to know nothing of the engine.
//! The second runs the user's inputs, against the bound that the plan's notes imply.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use cudnn::{DataType, Result};

use crate::accuracy::Exactness;
use crate::bounds::{Bounds, Shortcuts};
use crate::computation::Computation;
use crate::draw::{Fill, Kind, Tensors};
use crate::results::Results;
use crate::tensor::TensorDef;
use crate::trial::Trial;
use crate::verdict::{Differences, Verdict};
use crate::{caution, inputs, npy};

/// With this few products in a sum, even a transform's error stays under half of one.
const SPARSE_BUDGET: u64 = 16;
/// A tiny problem's outputs may all be zero by chance, so other inputs are tried this often.
const REDRAWS: u64 = 24;

/// Runs a trial's inputs.
pub(crate) type Machine<'a> = &'a dyn Fn(&Rc<Trial>) -> Result<Results>;

/// Where the user's inputs come from.
#[derive(Debug, Clone, Default)]
pub struct Source {
    /// It gives the same values on every machine.
    pub seed: u64,
    /// What they look like.
    pub fill: Fill,
    /// A folder with a NumPy file for each input, in place of drawn values.
    pub load: Option<PathBuf>,
}

/// A computation with its trials, each made when it is first needed.
pub struct Checker {
    /// What is checked.
    pub computation: Arc<Computation>,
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
    /// It draws nothing yet.
    pub fn new(computation: impl Into<Arc<Computation>>, source: Source) -> Checker {
        let (trials, cautions, witness) = Default::default();
        Checker { computation: computation.into(), source, trials, cautions, witness }
    }

    /// Where the user's inputs, or their results so far, did not fit their types.
    pub fn cautions(&self) -> Vec<String> {
        self.cautions.borrow().iter().cloned().collect()
    }

    /// The inputs on which the last check failed. They are the user's if those showed the fault.
    pub fn witness(&self) -> Option<Rc<Trial>> {
        self.witness.borrow().clone()
    }

    /// The user's inputs: loaded, or drawn from the seed.
    pub fn given(&self) -> Result<&Rc<Trial>> {
        self.trial(0, || {
            let Some(folder) = &self.source.load else {
                return self.drawn(self.source.seed, Kind::Usual(self.source.fill));
            };
            let (inputs, cautions) = inputs::load(&self.computation, folder)?;
            self.cautions.borrow_mut().extend(cautions);
            Ok(Trial::new(self.computation.clone(), inputs))
        })
    }

    /// Makes now the inputs that nearly every check needs.
    pub fn draw_ahead(&self) -> Result<()> {
        self.given()?;
        if self.computation.tensors.iter().any(has_exact_form) {
            self.exact(1, self.dense_budget())?;
        }
        Ok(())
    }

    /// Checks every output of something that runs on the host, and is given each trial in turn.
    pub fn check_on_host(
        &self,
        shortcuts: Shortcuts,
        compute: impl Fn(&Trial) -> Result<Tensors>,
    ) -> Result<Verdict> {
        let outputs: Vec<_> = self.computation.outputs().map(|name| (name, shortcuts)).collect();
        self.check(&outputs, &|trial| Results::on_host(trial, compute(trial)?))
    }

    /// The second part alone, for one output that was computed from the user's inputs.
    pub fn judge_values(&self, output: &str, values: Vec<f64>) -> Result<Verdict> {
        let actual = Tensors::from([(output.to_owned(), values.into())]);
        self.judge(&[(output, Shortcuts::default())], &Results::on_host(self.given()?, actual)?)
    }

    /// Checks these outputs, each with the shortcuts that are declared for it.
    ///
    /// The machine runs the user's inputs last. An error means that there is no verdict.
    pub(crate) fn check(&self, outputs: &[(&str, Shortcuts)], machine: Machine) -> Result<Verdict> {
        let mut subjects = self.subjects(outputs, false)?;
        self.witness.take();
        let exact = self.is_it_right(&mut subjects, machine)?;
        let results = machine(self.given()?)?;
        let mut verdict = how_accurate(&mut subjects, &results)?;
        for Subject { tensor, caution, .. } in &mut subjects {
            let range = caution::out_of_range(
                &tensor.name,
                &results.expectation(tensor)?,
                self.source.load.is_none(),
            );
            self.cautions
                .borrow_mut()
                .extend(range.into_iter().chain(caution.take().filter(|_| verdict.passed())));
        }
        drop(results);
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
            require!(
                redraws <= REDRAWS,
                "no check of {} could fail with {}: on every input tried, its bound would pass a run that computed nothing",
                untested.tensor.name,
                self.computation.hints.label
            );
            let trial = self
                .drawn(self.source.seed.wrapping_add(redraws), Kind::Usual(Fill::Normal))?
                .into();
            let Verdict { fault, wrong, .. } = how_accurate(&mut subjects, &machine(&trial)?)?;
            (verdict.fault, verdict.wrong) = (fault, wrong);
            self.note_failure(&verdict, &trial);
        }
        if redraws > 0 {
            machine(self.given()?)?;
        }
        Ok(verdict)
    }

    /// The second part alone, for results of something that has passed the first.
    pub(crate) fn judge(
        &self,
        outputs: &[(&str, Shortcuts)],
        results: &Results,
    ) -> Result<Verdict> {
        how_accurate(&mut self.subjects(outputs, true)?, results)
    }

    /// Writes a trial's inputs and these outputs. A tensor that is both has its input's name.
    pub fn dump(&self, folder: &Path, trial: &Trial, outputs: &Tensors) -> Result<()> {
        // Inputs that were loaded from this folder stay as the user wrote them, unrounded.
        let real = |folder: &Path| folder.canonicalize().ok();
        let is_source = self.source.load.as_deref().is_some_and(|load| real(load) == real(folder));
        if is_source && trial.id != self.given()?.id {
            return Ok(());
        }
        for TensorDef { name, storage, input, .. } in &self.computation.tensors {
            if let Some(values) = trial.inputs.get(name).filter(|_| !is_source) {
                npy::write(&folder.join(format!("{name}.npy")), storage, values)?;
            }
            if let Some(values) = outputs.get(name) {
                let next = if input.is_some() { "_next" } else { "" };
                npy::write(&folder.join(format!("{name}{next}.npy")), storage, values)?;
            }
        }
        Ok(())
    }

    fn subjects(&self, outputs: &[(&str, Shortcuts)], is_proven: bool) -> Result<Vec<Subject<'_>>> {
        require!(
            !outputs.is_empty(),
            "the run writes none of the outputs of {}",
            self.computation.hints.label
        );
        let subject = |&(name, shortcuts): &(&str, Shortcuts)| {
            let tensor = self.computation.tensor(name)?;
            Ok(Subject {
                tensor,
                shortcuts,
                is_right: is_proven,
                is_transformed: is_proven,
                is_tested: is_proven,
                caution: None,
            })
        };
        outputs.iter().map(subject).collect()
    }

    fn note_failure(&self, verdict: &Verdict, trial: &Rc<Trial>) {
        if !verdict.passed() {
            self.witness.replace(Some(trial.clone()));
        }
    }

    fn drawn(&self, seed: u64, kind: Kind) -> Result<Trial> {
        Ok(Trial::new(self.computation.clone(), inputs::generate(&self.computation, seed, kind)?))
    }

    fn trial(&self, slot: usize, make: impl FnOnce() -> Result<Trial>) -> Result<&Rc<Trial>> {
        if let Some(trial) = self.trials[slot].get() {
            return Ok(trial);
        }
        self.computation.require_room(1)?;
        let trial = make()?;
        Ok(self.trials[slot].get_or_init(|| trial.into()))
    }

    fn exact(&self, slot: usize, budget: u64) -> Result<&Rc<Trial>> {
        self.trial(slot, || self.drawn(self.source.seed, Kind::Exact { budget }).map(Trial::exact))
    }

    /// As many products as keep a sum, at eight standard deviations, among the type's whole numbers.
    fn dense_budget(&self) -> u64 {
        let budget = |tensor: &TensorDef| match tensor.storage.dtype() {
            // FP8 is summed more widely than it is stored, so a rounded result can still be exact.
            DataType::F8E4M3 | DataType::F8E5M2 => 64,
            DataType::Bf16 => 1 << 10,
            _ => 1 << 16,
        };
        self.computation.tensors.iter().map(budget).min().unwrap_or(SPARSE_BUDGET)
    }

    /// The first part. Sums that were rounded or transformed get a second chance, on fewer products.
    fn is_it_right(&self, subjects: &mut [Subject], machine: Machine) -> Result<Verdict> {
        let mut open: Vec<_> =
            subjects.iter_mut().filter(|subject| has_exact_form(subject.tensor)).collect();
        let mut verdict = Verdict::default();
        for (slot, budget) in [(1, self.dense_budget()), (2, SPARSE_BUDGET)] {
            if open.is_empty() || !verdict.passed() {
                break;
            }
            let (results, is_last) = (machine(self.exact(slot, budget)?)?, slot == 2);
            verdict = Verdict::of_fault(results.stray.clone());
            for subject in std::mem::take(&mut open) {
                let expectation = results.expectation(subject.tensor)?;
                let bounds = expectation.right(subject.shortcuts, is_last);
                let (found, own) = subject.compare(&results, bounds)?;
                let is_whole = subject.exactness() == Exactness::Whole;
                subject.is_transformed |= is_whole && found.has_fractions;
                subject.is_right = own.passed() && results.could_fail(subject.tensor, bounds)?;
                subject.is_tested |= subject.is_right;
                // Rounding touches most elements. A few that are far off, among exact ones, are a fault.
                let is_local = found.wrong_elements * 16 < subject.tensor.storage.elements();
                let loose = expectation.right(subject.shortcuts, true);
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

fn has_exact_form(tensor: &TensorDef) -> bool {
    tensor.output.is_some_and(|it| matches!(it.exactness, Exactness::Whole | Exactness::Near))
}

/// The second part.
fn how_accurate(subjects: &mut [Subject], results: &Results) -> Result<Verdict> {
    let mut verdict = Verdict::of_fault(results.stray.clone());
    for subject in subjects {
        let (name, expectation) = (&subject.tensor.name, results.expectation(subject.tensor)?);
        let declared = expectation.accurate(subject.shortcuts);
        let (found, mut own) = subject.compare(results, declared)?;
        subject.caution = caution::worthless(name, &expectation, &found, own.rel_error);
        // Where a run's own NaN spoiled the bound, the verdict already says so.
        require!(
            declared.absolute.is_finite() || !verdict.passed(),
            "the inputs are too large for any bound on {name}, so it cannot be checked"
        );
        if !own.passed() && subject.is_right {
            let transform = subject.shortcuts.transform || subject.is_transformed;
            let tensor_cores = subject.shortcuts.tensor_cores || expectation.accuracy.hides_tf32;
            let (explained, error) = (
                Shortcuts { narrow_sums: true, transform, tensor_cores, ..subject.shortcuts },
                own.rel_error,
            );
            own = subject.compare(results, expectation.accurate(explained))?.1;
            own.imprecision = own.passed().then(|| format!("{name} is right, but its error of {error:.1e} is more than the plan's notes declare"));
        }
        subject.is_tested = subject.is_tested || results.could_fail(subject.tensor, declared)?;
        verdict = verdict.and(own);
    }
    Ok(verdict)
}

impl Subject<'_> {
    fn exactness(&self) -> Exactness {
        self.tensor.output.map_or(Exactness::Never, |accuracy| accuracy.exactness)
    }

    fn compare(&self, results: &Results, bounds: Bounds) -> Result<(Differences, Verdict)> {
        let found = results.differences(self.tensor, bounds)?;
        let verdict = found.judge(self.tensor, bounds);
        Ok((found, verdict))
    }
}
