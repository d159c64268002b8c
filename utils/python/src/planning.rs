//! From a graph to plans: heuristics, filters, tuning, the cache and saved plans.

use std::path::PathBuf;

use cudnn::errata::Errata;
use cudnn::{
    Candidates, Heuristic, Lookup, NumericalNote, PlanCache, PlanFilter, Rejection, Sampling,
    SavedPlan, Search, Version, defects,
};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::devices::{Device, KeepCurrent};
use crate::errors::{Raise, invalid};
use crate::graph::Graph;
use crate::plan::Plan;

/// Which plans to leave out. Those that are known to be wrong are, unless `allow_defects` is set.
#[pyclass(module = "cudnn_samples", frozen, from_py_object)]
#[derive(Clone, Default)]
pub struct Filter(PlanFilter);

#[pymethods]
impl Filter {
    #[new]
    #[pyo3(signature = (*, deterministic=false, tf32=true, max_workspace=None, avoid_compiling=false, allow_defects=false, errata=None))]
    fn new(
        deterministic: bool,
        tf32: bool,
        max_workspace: Option<u64>,
        avoid_compiling: bool,
        allow_defects: bool,
        errata: Option<PathBuf>,
    ) -> PyResult<Filter> {
        let mut filter = PlanFilter::new();
        if deterministic {
            filter = filter.without(NumericalNote::NONDETERMINISTIC);
        }
        if !tf32 {
            filter = filter.without_tf32();
        }
        if avoid_compiling {
            filter = filter.avoid_compiling();
        }
        if allow_defects {
            filter = filter.allow_defects();
        }
        if let Some(bytes) = max_workspace {
            filter = filter.max_workspace(bytes);
        }
        if let Some(path) = errata {
            filter = filter.with_errata(Errata::load(&path).raise()?);
        }
        Ok(Filter(filter))
    }
}

impl Graph {
    fn built<T: Send>(
        &self,
        py: Python,
        device: Device,
        filter: Option<Filter>,
        then: impl FnOnce(&cudnn::Graph, &PlanFilter) -> cudnn::Result<T> + Send,
    ) -> PyResult<T> {
        let _current = KeepCurrent::new();
        let (target, filter) =
            (device.open(py)?, filter.unwrap_or_default().0.without_compiling_for_profiles());
        py.detach(|| then(&filter.build_graph(&self.0, &target)?, &filter)).raise()
    }
}

/// At least one, or else the reasons.
fn accepted(graph: &cudnn::Graph, candidates: Candidates) -> cudnn::Result<Vec<Plan>> {
    candidates.first_accepted().ok_or_else(|| cudnn::Error::NoPlan(candidates.why_none(graph)))?;
    let plan = |candidate: cudnn::Candidate| match candidate.plan {
        Ok(plan) => Some(plan.into()),
        Err(Rejection::Offered { .. }) => Some(Plan::offered(candidate.tag, candidate.notes)),
        Err(_) => None,
    };
    Ok(candidates.0.into_iter().filter_map(plan).collect())
}

const USUAL: [Heuristic; 2] = [Heuristic::A, Heuristic::Fallback];

#[pymethods]
impl Graph {
    /// The heuristics' best plan, or the tuned one in the file `cache`.
    ///
    /// `device` is a GPU's number, or a device profile such as "h100", for which cuDNN plans and nothing runs.
    #[pyo3(signature = (device=Device::Gpu(0), *, filter=None, cache=None))]
    fn plan(
        &self,
        py: Python,
        device: Device,
        filter: Option<Filter>,
        cache: Option<PathBuf>,
    ) -> PyResult<Plan> {
        self.built(py, device, filter, |graph, filter| {
            match cache.map(|file| {
                PlanCache::at(file).lookup(graph, Search::Heuristic(Heuristic::A), filter)
            }) {
                Some(Lookup::Hit(plan)) => Ok(plan.into()),
                _ => Ok(accepted(graph, filter.build_first(&graph.heuristics(&USUAL)?))?.remove(0)),
            }
        })
    }

    /// Every plan that these heuristics list, best first. They are "a", "b" and "fallback".
    #[pyo3(signature = (device=Device::Gpu(0), *, filter=None, heuristics=None))]
    fn plans(
        &self,
        py: Python,
        device: Device,
        filter: Option<Filter>,
        heuristics: Option<Vec<String>>,
    ) -> PyResult<Vec<Plan>> {
        let modes = heuristics
            .map_or(Ok(USUAL.into()), |names| {
                names.iter().map(|name| name.parse()).collect::<cudnn::Result<Vec<_>>>()
            })
            .raise()?;
        self.built(py, device, filter, |graph, filter| {
            accepted(graph, filter.build_on_threads(&graph.heuristics(&modes)?, 8)?)
        })
    }

    /// The fastest of the heuristics' first `count` plans that agree with each other, timed in memory
    /// of its own. The winner goes to the file `cache`, unless another process was using the GPU.
    #[pyo3(signature = (device=Device::Gpu(0), *, filter=None, count=16, cache=None))]
    fn autotune(
        &self,
        py: Python,
        device: Device,
        filter: Option<Filter>,
        count: usize,
        cache: Option<PathBuf>,
    ) -> PyResult<Plan> {
        if matches!(device, Device::Profile(_)) || count == 0 {
            return Err(invalid("autotuning needs a GPU, and a count above 0"));
        }
        self.built(py, device, filter, |graph, filter| {
            let configs = graph.heuristics(&USUAL)?;
            let candidates = filter.build_on_threads(&configs[..count.min(configs.len())], 8)?;
            let plans = candidates.plans();
            accepted(graph, candidates)?;
            let rig = verify::rig_for(&plans[..1])?;
            rig.memory
                .workspace(plans.iter().map(cudnn::Plan::workspace_bytes).max().unwrap_or(0))?;
            let packs = plans
                .iter()
                .map(|plan| rig.memory.bind(plan, &[]))
                .collect::<cudnn::Result<Vec<_>>>()?;
            let ranking = graph
                .target()
                .handle()
                .map_or(Ok(Vec::new()), |handle| cudnn::find(handle, &packs, Sampling::Race))?;
            let winner = ranking
                .into_iter()
                .next()
                .ok_or(cudnn::Error::NoPlan("no plan could be executed".into()))?;
            cache
                .map(|file| PlanCache::at(file).store(&winner.plan, Search::Tuned, filter))
                .transpose()?;
            Ok(Plan::timed(winner))
        })
    }

    /// A plan that `Plan.save` wrote for an equal graph. The file holds code, so load only one that you trust.
    #[pyo3(signature = (path, device=Device::Gpu(0), *, filter=None))]
    fn load_plan(
        &self,
        py: Python,
        path: PathBuf,
        device: Device,
        filter: Option<Filter>,
    ) -> PyResult<Plan> {
        self.built(py, device, filter, |graph, filter| {
            // SAFETY: the caller is told to trust the file, as with any pickle.
            let plan = unsafe { SavedPlan::read(&path)?.load(graph) }?;
            filter.admit(plan).map(Plan::from).map_err(|why| cudnn::Error::NoPlan(why.to_string()))
        })
    }

    /// The ids of the known defects that its plans could show on a cuDNN, such as 91900 for 9.19.0. It loads none.
    fn defects(&self, cudnn_version: u32) -> PyResult<Vec<&'static str>> {
        self.0.validate().raise()?;
        Ok(defects::met_by(&self.0, Version(cudnn_version))
            .iter()
            .map(|defect| defect.id)
            .collect())
    }
}

/// Each known defect of cuDNN's by its id, with its description, remedy and symptom, and where it was seen.
#[pyfunction]
pub fn known_defects(py: Python) -> PyResult<Bound<PyDict>> {
    let entry = |defect: &defects::Defect| {
        let symptom = format!("{:?}", defect.symptom).to_lowercase();
        let entry =
            [("description", defect.description), ("remedy", defect.remedy), ("symptom", &symptom)]
                .into_py_dict(py)?;
        entry.set_item(
            "seen",
            Vec::from_iter(defect.seen.iter().map(|seen| (seen.cudnn.0, seen.arch, seen.engines))),
        )?;
        PyResult::Ok((defect.id, entry))
    };
    defects::KNOWN.iter().map(entry).collect::<PyResult<Vec<_>>>()?.into_py_dict(py)
}
