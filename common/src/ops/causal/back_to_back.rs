//! The back-to-back block: its shape, and its formula as a graph.

use cudnn::Pointwise::{Add, Equal, Index, Mul};
use cudnn::causal::B2b;
use cudnn::{Conv, DataType, Graph, GraphBuilder, Reduction};
use verify::{Draw, Draws, Hints};

use super::sequence::{Sequence, causal, taps};
use crate::Invalid;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::problem::{AnyProblem, Work, by_name};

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

impl AnyProblem for BackToBack {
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

    fn work(&self) -> Work {
        Work::Bytes(5.0 * self.sequence.bytes())
    }

    fn formula(&self) -> Vec<GraphBuilder> {
        let (Sequence { batch, dim, seq_len, dtype }, mut g) = (self.sequence, Graph::builder());
        let (three, one) = ([batch, 3 * dim, seq_len], self.sequence.dims());
        let (proj, mixer) = ([3 * dim, 1, self.proj_width], [dim, 1, self.mixer_width]);
        let inputs = [
            ("x", three),
            ("w_proj", proj),
            ("w_mixer", mixer),
            ("skip", [1, dim, 1]),
            ("dy", one),
        ];
        let [x, w_proj, w_mixer, skip, dy] =
            inputs.map(|(name, dims)| g.tensor(name, Layout::Nchw.spec(dtype, &dims)));
        let (short, long) = (|| causal(self.proj_width), || causal(self.mixer_width));

        // No operation slices, so a filter of one tap picks each of a channel's three projections.
        let by_channel = g.reshape(w_proj, &[dim, 3, self.proj_width]);
        let by_channel = g.reduce(Reduction::Max, by_channel, &[dim, 3, 1]);
        let place = g.pointwise(Index { axis: 1 }, &[by_channel]);
        let picks = [0.0, 1.0, 2.0].map(|which| {
            let which = g.constant(which, 3, DataType::F32);
            let is_it = g.pointwise(Equal, &[place, which]);
            g.with_type(is_it, DataType::F32)
        });

        // The projections and the gate pass from one stage to the next in the tensors' type.
        let projected = g.conv_fprop(x, w_proj, short());
        g.with_type(projected, dtype.into());
        let p = picks.map(|pick| g.conv_fprop(projected, pick, Conv::new(1)));
        let gate = g.pointwise(Mul, &[p[1], p[2]]);
        g.with_type(gate, dtype.into());
        let parts = [g.conv_fprop(gate, w_mixer, long()), g.pointwise(Mul, &[gate, skip])];
        let y = g.pointwise(Add, &parts);
        let y_gated = g.pointwise(Mul, &[y, p[0]]);

        let d_mixed = g.pointwise(Mul, &[dy, p[0]]);
        let parts =
            [g.conv_dgrad(d_mixed, w_mixer, long(), &one), g.pointwise(Mul, &[d_mixed, skip])];
        let (d_gate, mut d_projected) = (g.pointwise(Add, &parts), None);
        for (factors, pick) in [[dy, y], [d_gate, p[2]], [d_gate, p[1]]].iter().zip(picks) {
            let d_p = g.pointwise(Mul, factors);
            let spread = g.conv_dgrad(d_p, pick, Conv::new(1), &three);
            d_projected =
                Some(d_projected.map_or(spread, |earlier| g.pointwise(Add, &[earlier, spread])));
        }
        let (d_projected, through_skip) =
            (d_projected.unwrap_or(x), g.pointwise(Mul, &[d_mixed, gate]));
        let dx = g.conv_dgrad(d_projected, w_proj, short(), &three);
        let sums = [
            ("dw_proj", g.conv_wgrad(x, d_projected, short(), &proj)),
            ("dw_mixer", g.conv_wgrad(gate, d_mixed, long(), &mixer)),
            ("dskip", g.sum(through_skip, &[1, dim, 1])),
        ];
        g.output("y", y).output("y_gated", y_gated).output("dx", dx);
        sums.into_iter().for_each(|(name, sum)| _ = g.output_as(name, sum, DataType::F32));
        vec![g]
    }

    fn hints(&self) -> Hints {
        let (Sequence { batch, dim, seq_len, dtype }, kp, km) =
            (self.sequence, self.proj_width, self.mixer_width);
        let shapes = [
            ("x", "dx", &[batch, dim, 3, seq_len][..]),
            ("w_proj", "dw_proj", &[dim, 3, kp]),
            ("w_mixer", "dw_mixer", &[dim, km]),
            ("skip", "dskip", &[dim]),
        ];
        let storages = shapes.into_iter().flat_map(|(name, gradient, dims)| {
            [(name, dtype), (gradient, if name == "x" { dtype } else { DType::F32 })]
                .map(|(name, dtype)| (name, Layout::Nchw.spec(dtype, dims)))
        });
        let signs = || Draws::new(Draw::Normal(1.0), Draw::Signs);
        // With so few taps, no stage passes 256, up to which bf16 has every whole number.
        let draws = [
            ("x", signs()),
            ("w_proj", taps(kp, 2)),
            ("w_mixer", taps(km, 16)),
            ("skip", signs()),
            ("dy", self.sequence.gradient_draws()),
        ];
        Hints { storages: by_name(storages), draws: by_name(draws), ..Hints::default() }
    }
}
