//! Causal conv1d as a workload: its tensors, and its formulas on the host.

use cudnn::GraphBuilder;

use super::conv1d::Causal;
use super::sequence::{Sequence, taps};
use crate::numbers::activation::{Activation, sigmoid};
use crate::numbers::dims::{Layout, Storage};
use crate::numbers::dtype::DType;
use crate::ops::tensor::{Draw, TensorDef, Tensors, rms};
use crate::ops::workload::{Precision, Scale, Work, Workload};

/// On exact inputs the bias lifts every sum to where SiLU changes nothing, to within 1e-9.
const EXACT_BIAS: f64 = 40.0;
const EXACT_TAPS: u64 = 16;

impl Causal {
    /// The sums before the bias, and y.
    pub(super) fn forward(&self, inputs: &Tensors, precision: Precision) -> (Vec<f64>, Vec<f64>) {
        let (rows, b) = (self.sequence.rows(1, self.width, precision), &inputs["b"]);
        let sums = rows.convolve(&inputs["x"], &inputs["w"]);
        let y = rows.map(|at, channel| self.activation.apply(sums[at] + b[channel]));
        (sums, y)
    }
}

impl Workload for Causal {
    fn flags(&self) -> String {
        format!(
            "{} --width {} --layout {} --activation {}",
            self.sequence.flags(),
            self.width,
            self.layout_name(),
            self.activation_name()
        )
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.sequence.json();
        (json["width"], json["layout"], json["activation"]) =
            (self.width.into(), self.layout_name().into(), self.activation_name().into());
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let Sequence { batch, dim, seq_len, dtype } = self.sequence;
        let sequence = || Storage::new(dtype, self.layout, &self.sequence.dims());
        let filters = |dtype| Storage::new(dtype, Layout::Nchw, &[dim, self.width]);
        let channels = |dtype| Storage::new(dtype, Layout::Nchw, &[dim]);
        // GPUs compute the sigmoid with fast approximations.
        let approximation = if self.activation == Activation::Swish { 1e-5 } else { 0.0 };
        let [short, long] = [self.width, batch * seq_len + self.width]
            .map(|terms| self.sequence.accuracy(terms, approximation));
        let ((usual, exact), normal) = (taps(self.width, EXACT_TAPS), Draw::Normal(1.0));
        vec![
            TensorDef::input("x", sequence(), normal.clone(), Draw::Signs),
            TensorDef::input("w", filters(dtype), usual, exact),
            TensorDef::input("b", channels(dtype), normal.clone(), Draw::Given(vec![EXACT_BIAS])),
            TensorDef::input("dy", sequence(), normal, Draw::Sparse(batch * seq_len)),
            TensorDef::output("y", sequence(), short),
            TensorDef::output("dx", sequence(), short),
            TensorDef::output("dw", filters(DType::F32), long),
            TensorDef::output("db", channels(DType::F32), long),
        ]
    }

    fn work(&self) -> Work {
        Work::Bytes(2.0 * self.sequence.bytes())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let rows = self.sequence.rows(1, self.width, precision);
        let ([x, w, b, dy], (sums, y)) =
            (["x", "w", "b", "dy"].map(|name| &inputs[name][..]), self.forward(inputs, precision));
        let slope = |t: f64| {
            if self.activation == Activation::Swish {
                sigmoid(t) * (1.0 + t * sigmoid(-t))
            } else {
                1.0
            }
        };
        let dsums = rows.map(|at, channel| dy[at] * slope(sums[at] + b[channel]));
        drop(sums);
        let (dx, dw, db) = (
            rows.convolve_back(&dsums, w),
            rows.correlate(x, &dsums),
            rows.sum_by_channel(|at| dsums[at]),
        );
        [("y", y), ("dx", dx), ("dw", dw), ("db", db)].into()
    }

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let uncancelled = match output {
            "y" => 0.5 * rms(&inputs["b"]),
            "dx" => 0.5 * rms(&inputs["dy"]) * rms(&inputs["w"]),
            "dw" => self.sequence.summed_size(&inputs["dy"]) * rms(&inputs["x"]),
            _ => self.sequence.summed_size(&inputs["dy"]),
        };
        Scale { uncancelled, ..Scale::default() }
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        self.in_running_order(self.convolutions())
    }

    fn constants(&self) -> Vec<(&'static str, f64)> {
        vec![("ones", 1.0), ("row_ones", 1.0), ("dw_before", 0.0), ("db_before", 0.0)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_tap_meets_the_present() {
        let sequence = Sequence { batch: 1, dim: 1, seq_len: 3, dtype: DType::F32 };
        let causal =
            Causal { sequence, width: 2, layout: Layout::Nchw, activation: Activation::Identity };
        let inputs = [
            ("x", vec![1.0, 2.0, 3.0]),
            ("w", vec![10.0, 1.0]),
            ("b", vec![0.5]),
            ("dy", vec![0.0; 3]),
        ]
        .into();
        for precision in [Precision::Reference, Precision::Working] {
            assert_eq!(causal.compute(&inputs, precision)["y"], [1.5, 12.5, 23.5]);
        }
    }
}
