//! A plan, and the verdict on one.

use std::path::PathBuf;

use cudnn::{Notes, PlanTag, SavedPlan, Timed};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::devices::KeepCurrent;
use crate::errors::{CudnnError, Raise};
use crate::execute::{self, Scratch};

/// One way to compute a graph: an engine, its knobs and its kernels.
#[pyclass(module = "cudnn_samples", frozen)]
pub struct Plan {
    /// `None` for one that only a GPU's driver could finish compiling.
    built: Option<cudnn::Plan>,
    scratch: Scratch,
    /// Its name: the operations, the engine and the knobs.
    #[pyo3(get)]
    tag: String,
    /// What cuDNN says of its arithmetic and its behaviour.
    #[pyo3(get)]
    notes: Vec<String>,
    /// Its time, if it came from `Graph.autotune`.
    #[pyo3(get)]
    time_us: Option<f64>,
}

/// Whether a plan agrees with the f64 reference. It is true if it does.
#[pyclass(module = "cudnn_samples", frozen, get_all)]
pub struct Verdict {
    passed: bool,
    rel_error: f64,
    message: String,
}

#[pymethods]
impl Verdict {
    fn __bool__(&self) -> bool {
        self.passed
    }

    fn __repr__(&self) -> String {
        format!("<Verdict: {}>", self.message)
    }
}

impl From<cudnn::Plan> for Plan {
    fn from(plan: cudnn::Plan) -> Plan {
        Plan {
            built: Some(plan.clone()),
            ..Plan::offered(plan.tag().clone(), plan.notes().clone())
        }
    }
}

impl Plan {
    pub fn offered(tag: PlanTag, notes: Notes) -> Plan {
        Plan {
            built: None,
            scratch: Scratch::default(),
            tag: tag.to_string(),
            notes: notes.names(),
            time_us: None,
        }
    }

    pub fn timed(timed: Timed) -> Plan {
        Plan { time_us: Some(timed.micros), ..timed.plan.into() }
    }

    fn on_gpu(&self) -> PyResult<(&cudnn::Plan, usize)> {
        let found = self
            .built
            .as_ref()
            .and_then(|plan| Some((plan, plan.graph().target().handle()?.gpu().info().ordinal)));
        found.ok_or_else(|| {
            CudnnError::new_err(
                "this plan is for a device profile, on which nothing runs: plan with device=0",
            )
        })
    }
}

#[pymethods]
impl Plan {
    /// Queues its kernels, and returns before they have run.
    ///
    /// `tensors` has an array for each input and output, and a number for each scalar. Nothing is copied.
    /// The stream is a raw handle. By default it is PyTorch's current one, and for other libraries the default stream.
    /// The values of lengths, offsets and page tables steer the kernel's addresses, and are not checked.
    /// Before a CUDA graph captures it, run it once on that stream. Then keep it for as long as the graph.
    #[pyo3(signature = (tensors, *, stream=None))]
    fn execute(&self, tensors: &Bound<PyDict>, stream: Option<usize>) -> PyResult<()> {
        let (plan, ordinal) = self.on_gpu()?;
        execute::execute(plan, ordinal, &self.scratch, tensors, stream)
    }

    /// Runs it on inputs and memory of its own, and compares the results with the graph in f64.
    fn verify(&self, py: Python) -> PyResult<Verdict> {
        let (_current, (plan, _)) = (KeepCurrent::new(), self.on_gpu()?);
        let verdict = py.detach(|| verify::check(std::slice::from_ref(plan))).raise()?;
        Ok(Verdict {
            passed: verdict.passed(),
            rel_error: verdict.rel_error,
            message: verdict.to_string(),
        })
    }

    /// Writes it to a file with its compiled kernels, for `Graph.load_plan`.
    fn save(&self, path: PathBuf) -> PyResult<()> {
        let unbuilt = || {
            CudnnError::new_err(format!("{} is compiled at run time, which needs a GPU", self.tag))
        };
        let _current = KeepCurrent::new();
        SavedPlan::of(self.built.as_ref().ok_or_else(unbuilt)?)
            .and_then(|saved| saved.write(&path))
            .raise()
    }

    /// The scratch memory that it needs, which it allocates itself. It is None for a plan that is not compiled.
    #[getter]
    fn workspace_bytes(&self) -> Option<u64> {
        self.built.as_ref().map(cudnn::Plan::workspace_bytes)
    }

    fn __repr__(&self) -> String {
        format!("<Plan {}>", self.tag)
    }
}
