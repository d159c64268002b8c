//! What every operation provides. A *port* is a place in a step's list of inputs.

use cudnn::{DataType, Result, Step, TensorInfo};

use crate::accuracy::{Accuracy, Precision, Scale};
use crate::device::{Kernels, View};
use crate::draw::Draws;
use crate::value::Value;

pub trait Formula {
    /// What a tensor is filled with, if this is the first step to read it.
    fn draws(&self, port: usize, sources: &Sources) -> Result<Draws>;

    /// One for each result, given one for each input in use. `None` for one that is not compared.
    fn accuracies(&self, operands: &[Accuracy]) -> Result<Vec<Option<Accuracy>>>;

    /// The results in logical order, not yet rounded to their types.
    fn compute(&self, at: &Operands) -> Result<Vec<Vec<f64>>>;

    /// The same by a kernel, if it has one for these operands.
    fn compute_on_gpu(&self, _at: &Operands, _kernels: &Kernels) -> Result<Option<Vec<View>>> {
        Ok(None)
    }

    /// One for each result. Those that are left out have no terms that could cancel.
    fn scales(&self, at: &Operands) -> Result<Vec<Scale>>;

    /// The multiplications that it takes.
    fn products(&self) -> f64 {
        0.0
    }

    /// The f64 values that `compute` holds besides its operands and results.
    fn scratch_values(&self) -> u64 {
        0
    }

    /// Whether this port takes what a forward pass saved. The reference then keeps to its own value.
    fn is_saved(&self, _port: usize) -> bool {
        false
    }

    /// The result that is random. The reference takes a run's own, if that is likely.
    fn random_result(&self) -> Option<&TensorInfo> {
        None
    }

    /// New values for some ports, given those of its inputs that were drawn.
    fn derive(&self, _drawn: &dyn Fn() -> Operands) -> Result<Vec<(usize, Vec<f64>)>> {
        Ok(Vec::new())
    }
}

/// What is known of a step's inputs before any has values, by port.
pub struct Sources {
    /// Their types in memory, before any conversion.
    pub dtypes: Vec<DataType>,
    /// Their sizes without padded channels.
    pub dims: Vec<Vec<u64>>,
    /// Whether every one of them can be small whole numbers.
    pub can_be_whole: bool,
}

/// A step's inputs, by port.
pub struct Operands {
    pub values: Vec<Option<Value>>,
    pub precision: Precision,
    /// Whether they come from the exact draws.
    pub are_exact: bool,
    /// What a run gave for [`Formula::random_result`].
    pub random: Option<Value>,
}

impl Operands {
    pub fn get(&self, port: usize) -> Option<&Value> {
        self.values.get(port)?.as_ref()
    }

    pub fn value(&self, port: usize) -> &Value {
        self.get(port).expect("the builder gives this port a tensor")
    }

    pub fn host(&self, port: usize) -> Result<&[f64]> {
        Ok(self.value(port).on_host()?)
    }

    pub fn optional(&self, port: usize) -> Result<Option<&[f64]>> {
        self.get(port).map(|_| self.host(port)).transpose()
    }

    /// The scale of `factor` times a sum of so many unrelated products of all these operands.
    pub fn scale_of_sum(&self, factor: f64, terms: f64) -> Result<Scale> {
        let mut scale = Scale { uncancelled: factor * terms.sqrt(), peak: 0.0, slope: factor };
        for value in self.values.iter().flatten() {
            scale.uncancelled *= value.size()?;
            scale.slope *= if self.are_exact { value.grain()? } else { 0.0 };
        }
        Ok(scale)
    }
}

/// The tensor at a port that is always in use.
pub fn input(step: &Step, port: usize) -> &TensorInfo {
    step.inputs[port].as_ref().expect("the builder gives this port a tensor")
}
