//! What a sample computes: its tensors and their formula on the host.

use std::collections::BTreeMap;

use super::dims::Storage;

/// Values by tensor name, each in logical order.
pub type Tensors = BTreeMap<&'static str, Vec<f64>>;

/// One tensor that is read or written in device memory.
#[derive(Debug, Clone)]
pub struct TensorDef {
    pub name: &'static str,
    pub storage: Storage,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// Filled with random values of this standard deviation.
    Input {
        spread: f64,
    },
    Output(Accuracy),
}

/// What limits the accuracy of an output, apart from its own type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Accuracy {
    /// The most products that one element sums.
    pub terms: u64,
    /// The relative error that rounded intermediates and approximate functions may add.
    pub intermediate_error: f64,
    /// Whether it only multiplies and adds, so that small integers give an exact result.
    pub integer_exact: bool,
}

impl TensorDef {
    pub fn input(name: &'static str, storage: Storage, spread: f64) -> Self {
        TensorDef { name, storage, role: Role::Input { spread } }
    }

    pub fn output(name: &'static str, storage: Storage, accuracy: Accuracy) -> Self {
        TensorDef { name, storage, role: Role::Output(accuracy) }
    }

    pub fn is_output(&self) -> bool {
        matches!(self.role, Role::Output(_))
    }
}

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

/// A computation that the harness can feed, check and report on.
pub trait Workload: Send + Sync {
    /// The flags that make it.
    fn flags(&self) -> String;

    /// The report's `problem`.
    fn json(&self) -> serde_json::Value;

    /// Its inputs, then its outputs.
    fn tensors(&self) -> Vec<TensorDef>;

    /// The numbers that a graph takes by value.
    fn scalars(&self) -> Vec<(&'static str, f32)> {
        Vec::new()
    }

    fn work(&self) -> Work;

    /// Every output, not yet rounded to its type.
    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors;

    /// The size that an output's elements would have if its terms did not happen to cancel.
    ///
    /// Rounding errors follow this, so it keeps a result near zero from looking wrong.
    fn uncancelled_size(&self, _inputs: &Tensors, _output: &str) -> f64 {
        0.0
    }

    /// An output that later formulas branch on, as a ReLU's gradient does on its input.
    ///
    /// A value near zero may rightly fall on either side. So if `compute` finds this tensor among
    /// its inputs, it takes its branches from there. The tensor itself is still checked.
    fn branches_on(&self) -> Option<&'static str> {
        None
    }

    /// Bytes of device memory that its tensors take.
    fn bytes(&self) -> u64 {
        self.tensors().iter().map(|tensor| tensor.storage.bytes()).fold(0, u64::saturating_add)
    }
}

/// The root mean square.
pub fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

/// Tests each (input, gradient) pair against central differences of `loss(inputs, outputs)`.
#[cfg(test)]
pub fn assert_gradients(
    workload: &dyn Workload,
    pairs: &[(&'static str, &'static str)],
    loss: impl Fn(&Tensors, &Tensors) -> f64,
) {
    let inputs = super::data::generate(&workload.tensors(), 5, super::data::Fill::Normal);
    let outputs = workload.compute(&inputs, Precision::Reference);
    for (input, gradient) in pairs {
        for (index, expected) in outputs[gradient].iter().enumerate() {
            let [above, below] = [1e-6, -1e-6].map(|step| {
                let mut moved = inputs.clone();
                moved.get_mut(input).unwrap()[index] += step;
                loss(&moved, &workload.compute(&moved, Precision::Reference))
            });
            let slope = (above - below) / 2e-6;
            assert!(
                (slope - expected).abs() < 1e-6 * (1.0 + expected.abs()),
                "{gradient}[{index}]: {expected} against {slope}"
            );
        }
    }
}
