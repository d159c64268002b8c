//! Causal conv1d and the back-to-back block, forward and backward, on the host.

mod rows;

use serde::Serialize;

use self::rows::Rows;
use super::dims::{Layout, Storage};
use super::dtype::DType;
use super::fused::{Activation, sigmoid};
use super::workload::{Accuracy, Precision, TensorDef, Tensors, Work, Workload, rms};

/// The sizes and type of one sequence tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Sequence {
    pub batch: u64,
    pub dim: u64,
    pub seq_len: u64,
    pub dtype: DType,
}

impl Sequence {
    pub fn dims(&self) -> [u64; 3] {
        [self.batch, self.dim, self.seq_len]
    }

    pub fn bytes(&self) -> f64 {
        self.dims().iter().map(|&size| size as f64).product::<f64>() * self.dtype.bytes() as f64
    }

    fn flags(&self) -> String {
        format!(
            "--batch {} --dim {} --seq-len {} --dtype {}",
            self.batch, self.dim, self.seq_len, self.dtype
        )
    }

    fn rows(&self, channels_per_dim: u64, width: u64, precision: Precision) -> Rows {
        let [batch, dim, len, width] =
            [self.batch, self.dim * channels_per_dim, self.seq_len, width]
                .map(|size| size as usize);
        Rows { batch, dim, len, width, precision }
    }

    /// The size that a weight gradient would have if its terms did not happen to cancel.
    fn summed_size(&self, dy: &[f64]) -> f64 {
        0.5 * (self.batch as f64 * self.seq_len as f64).sqrt() * rms(dy)
    }
}

fn accuracy(terms: u64, intermediate_error: f64) -> Accuracy {
    Accuracy { terms, intermediate_error, integer_exact: false }
}

fn tap_spread(width: u64) -> f64 {
    1.0 / (width as f64).sqrt()
}

/// y = activation(b + conv(x, w)), and the gradients for a given dy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Causal {
    pub sequence: Sequence,
    pub width: u64,
    /// `Nchw` is NCW, and `Nhwc` is NWH.
    pub layout: Layout,
    /// `Identity` or `Swish`.
    pub activation: Activation,
}

impl Causal {
    pub fn layout_name(&self) -> &'static str {
        if self.layout == Layout::Nhwc { "nwh" } else { "ncw" }
    }

    /// NWH keeps its weights as (K, D).
    pub fn weight_layout(&self) -> Layout {
        if self.layout == Layout::Nhwc { Layout::Chwn } else { Layout::Nchw }
    }

    /// The same convolution in the other layout, and in the types that every GPU has.
    pub fn neighbours(&self) -> Vec<Causal> {
        let formats = itertools::iproduct!(
            [self.sequence.dtype, DType::F16, DType::F32],
            [self.layout, Layout::Nchw, Layout::Nhwc]
        );
        let all = formats.map(|(dtype, layout)| Causal {
            sequence: Sequence { dtype, ..self.sequence },
            layout,
            ..*self
        });
        all.filter(|other| other != self).collect()
    }

    fn activation_name(&self) -> &'static str {
        if self.activation == Activation::Swish { "silu" } else { "identity" }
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
        let mut json = serde_json::json!(self.sequence);
        (json["width"], json["layout"], json["activation"]) =
            (self.width.into(), self.layout_name().into(), self.activation_name().into());
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let Sequence { batch, dim, seq_len, dtype } = self.sequence;
        let sequence = || Storage::new(dtype, self.layout, &self.sequence.dims());
        let taps = |dtype| Storage::new(dtype, self.weight_layout(), &[dim, self.width]);
        let channels = |dtype| Storage::new(dtype, Layout::Nchw, &[dim]);
        // GPUs compute the sigmoid with fast approximations.
        let approximation = if self.activation == Activation::Swish { 1e-5 } else { 0.0 };
        let (short, long) = (
            accuracy(self.width, approximation),
            accuracy(batch * seq_len + self.width, approximation),
        );
        vec![
            TensorDef::input("x", sequence(), 1.0),
            TensorDef::input("w", taps(dtype), tap_spread(self.width)),
            TensorDef::input("b", channels(dtype), 1.0),
            TensorDef::input("dy", sequence(), 1.0),
            TensorDef::output("y", sequence(), short),
            TensorDef::output("dx", sequence(), short),
            TensorDef::output("dw", taps(DType::F32), long),
            TensorDef::output("db", channels(DType::F32), long),
        ]
    }

    fn work(&self) -> Work {
        Work::Bytes(2.0 * self.sequence.bytes())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let rows = self.sequence.rows(1, self.width, precision);
        let [x, w, b, dy] = ["x", "w", "b", "dy"].map(|name| &inputs[name][..]);
        let sums = rows.convolve(x, w);
        let y = rows.map(|at, channel| self.activation.apply(sums[at] + b[channel]));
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

    fn uncancelled_size(&self, inputs: &Tensors, output: &str) -> f64 {
        match output {
            "y" => 0.5 * rms(&inputs["b"]),
            "dx" => 0.5 * rms(&inputs["dy"]) * rms(&inputs["w"]),
            "dw" => self.sequence.summed_size(&inputs["dy"]) * rms(&inputs["x"]),
            _ => self.sequence.summed_size(&inputs["dy"]),
        }
    }
}

/// pᵢ = conv(xᵢ, w_projᵢ); g = p₁·p₂; y = conv(g, w_mixer) + skip·g; y_gated = y·p₀.
///
/// dy is the gradient of y_gated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BackToBack {
    pub sequence: Sequence,
    pub proj_width: u64,
    pub mixer_width: u64,
}

impl Workload for BackToBack {
    fn flags(&self) -> String {
        format!(
            "{} --proj-width {} --mixer-width {}",
            self.sequence.flags(),
            self.proj_width,
            self.mixer_width
        )
    }

    fn json(&self) -> serde_json::Value {
        let mut json = serde_json::json!(self.sequence);
        (json["proj_width"], json["mixer_width"]) =
            (self.proj_width.into(), self.mixer_width.into());
        json
    }

    fn tensors(&self) -> Vec<TensorDef> {
        let (Sequence { batch, dim, seq_len, dtype }, kp, km) =
            (self.sequence, self.proj_width, self.mixer_width);
        let of = |dtype, dims: &[u64]| Storage::new(dtype, Layout::Nchw, dims);
        let (x, y) = (of(dtype, &[batch, dim, 3, seq_len]), of(dtype, &self.sequence.dims()));
        // The projections, the gate and y pass from one stage to the next in the tensors' type.
        let rounding = 2.0 * dtype.roundoff();
        let (short, long) =
            (accuracy(3 * kp + km, rounding), accuracy(batch * seq_len + km, rounding));
        vec![
            TensorDef::input("x", x.clone(), 1.0),
            TensorDef::input("w_proj", of(dtype, &[dim, 3, kp]), tap_spread(kp)),
            TensorDef::input("w_mixer", of(dtype, &[dim, km]), tap_spread(km)),
            TensorDef::input("skip", of(dtype, &[dim]), 1.0),
            TensorDef::input("dy", y.clone(), 1.0),
            TensorDef::output("y", y.clone(), short),
            TensorDef::output("y_gated", y, short),
            TensorDef::output("dx", x, short),
            TensorDef::output("dw_proj", of(DType::F32, &[dim, 3, kp]), long),
            TensorDef::output("dw_mixer", of(DType::F32, &[dim, km]), long),
            TensorDef::output("dskip", of(DType::F32, &[dim]), long),
        ]
    }

    fn work(&self) -> Work {
        Work::Bytes(5.0 * self.sequence.bytes())
    }

    fn compute(&self, inputs: &Tensors, precision: Precision) -> Tensors {
        let (proj, mixer) = (
            self.sequence.rows(3, self.proj_width, precision),
            self.sequence.rows(1, self.mixer_width, precision),
        );
        let [x, w_proj, w_mixer, skip, dy] =
            ["x", "w_proj", "w_mixer", "skip", "dy"].map(|name| &inputs[name][..]);
        let (projected, len) = (proj.convolve(x, w_proj), mixer.len);
        let p = |which: usize, at: usize| projected[(at / len * 3 + which) * len + at % len];

        let gate = mixer.map(|at, _| p(1, at) * p(2, at));
        let mixed = mixer.convolve(&gate, w_mixer);
        let y = mixer.map(|at, channel| mixed[at] + skip[channel] * gate[at]);
        let y_gated = mixer.map(|at, _| y[at] * p(0, at));

        let dmixed = mixer.map(|at, _| dy[at] * p(0, at));
        let through_mixer = mixer.convolve_back(&dmixed, w_mixer);
        let dprojected = proj.map(|index, channel| {
            let at = index / len / 3 * len + index % len;
            let dgate = through_mixer[at] + skip[channel / 3] * dmixed[at];
            [dy[at] * y[at], dgate * p(2, at), dgate * p(1, at)][channel % 3]
        });
        Tensors::from([
            ("dx", proj.convolve_back(&dprojected, w_proj)),
            ("dw_proj", proj.correlate(x, &dprojected)),
            ("dw_mixer", mixer.correlate(&gate, &dmixed)),
            ("dskip", mixer.sum_by_channel(|at| dmixed[at] * gate[at])),
            ("y", y),
            ("y_gated", y_gated),
        ])
    }

    fn uncancelled_size(&self, inputs: &Tensors, output: &str) -> f64 {
        let projected = rms(&inputs["x"])
            * rms(&inputs["w_proj"])
            * (self.proj_width.min(self.sequence.seq_len) as f64).sqrt();
        let is_sum = ["dw_proj", "dw_mixer", "dskip"].contains(&output);
        if is_sum { self.sequence.summed_size(&inputs["dy"]) * projected.powi(3) } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::workload::assert_gradients;

    const SEQUENCE: Sequence = Sequence { batch: 2, dim: 3, seq_len: 5, dtype: DType::F32 };

    fn weighted_by_dy(output: &str) -> impl Fn(&Tensors, &Tensors) -> f64 {
        move |inputs, outputs| outputs[output].iter().zip(&inputs["dy"]).map(|(y, dy)| y * dy).sum()
    }

    #[test]
    fn gradients_match_finite_differences() {
        for (width, activation) in
            [(3, Activation::Identity), (4, Activation::Swish), (7, Activation::Swish)]
        {
            let causal = Causal { sequence: SEQUENCE, width, layout: Layout::Nchw, activation };
            assert_gradients(
                &causal,
                &[("x", "dx"), ("w", "dw"), ("b", "db")],
                weighted_by_dy("y"),
            );
            let block = BackToBack { sequence: SEQUENCE, proj_width: 2, mixer_width: width };
            let pairs =
                [("x", "dx"), ("w_proj", "dw_proj"), ("w_mixer", "dw_mixer"), ("skip", "dskip")];
            assert_gradients(&block, &pairs, weighted_by_dy("y_gated"));
        }
    }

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
