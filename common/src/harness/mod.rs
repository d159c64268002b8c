//! Everything around a lesson: arguments, the device, data, checking, timing and the report.

pub mod bench;
pub mod causal;
pub mod checkup;
pub mod child;
mod describe;
pub mod device;
pub mod device_reference;
pub mod entry;
pub mod flags;
pub mod int8;
pub mod kernel_names;
pub mod memory;
mod new_process;
pub mod output;
pub mod plan_table;
pub mod report;
pub mod stop;
pub mod timing;
mod trial;

use std::cell::{Cell, OnceCell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};
use cudnn::{Candidate, Candidates, DataType, Graph, Plan, PlanFilter, Rejection, Target};
use etcetera::BaseStrategy;
use itertools::Itertools;
use rayon::prelude::*;

use self::bench::Bench;
use self::flags::Flags;
use self::report::{Comparison, Outcome, PlanRow, Report, Section};
use self::stop::Stop;
use crate::host::dtype::DType;
use crate::host::reference::Reference;
use crate::host::workload::{Tensors, Workload};
use crate::host::{data, npy};
use crate::say;

const USUAL_HEURISTICS: [cudnn::Heuristic; 2] = [cudnn::Heuristic::A, cudnn::Heuristic::Fallback];

/// Where fetched libraries, the plan cache and compiled kernels are kept.
pub fn cache_folder() -> Option<PathBuf> {
    Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("cudnn-samples"))
}

/// A folder that is removed when it is dropped.
pub fn scratch_folder() -> Result<tempfile::TempDir, device::finding::Finding> {
    tempfile::tempdir().map_err(|error| {
        let message = format!("no temporary folder can be made: {error}");
        device::finding::Finding::error(
            "no_tmpdir",
            message,
            "Set TMPDIR to a folder that this user may write.",
        )
    })
}

/// The default plan cache.
pub fn plan_cache_file() -> Option<PathBuf> {
    Some(cache_folder()?.join("plans.json"))
}

/// What the main graph and its comparisons share.
struct Shared {
    flags: Flags,
    filter: PlanFilter,
    /// `None` on the host, where no lesson's body runs.
    target: Option<Target>,
    report: RefCell<Report>,
    /// Faults that belong to no plan.
    faults: RefCell<Vec<String>>,
    /// Only asking whether there is a plan.
    rehearsal: bool,
}

impl Shared {
    fn new(
        name: &str,
        flags: Flags,
        filter: PlanFilter,
        target: Option<Target>,
        rehearsal: bool,
    ) -> Rc<Shared> {
        let (report, faults) = (Report::new(name).into(), RefCell::default());
        Rc::new(Shared { flags, filter, target, report, faults, rehearsal })
    }
}

/// A lesson's link to the device, its data and the report.
pub struct Harness {
    shared: Rc<Shared>,
    filter: PlanFilter,
    workload: Arc<dyn Workload>,
    reference: Rc<OnceCell<Reference>>,
    section: RefCell<Section>,
    is_main: bool,
    has_dumped: Cell<bool>,
}

impl Harness {
    /// A harness for tests and tools. Lessons get theirs from [`entry`].
    pub fn new(
        name: &str,
        flags: Flags,
        target: Option<Target>,
        workload: Arc<dyn Workload>,
    ) -> Result<Harness> {
        let filter = flags.filter()?;
        Ok(Harness::on(Shared::new(name, flags, filter, target, false), workload, true))
    }

    fn on(shared: Rc<Shared>, workload: Arc<dyn Workload>, is_main: bool) -> Harness {
        let section = Section { problem: workload.json(), ..Section::default() }.into();
        let mut filter = shared.filter.clone();
        if shared.flags.avoid_compiling && !is_main {
            filter = filter.without_behavior(cudnn::BehaviorNote::RUNTIME_COMPILATION);
        }
        Harness {
            shared,
            filter,
            workload,
            reference: Rc::default(),
            section,
            is_main,
            has_dumped: false.into(),
        }
    }

    /// The GPU or device profile to plan for.
    pub fn target(&self) -> &Target {
        self.shared.target.as_ref().expect("a lesson's body never runs on the host")
    }

    /// The plans that the flags and the errata accept.
    pub fn filter(&self) -> &PlanFilter {
        &self.filter
    }

    pub fn flags(&self) -> &Flags {
        &self.shared.flags
    }

    /// Whether the lesson is only being asked if a similar problem has a plan.
    pub fn is_rehearsal(&self) -> bool {
        self.shared.rehearsal
    }

    /// cuDNN's own NVRTC, with our cache of compiled kernels.
    pub fn nvrtc(&self) -> Result<gpu::Nvrtc> {
        let cudnn = self.target().cudnn();
        let Some(library) = cudnn.nvrtc() else {
            bail!(Stop::Skipped(
                device::finding::Finding::nvrtc_missing(cudnn.build()).to_string()
            ));
        };
        Ok(cache_folder().into_iter().fold(gpu::Nvrtc::open(library)?, |nvrtc, cache| {
            nvrtc.with_cache(cache.join("kernels"))
        }))
    }

    /// Adds candidates to the report, whatever became of them.
    pub fn list(&self, candidates: &Candidates) {
        for candidate in &candidates.0 {
            let mut section = self.section.borrow_mut();
            let row = section.row(candidate);
            // A plan that was built before and is rejected now, or the reverse, shows its last state.
            if row.outcome >= Outcome::Built {
                *row = candidate.into();
            }
        }
    }

    /// Adds `graph`'s candidates to the report and returns the usable plans, of which there is at
    /// least one: with none, the lesson is skipped.
    pub fn record(&self, graph: &Graph, candidates: Candidates) -> Result<Vec<Plan>> {
        self.list(&candidates);
        let plans = candidates.plans();
        let Some(first) = plans.first() else { bail!(why_no_plan(graph, &candidates)) };
        if self.shared.rehearsal {
            bail!(Stop::Rehearsed);
        }
        self.section.borrow_mut().chosen.get_or_insert_with(|| first.tag().clone());
        Ok(plans)
    }

    /// The first plan of `graph` that mode A or the fallback list offers and the filter accepts.
    pub fn first_plan(&self, graph: &Graph) -> Result<Plan> {
        let configs = graph.heuristics(&USUAL_HEURISTICS)?;
        Ok(self.record(graph, self.filter().build_first(&configs))?.swap_remove(0))
    }

    /// Like [`Self::first_plan`], with every plan.
    pub fn all_plans(&self, graph: &Graph) -> Result<Vec<Plan>> {
        let configs = graph.heuristics(&USUAL_HEURISTICS)?;
        self.record(graph, self.filter().build_all(&configs))
    }

    /// Plans `problem`, which must be the workload. On a GPU, returns the µs of its best plan.
    pub fn run_fastest(&self, problem: &crate::Problem) -> Result<Option<f64>> {
        let plans = self.all_plans(&problem.graph().build(self.target())?)?;
        self.on_gpu(|gpu| {
            let winner = gpu.fastest(&plans)?;
            gpu.verify(&winner, || winner.execute(gpu.handle()))
        })
    }

    /// Checks and times the operations of `graph` as separate plans. Returns their µs together.
    pub fn compare_unfused(
        &self,
        graph: &cudnn::GraphBuilder,
        dtype: DType,
    ) -> Result<Option<f64>> {
        let intermediate = if dtype.bytes() == 1 { DType::F32 } else { dtype };
        let micros = self.compare("unfused", |harness| {
            let plans = harness.first_plans(&graph.split(intermediate.into()))?;
            harness.on_gpu(|gpu| gpu.verify_chain(&gpu.bind_each(&plans)?))
        })?;
        Ok(micros.flatten())
    }

    /// Like the filter's `build_all`, with the configs that compile spread over all cores.
    pub fn build_in_parallel(&self, configs: &[cudnn::EngineConfig]) -> Candidates {
        let (target, filter) = (self.target(), self.filter());
        let build = |config: &cudnn::EngineConfig| match config.notes().compiles_at_run_time() {
            true => {
                filter.build_with(config, |config| config.build_on(&target.for_another_thread()?))
            }
            false => filter.build(config),
        };
        Candidates(configs.par_iter().with_max_len(1).map(build).collect())
    }

    /// [`Self::first_plan`] for each graph. They are built on threads, since each may compile.
    pub fn first_plans(&self, graphs: &[cudnn::GraphBuilder]) -> Result<Vec<Plan>> {
        let (target, filter) = (self.target(), self.filter());
        let build = |graph: &cudnn::GraphBuilder| {
            let graph = graph.build(&target.for_another_thread()?)?;
            let candidates = filter.build_first(&graph.heuristics(&USUAL_HEURISTICS)?);
            cudnn::Result::Ok((graph, candidates))
        };
        let mut built: Vec<_> = graphs.par_iter().map(build).collect::<cudnn::Result<_>>()?;
        // A rehearsal ends at the first graph, so that must be one with no plan, if any is.
        built.sort_by_key(|(_, candidates)| self.is_rehearsal() && !candidates.plans().is_empty());
        built
            .into_iter()
            .map(|(graph, candidates)| Ok(self.record(&graph, candidates)?.swap_remove(0)))
            .collect()
    }

    /// Names the report's chosen plan. Until this is called, that is the first recorded.
    pub fn choose(&self, plan: &Plan) {
        self.update_row(plan, |_| ());
        self.section.borrow_mut().chosen = Some(plan.tag().clone());
    }

    /// Uploads the inputs and runs `steps`, on a GPU only. On a profile it returns `None`.
    pub fn on_gpu<T>(&self, steps: impl FnOnce(&Bench) -> Result<T>) -> Result<Option<T>> {
        self.target().handle().map(|handle| steps(&Bench::new(self, handle)?)).transpose()
    }

    /// Runs `steps` on the same workload, as a comparison. Having no plan is noted, and gives `None`.
    pub fn compare<T>(
        &self,
        name: &str,
        steps: impl FnOnce(&Harness) -> Result<T>,
    ) -> Result<Option<T>> {
        let same_data = Harness {
            reference: self.reference.clone(),
            ..Harness::on(self.shared.clone(), self.workload.clone(), false)
        };
        same_data.run_comparison(name, steps)
    }

    /// Like [`Self::compare`], on another workload.
    pub fn compare_with<T>(
        &self,
        name: &str,
        workload: impl Workload + 'static,
        steps: impl FnOnce(&Harness) -> Result<T>,
    ) -> Result<Option<T>> {
        Harness::on(self.shared.clone(), Arc::new(workload), false).run_comparison(name, steps)
    }

    fn run_comparison<T>(
        self,
        name: &str,
        steps: impl FnOnce(&Harness) -> Result<T>,
    ) -> Result<Option<T>> {
        let result = steps(&self);
        let section = self.section.take();
        if self.flags().all && !section.plans.is_empty() {
            say!("\n{name}:");
            plan_table::print(&section, self.workload.work(), true);
        }
        let skip = result
            .as_ref()
            .err()
            .filter(|error| stop::classify(error).0 == report::Status::Skipped);
        let reason = skip.map(|error| format!("{error:#}"));
        if let Some(reason) = &reason {
            say!("note     {name}: {reason}");
        }
        let was_skipped = reason.is_some();
        self.update(|report| {
            report.comparisons.push(Comparison { name: name.to_owned(), reason, section })
        });
        if was_skipped { Ok(None) } else { result.map(Some) }
    }

    /// Adds a figure to the JSON's `details`.
    pub fn detail(&self, name: &str, value: impl serde::Serialize) {
        self.update(|report| {
            drop(report.details.insert(name.to_owned(), serde_json::json!(value)))
        });
    }

    /// Reports something that does not change the status.
    pub fn warn(&self, text: impl std::fmt::Display) {
        if !self.shared.rehearsal {
            output::aside(format_args!("warning: {text}"));
        }
        self.update(|report| report.warnings.push(text.to_string()));
    }

    /// Fails the run for a reason that belongs to no plan, and lets it go on.
    pub fn fail(&self, fault: impl std::fmt::Display) {
        self.shared.faults.borrow_mut().push(fault.to_string());
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Report) -> T) -> T {
        change(&mut self.shared.report.borrow_mut())
    }

    pub fn update_row<T>(&self, plan: &Plan, change: impl FnOnce(&mut PlanRow) -> T) -> T {
        change(self.section.borrow_mut().row(&plan.clone().into()))
    }

    /// The report so far, with this graph as its main one.
    pub fn report(&self) -> Report {
        Report { main: self.section.borrow().clone(), ..self.shared.report.borrow().clone() }
    }

    /// This graph's part of the report.
    pub fn update_section<T>(&self, change: impl FnOnce(&mut Section) -> T) -> T {
        change(&mut self.section.borrow_mut())
    }

    /// The inputs and their reference, made at the first call.
    pub fn reference(&self) -> Result<&Reference> {
        if let Some(reference) = self.reference.get() {
            return Ok(reference);
        }
        memory::require_on_host(&*self.workload)?;
        let (tensors, flags) = (self.workload.tensors(), self.flags());
        let inputs = match flags.load.as_ref().filter(|_| self.is_main) {
            Some(folder) => npy::read_inputs(folder, &tensors)?,
            None => data::generate(&tensors, flags.seed, flags.fill),
        };
        Ok(self.reference.get_or_init(|| Reference::new(self.workload.clone(), inputs)))
    }

    /// Under `--dump`, writes the main workload's inputs and these outputs.
    fn dump(&self, outputs: impl FnOnce() -> Result<Tensors>) -> Result<()> {
        let Some(folder) = self.flags().dump.as_ref().filter(|_| self.is_main) else {
            return Ok(());
        };
        let (reference, outputs) = (self.reference()?, outputs()?);
        // Inputs that were loaded from this folder stay as the user wrote them, unrounded.
        let is_source = self
            .flags()
            .load
            .as_ref()
            .is_some_and(|load| load.canonicalize().ok() == folder.canonicalize().ok());
        for tensor in reference.tensors() {
            let input = reference.inputs().get(tensor.name).filter(|_| !is_source);
            if let Some(values) = outputs.get(tensor.name).or(input) {
                npy::write(folder, tensor, values)?;
            }
        }
        self.has_dumped.set(true);
        Ok(())
    }
}

fn why_no_plan(graph: &Graph, candidates: &Candidates) -> Stop {
    let rejections =
        candidates.0.iter().filter_map(|candidate| candidate.plan.as_ref().err()).collect_vec();
    let needed = rejections.iter().filter_map(|rejection| match rejection {
        Rejection::Workspace { needed, .. } => Some(*needed),
        _ => None,
    });
    if let Some(least) = needed.min() {
        return Stop::Skipped(format!(
            "every plan needs more workspace than allowed; --max-workspace {least} admits one"
        ));
    }
    let (tag, count) = (graph.tag(), rejections.len());
    if let Some(ours) = rejections
        .iter()
        .find(|rejection| matches!(rejection, Rejection::Filtered(_) | Rejection::Blocked(_)))
    {
        return Stop::NoPlan(format!(
            "no plan for {tag} gets past the filters and errata ({count} tried; one: {ours}); relax those"
        ));
    }
    let is_fp8 = graph.tensors().iter().any(|tensor| tensor.spec.dtype() == DataType::F8E4M3);
    let is_lone_convolution = graph.convolution().is_some() && graph.tensors().len() == 3;
    if graph.target().handle().is_none() && (is_fp8 || !is_lone_convolution) {
        return Stop::Skipped(format!(
            "{tag} cannot be planned without a GPU, which cuDNN's run-time compiled engines need"
        ));
    }
    let example = candidates.0.first().map(|Candidate { tag, plan, .. }| {
        format!(" ({tag}: {})", plan.as_ref().err().map(ToString::to_string).unwrap_or_default())
    });
    Stop::NoPlan(format!(
        "cuDNN has no plan for this {tag} on {}{}",
        graph.target().name(),
        example.unwrap_or_default()
    ))
}
