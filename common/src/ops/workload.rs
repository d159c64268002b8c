//! What a sample computes: its tensors, their formula, and its graphs.

use std::sync::Arc;

use anyhow::Result;
use check_kernels::{Folding, Kernels};
use cudnn::GraphBuilder;
use gpu::Buffer;

use super::tensor::{TensorDef, Tensors};

/// What a time is measured against.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Flops(f64),
    Bytes(f64),
}

impl Work {
    /// TFLOP/s or GB/s.
    pub fn rate(self, micros: f64) -> f64 {
        match self {
            Work::Flops(flops) => flops / micros / 1e6,
            Work::Bytes(bytes) => bytes / micros / 1e3,
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Work::Flops(_) => "TFLOP/s",
            Work::Bytes(_) => "GB/s",
        }
    }
}

/// Which of a workload's two independent implementations to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    /// f64 throughout. Everything else is checked against this.
    Reference,
    /// Plain loops that sum in the type a GPU would. `--device host` runs this.
    Working,
}

/// The size of an output's terms, which its rounding errors follow.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Scale {
    /// The size that an element would have if its terms did not happen to cancel.
    pub uncancelled: f64,
    /// The largest such size of any element. It is needed only where that is far above the typical one.
    pub peak: f64,
    /// How far an element moves when its sum moves by 1. Only `Exactness::Near` needs it.
    pub slope: f64,
}

/// Computes every output on the GPU, as f64 in the output's layout, from the inputs by name.
pub type DeviceFormula =
    Box<dyn Fn(&Kernels, &dyn Fn(&str) -> Result<Buffer>) -> Result<Vec<(&'static str, Buffer)>>>;

/// Another workload with the same result, once some tensors have been converted.
pub struct Form {
    pub name: String,
    /// What to change in a PyTorch model to get it.
    pub in_pytorch: String,
    /// One part's work.
    pub workload: Arc<dyn Workload>,
    pub graph: GraphBuilder,
    pub conversions: Vec<(&'static str, Folding)>,
    /// How often the graph runs, each time on the next equal share of the tensors in `split`.
    pub parts: u64,
    pub split: &'static [&'static str],
    /// Why it cannot be tried, or is not worth trying.
    pub obstacle: Option<String>,
}

/// One computation that can be fed, checked and reported on.
pub trait Workload: Send + Sync {
    /// The flags that make it.
    fn flags(&self) -> String;

    /// The report's `problem`.
    fn json(&self) -> serde_json::Value;

    fn tensors(&self) -> Vec<TensorDef>;

    fn work(&self) -> Work;

    /// The share of that work which its last graph does.
    fn share_of_last_graph(&self) -> f64 {
        1.0
    }

    /// Every output, not yet rounded to its type.
    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors;

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale;

    /// Its graphs, in the order that they run. Empty where a lesson describes them, or there are none.
    fn graphs(&self) -> Vec<GraphBuilder> {
        Vec::new()
    }

    /// Numbers that its graphs take by name: as a scalar, or as a tensor that is filled with one.
    fn constants(&self) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// Fills in the inputs that follow from others. `is_exact` says which draws those have.
    fn derive(&self, _inputs: &mut Tensors, _is_exact: bool) {}

    /// Outputs that later formulas read. Each step is checked against what the step before really
    /// stored, so `compute` takes these from its inputs when it finds them there.
    fn intermediates(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether its graphs themselves ask for sums in any order, so that no note need say so.
    fn may_vary(&self) -> bool {
        false
    }

    /// The reference on the GPU, for problems that are too big to check quickly on the host.
    fn device_reference(&self) -> Option<DeviceFormula> {
        None
    }

    /// Equivalent forms that cuDNN may run faster.
    fn forms(&self) -> Vec<Form> {
        Vec::new()
    }

    /// A large problem of the same type, which shows how fast this GPU can compute.
    fn yardstick(&self) -> Option<Arc<dyn Workload>> {
        None
    }

    /// The most f64 values that `compute` holds at once, besides its inputs and outputs.
    fn scratch_values(&self) -> u64 {
        let copies = if self.intermediates().is_empty() { 1 } else { 3 };
        let values = self.tensors().into_iter().map(|tensor| tensor.storage.elements());
        values.fold(0, u64::saturating_add).saturating_mul(copies)
    }

    /// Bytes of device memory that its tensors take.
    fn bytes(&self) -> u64 {
        self.tensors().iter().map(|tensor| tensor.storage.bytes()).fold(0, u64::saturating_add)
    }
}
