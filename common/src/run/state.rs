//! One problem on one device: what a lesson or a tool is given.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudnn::{GraphBuilder, Handle, PlanFilter, Target};
use verify::memory::RESERVE;
use verify::{Checker, Computation, Hints, Rig};

use super::flags::Flags;
use super::folders::nvrtc;
use crate::device::finding::Finding;
use crate::ops::problem::AnyProblem;
use crate::report::epilogue;
use crate::report::output::bytes;
use crate::report::sheet::Sheet;
use crate::require;

/// A lesson's link to the device, the check and the report. The fields are for tools.
pub struct Run {
    pub sheet: Rc<Sheet>,
    pub problem: Arc<dyn AnyProblem>,
    pub flags: Flags,
    pub filter: PlanFilter,
    /// There is none on the host, nor while a lesson is only asked for its graphs.
    pub target: Option<Target>,
    /// Whether a large reference is evaluated on the GPU, unasked.
    pub chooses_reference: bool,
    /// Comparisons of the same problem share it.
    pub(super) subject: Rc<Subject>,
}

/// What is checked. Each part is made when it is first needed.
#[derive(Default)]
pub(super) struct Subject {
    pub graphs: OnceCell<Vec<GraphBuilder>>,
    scalars: RefCell<BTreeMap<String, f64>>,
    checker: OnceCell<Rc<Checker>>,
    rig: OnceCell<Rig>,
}

impl Run {
    /// A run with a new report.
    pub fn new(
        name: &str,
        problem: Arc<dyn AnyProblem>,
        flags: &Flags,
        target: Option<&Target>,
    ) -> Result<Run> {
        let (sheet, filter) = (Sheet::new(name, problem.json()).into(), flags.filter()?);
        Ok(Run {
            sheet,
            problem,
            flags: flags.clone(),
            filter,
            target: target.cloned(),
            chooses_reference: true,
            subject: Rc::default(),
        })
    }

    /// Gives a scalar of the graph its value. It comes before [`Self::target`].
    pub fn set(&self, scalar: &str, value: f64) {
        self.subject.scalars.borrow_mut().insert(scalar.to_owned(), value);
    }

    /// Says what the lesson computes, and returns the GPU or device profile to plan for.
    ///
    /// With `None` the lesson must end. It is called once more if there is a device, and otherwise the
    /// CPU evaluates these graphs.
    pub fn target<'a>(
        &self,
        graphs: impl IntoIterator<Item = &'a GraphBuilder>,
    ) -> Option<&Target> {
        let graphs = self.subject.graphs.get_or_init(|| graphs.into_iter().cloned().collect());
        let steps = graphs.first().and_then(|graph| graph.steps().ok()).unwrap_or_default();
        self.sheet.section(|section| {
            if section.problem["family"] == "conv" && graphs.len() == 1 && steps.len() > 1 {
                section.problem["epilogue"] =
                    epilogue::describe(&steps[1..], &self.subject.scalars.borrow());
            }
        });
        self.target.as_ref()
    }

    /// The same target, in code that runs only when there is one.
    pub fn device(&self) -> &Target {
        self.target.as_ref().expect("a lesson ends where `target` gives none")
    }

    /// cuDNN's handle on the GPU. A device profile has none.
    pub fn gpu(&self) -> Option<&Handle> {
        self.target.as_ref()?.handle()
    }

    /// The plans that the flags and the errata accept.
    pub fn filter(&self) -> &PlanFilter {
        &self.filter
    }

    /// Adds a figure to the JSON's `details`.
    pub fn note(&self, name: &str, value: impl serde::Serialize) {
        self.sheet
            .report(|report| report.details.insert(name.to_owned(), serde_json::json!(value)));
    }

    /// Says in the report whether the plan cache had the plan.
    pub fn note_cache(&self, is_hit: bool) {
        self.sheet.report(|report| report.cache = Some(if is_hit { "hit" } else { "miss" }.into()));
    }

    /// Reports something that does not change the status.
    pub fn warn(&self, text: impl Display) {
        self.sheet.warn(text);
    }

    /// The graphs that were given to [`Self::target`], or else the problem's own formula.
    pub fn graphs(&self) -> &[GraphBuilder] {
        self.subject.graphs.get_or_init(|| self.problem.formula())
    }

    /// The graphs that cuDNN is to plan. They are others only where it cannot run the formula as it stands.
    pub fn planned(&self) -> Vec<GraphBuilder> {
        let keys = |graphs: &[GraphBuilder]| Vec::from_iter(graphs.iter().map(GraphBuilder::key));
        if keys(self.graphs()) == keys(&self.problem.formula()) {
            self.problem.graphs()
        } else {
            self.graphs().to_vec()
        }
    }

    pub fn checker(&self) -> Result<&Rc<Checker>> {
        if let Some(checker) = self.subject.checker.get() {
            return Ok(checker);
        }
        let mut hints = Hints { label: self.problem.flags(), ..self.problem.hints() };
        hints.constants.extend(self.subject.scalars.borrow().clone());
        let checker = Checker::new(Computation::new(self.graphs(), hints)?, self.flags.source());
        Ok(self.subject.checker.get_or_init(|| checker.into()))
    }

    /// The check's tensors on the GPU, with the inputs uploaded.
    pub fn rig(&self) -> Result<&Rig> {
        if let Some(rig) = self.subject.rig.get() {
            return Ok(rig);
        }
        let (handle, checker) = (self.gpu().context("there is no GPU")?, self.checker()?);
        let (free, needed) =
            (handle.gpu().free_memory()?, checker.computation.bytes().saturating_add(RESERVE));
        anyhow::ensure!(free >= needed, Finding::gpu_busy(handle.gpu().info(), free, needed));
        let rig = Rig::new(handle, checker.clone())?;
        if self.chooses_reference
            && checker.computation.is_large()
            && handle.cudnn().nvrtc().is_some()
        {
            rig.evaluate_on_gpu(&nvrtc(handle.cudnn())?)?;
        }
        Ok(self.subject.rig.get_or_init(|| rig))
    }

    /// Refuses a problem whose tensors do not fit in the device's whole memory.
    pub fn require_room_on_device(&self) -> Result<()> {
        let (needed, target) = (self.checker()?.computation.bytes(), self.device());
        require!(
            needed <= target.memory(),
            "{} needs {} of memory, and {} has {}",
            self.problem.flags(),
            bytes(needed),
            target.name(),
            bytes(target.memory())
        );
        Ok(())
    }
}
