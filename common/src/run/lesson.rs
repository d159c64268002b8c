//! A lesson's link to the device, its data and the report.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};
use cudnn::{BehaviorNote, Candidates, Graph, GraphBuilder, Plan, PlanFilter, Target};

use super::bench::Bench;
use super::flags::Flags;
use super::folders::nvrtc;
use super::no_plan::{self, USUAL_HEURISTICS};
use super::stop;
use super::wiring::Wiring;
use crate::check::checker::{Checker, Source};
use crate::check::rig::Rig;
use crate::ops::workload::{Work, Workload};
use crate::report::plan_table;
use crate::report::sheet::Sheet;
use crate::report::status::Status;
use crate::say;

/// One workload on one device. The fields are for tools; a lesson uses the methods.
pub struct Lesson {
    pub sheet: Rc<Sheet>,
    pub checker: Rc<Checker>,
    /// From this many FLOP on, the reference is computed on the GPU, where the workload has one there.
    pub host_limit: f64,
    target: Target,
    filter: PlanFilter,
    flags: Flags,
    wiring: RefCell<Wiring>,
}

impl Lesson {
    /// The GPU or device profile to plan for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The plans that the flags and the errata accept.
    pub fn filter(&self) -> &PlanFilter {
        &self.filter
    }

    /// The flags that every lesson takes.
    pub fn flags(&self) -> &Flags {
        &self.flags
    }

    /// Adds `graph`'s candidates to the report, and returns the plans among them.
    ///
    /// On a GPU there is at least one, or else the lesson ends here and says why. On a profile there
    /// may be none, where cuDNN accepts only configs that it would have to compile.
    pub fn record(&self, graph: &Graph, candidates: Candidates) -> Result<Vec<Plan>> {
        self.wiring.borrow_mut().add(graph, &*self.checker.workload)?;
        self.sheet.list(&candidates);
        let Some(accepted) = candidates.first_accepted() else {
            bail!(no_plan::why(graph, &candidates))
        };
        let plans = candidates.plans();
        let first = plans.first().map_or(&accepted.tag, Plan::tag);
        self.sheet.section(|section| section.chosen = Some(first.clone()));
        Ok(plans)
    }

    /// Records the first plan of each graph in a chain. They are built on threads, since each may compile.
    pub fn plan_chain(&self, graphs: &[GraphBuilder]) -> Result<Vec<Plan>> {
        let filter = &self.filter;
        let built =
            self.target.on_threads(rayon::current_num_threads(), graphs, |target, graph| {
                let graph = filter.build_graph(graph, target)?;
                let candidates = filter.build_first(&graph.heuristics(&USUAL_HEURISTICS)?);
                cudnn::Result::Ok((graph, candidates))
            })?;
        let (mut plans, mut first) = (Vec::new(), None);
        for (graph, candidates) in built.into_iter().collect::<cudnn::Result<Vec<_>>>()? {
            plans.extend(self.record(&graph, candidates)?);
            self.sheet.section(|section| {
                section.chosen = first.get_or_insert(section.chosen.take()).clone()
            });
        }
        Ok(plans)
    }

    /// Records up to `count` plans of a graph, the heuristics' best, built on threads.
    pub fn plan_some(&self, graph: &GraphBuilder, count: usize) -> Result<Vec<Plan>> {
        let graph = self.filter.build_graph(graph, &self.target)?;
        let configs = graph.heuristics(&USUAL_HEURISTICS)?;
        let count = if self.flags.avoid_compiling { 1 } else { count };
        let (best, rest) = configs.split_at(count.min(configs.len()));
        let mut candidates = self.filter.build_on_threads(best, rayon::current_num_threads())?;
        if candidates.first_accepted().is_none() {
            candidates.0.extend(self.filter.build_first(rest).0);
        }
        self.record(&graph, candidates)
    }

    /// Checks and times a chain of graphs as a comparison. On a GPU, returns their µs together.
    pub fn compare_chain(
        &self,
        name: &str,
        workload: &(impl Workload + Clone + 'static),
        graphs: &[GraphBuilder],
    ) -> Result<Option<f64>> {
        let micros = self.compare(name, workload, |lesson| {
            let plans = lesson.plan_chain(graphs)?;
            let Some(bench) = lesson.bench()? else { return Ok(None) };
            let chains = bench.check([bench.bind_all(&plans)?], |packs| {
                packs.iter().try_for_each(|pack| pack.execute(bench.handle()))
            })?;
            bench.time(&chains[0]).map(Some)
        })?;
        Ok(micros.flatten())
    }

    /// The workload's tensors on the GPU, with the inputs uploaded. A profile has none.
    pub fn bench(&self) -> Result<Option<Bench>> {
        let Some(handle) = self.target.handle() else { return Ok(None) };
        let rig = Rc::new(Rig::new(handle, self.checker.clone())?);
        let workload = &self.checker.workload;
        let is_large = matches!(workload.work(), Work::Flops(flops) if flops >= self.host_limit);
        if is_large && workload.device_reference().is_some() && handle.cudnn().nvrtc().is_some() {
            rig.use_device_reference(&nvrtc(handle.cudnn())?)?;
        }
        Ok(Some(Bench { rig, sheet: self.sheet.clone(), dump: self.flags.dump.clone() }))
    }

    /// Runs `steps` as a comparison, in a section of its own. Having no plan is noted, and gives `None`.
    pub fn compare<T>(
        &self,
        name: &str,
        workload: &(impl Workload + Clone + 'static),
        steps: impl FnOnce(&Lesson) -> Result<T>,
    ) -> Result<Option<T>> {
        beside(self, name, Arc::new(workload.clone()), steps)
    }

    /// Adds a figure to the JSON's `details`.
    pub fn detail(&self, name: &str, value: impl serde::Serialize) {
        self.sheet
            .report(|report| report.details.insert(name.to_owned(), serde_json::json!(value)));
    }

    /// Reports something that does not change the status.
    pub fn warn(&self, text: impl Display) {
        self.sheet.warn(text);
    }

    /// Says in the report whether the plan cache had the plan.
    pub fn note_cache(&self, is_hit: bool) {
        self.sheet.report(|report| report.cache = Some(if is_hit { "hit" } else { "miss" }.into()));
    }
}

/// A lesson with a new report.
pub fn start(
    name: &str,
    flags: Flags,
    filter: PlanFilter,
    target: Target,
    checker: Rc<Checker>,
) -> Lesson {
    let sheet = Sheet::new(name, checker.workload.json()).into();
    Lesson { sheet, checker, host_limit: 5e10, target, filter, flags, wiring: RefCell::default() }
}

/// Runs `steps`, and then tests that the graphs which they recorded fit the workload.
pub fn run<T>(lesson: &Lesson, steps: impl FnOnce(&Lesson) -> Result<T>) -> Result<T> {
    let value = steps(lesson)?;
    let (wiring, workload) = (lesson.wiring.borrow(), &*lesson.checker.workload);
    wiring.finish(workload)?;
    match wiring.unread_input(workload).filter(|_| lesson.target.handle().is_none()) {
        Some(name) => bail!("no graph reads the workload's {name}"),
        None => Ok(value),
    }
}

/// [`Lesson::compare`], for a workload of any type.
pub fn beside<T>(
    main: &Lesson,
    name: &str,
    workload: Arc<dyn Workload>,
    steps: impl FnOnce(&Lesson) -> Result<T>,
) -> Result<Option<T>> {
    let (problem, work) = (workload.json(), workload.work());
    let checker = match problem == main.checker.workload.json() {
        true => main.checker.clone(),
        false => Checker::new(workload, Source { load: None, ..main.flags.source() }).into(),
    };
    let no_compiling = main.flags.avoid_compiling.then_some(BehaviorNote::RUNTIME_COMPILATION);
    let other = Lesson {
        sheet: main.sheet.beside(name, problem).into(),
        checker,
        host_limit: main.host_limit,
        target: main.target.clone(),
        filter: no_compiling.into_iter().fold(main.filter.clone(), PlanFilter::without_behavior),
        flags: Flags { dump: None, ..main.flags.clone() },
        wiring: RefCell::default(),
    };
    let result = run(&other, steps);
    other.sheet.section(|section| {
        if main.flags.all && !section.plans.is_empty() {
            say!("\n{name}:");
            plan_table::print(section, work, true);
        }
    });
    let skip = result.as_ref().err().filter(|error| stop::classify(error).0 == Status::Skipped);
    let reason = skip.map(|error| format!("{error:#}"));
    reason.iter().for_each(|reason| say!("note     {name}: {reason}"));
    let was_skipped = reason.is_some();
    other.sheet.close(reason);
    if was_skipped { Ok(None) } else { result.map(Some) }
}
