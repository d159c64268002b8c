//! The back-to-back block as a workload.

use cudnn::causal::B2b;

use super::sequence::{Sequence, taps};
use crate::Invalid;
use crate::numbers::dims::{Layout, Storage};
use crate::numbers::dtype::DType;
use crate::ops::tensor::{Draw, TensorDef, Tensors, rms};
use crate::ops::workload::{Precision, Scale, Work, Workload};

/// pᵢ = conv(xᵢ, w_projᵢ); g = p₁·p₂; y = conv(g, w_mixer) + skip·g; y_gated = y·p₀.
///
/// dy is the gradient of y_gated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BackToBack {
    pub sequence: Sequence,
    pub proj_width: u64,
    pub mixer_width: u64,
}

impl BackToBack {
    pub fn b2b(&self) -> B2b {
        B2b {
            sizes: self.sequence.sizes(),
            proj_width: self.proj_width,
            mixer_width: self.mixer_width,
        }
    }

    pub fn checked(self) -> Result<Self, Invalid> {
        self.b2b().validate().map(|()| self).map_err(|error| Invalid(error.to_string()))
    }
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
        let mut json = self.sequence.json();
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
        let (short, long) = (
            self.sequence.accuracy(3 * kp + km, rounding),
            self.sequence.accuracy(batch * seq_len + km, rounding),
        );
        // With so few taps, no stage passes 256, up to which bf16 has every whole number.
        let (proj, mixer, normal) = (taps(kp, 2), taps(km, 16), || Draw::Normal(1.0));
        vec![
            TensorDef::input("x", x.clone(), normal(), Draw::Signs),
            TensorDef::input("w_proj", of(dtype, &[dim, 3, kp]), proj.0, proj.1),
            TensorDef::input("w_mixer", of(dtype, &[dim, km]), mixer.0, mixer.1),
            TensorDef::input("skip", of(dtype, &[dim]), normal(), Draw::Signs),
            TensorDef::input("dy", y.clone(), normal(), Draw::Sparse(batch * seq_len)),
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

    fn scratch_values(&self) -> u64 {
        self.sequence.dims().into_iter().fold(11, u64::saturating_mul)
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

    fn scale(&self, inputs: &Tensors, output: &str) -> Scale {
        let projected = rms(&inputs["x"])
            * rms(&inputs["w_proj"])
            * (self.proj_width.min(self.sequence.seq_len) as f64).sqrt();
        let is_sum = ["dw_proj", "dw_mixer", "dskip"].contains(&output);
        let summed = self.sequence.summed_size(&inputs["dy"]) * projected.powi(3);
        Scale { uncancelled: if is_sum { summed } else { 0.0 }, ..Scale::default() }
    }
}
