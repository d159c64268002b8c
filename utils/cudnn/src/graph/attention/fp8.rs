//! The scales of attention in FP8. A value is stored times its scale, and its descale undoes that.

use crate::DataType::F32;
use crate::Pointwise::Mul;
use crate::graph::builder::GraphBuilder;
use crate::graph::tensor::Tensor;
use crate::{Layout, TensorSpec};

/// The f32 inputs of one element that attention adds to its graph when q is FP8.
///
/// The forward pass has the first six. The backward pass has all but `scale_o`. s stands for the
/// weights, and dp for the gradient of q·kᵀ. Both are rounded to FP8 inside the kernel.
pub const FP8_SCALES: [&str; 13] = [
    "descale_q",
    "descale_k",
    "descale_v",
    "scale_s",
    "descale_s",
    "scale_o",
    "descale_o",
    "descale_do",
    "scale_dp",
    "descale_dp",
    "scale_dq",
    "scale_dk",
    "scale_dv",
];

/// Those of [`FP8_SCALES`] that a pass has. In 16 bits it has none.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Scales(pub [Option<Tensor>; FP8_SCALES.len()]);

impl Scales {
    pub fn are_there(&self) -> bool {
        self.0[0].is_some()
    }

    fn named(&self, name: &str) -> Option<Tensor> {
        self.0[FP8_SCALES.iter().position(|known| *known == name)?]
    }
}

impl GraphBuilder {
    pub(super) fn add_scales(&mut self, q: Tensor, is_backward: bool) -> Scales {
        let is_fp8 = self.spec(q).is_ok_and(|spec| spec.dtype().bits() == 8);
        let spec = TensorSpec::new(F32, &[1; 4], Layout::ChannelsFirst).with_alignment(4);
        Scales(std::array::from_fn(|at| {
            let is_read = if is_backward { FP8_SCALES[at] != "scale_o" } else { at < 6 };
            (is_fp8 && is_read).then(|| self.tensor(FP8_SCALES[at], spec.clone()))
        }))
    }

    pub(super) fn scaled(&mut self, tensor: Tensor, scales: &Scales, names: &[&str]) -> Tensor {
        let factors = names.iter().filter_map(|name| scales.named(name));
        factors.fold(tensor, |tensor, factor| self.pointwise(Mul, &[tensor, factor]))
    }

    /// A real value as it is stored, and in FP8 its largest magnitude, as the output `amax_` and `name`.
    pub(super) fn stored(
        &mut self,
        real: Tensor,
        scales: &Scales,
        name: &str,
    ) -> (Tensor, Option<Tensor>) {
        let amax = scales.are_there().then(|| {
            let amax = self.amax(real);
            self.output_as(&format!("amax_{name}"), amax, F32);
            amax
        });
        (self.scaled(real, scales, &[&format!("scale_{name}")]), amax)
    }
}
