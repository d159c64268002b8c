//! The grouped matmul of a mixture of experts.

use cudnn_sys::cudnnMoeGroupedMatmulMode_t as Mode;

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::Op;
use super::tensor::{Tensor, TensorInfo, TensorRole};
use crate::descriptor::{Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Layout, Result, TensorSpec, Version};

impl GraphBuilder {
    /// Multiplies each expert's rows of `tokens`, (1, T, K), by its matrix in `weights`, (E, K, N).
    ///
    /// The rows are sorted by expert. `starts` is an i32 input of (E, 1, 1) with each one's first row.
    /// It steers the kernel's addresses, and [`crate::Binding`] says how to bind it.
    pub fn grouped_matmul(&mut self, tokens: Tensor, weights: Tensor, starts: Tensor) -> Tensor {
        self.add::<1>(GroupedMatmul, [tokens, weights, starts])[0]
    }
}

#[derive(Debug)]
struct GroupedMatmul;

impl Operation for GroupedMatmul {
    fn described(&self) -> Option<Op> {
        Some(Op::GroupedMatmul)
    }

    fn tag(&self) -> &'static str {
        "MoeGroupedMatmul"
    }

    fn settings(&self) -> String {
        String::new()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_MOE_GROUPED_MATMUL_TOKEN_DESC),
            attr!(OPERATION_MOE_GROUPED_MATMUL_WEIGHT_DESC),
            attr!(OPERATION_MOE_GROUPED_MATMUL_FIRST_TOKEN_OFFSET_DESC),
        ];
        (read, vec![attr!(OPERATION_MOE_GROUPED_MATMUL_OUTPUT_DESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (a, b, starts) = (inputs[0].spec.dims(), inputs[1].spec.dims(), inputs[2]);
        let fit = matches!((a, b), ([1, _, k], [_, inner, _]) if k == inner);
        require!(fit, "{a:?} and {b:?} are not (1, T, K) and (E, K, N)");
        let spec = &starts.spec;
        require!(
            (starts.role, spec.dtype(), spec.dims(), spec.bytes())
                == (TensorRole::Input, DataType::I32, &[b[0], 1, 1][..], 4 * b[0]),
            "{} must be a packed I32 input of [{}, 1, 1]",
            starts.name,
            b[0]
        );
        let dims = [1, a[1], b[2]];
        let spec = TensorSpec::new(DataType::F32, &dims, Layout::ChannelsFirst);
        Ok(vec![Inferred { spec, ..Inferred::from(&inputs[..2], &dims) }])
    }

    fn multiplies(&self) -> bool {
        true
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        cudnn.require_version(Version(91800), "a grouped matmul")?;
        let mode = Named(Mode::CUDNN_MOE_GROUPED_MATMUL_MODE_NONE, "NONE");
        Descriptor::new(cudnn, kind!(OPERATION_MOE_GROUPED_MATMUL), "")?
            .set_named(attr!(OPERATION_MOE_GROUPED_MATMUL_MODE), mode)?
            .set_named(attr!(OPERATION_MOE_GROUPED_MATMUL_MATH_PREC), math.raw())?
            .set(attr!(OPERATION_MOE_GROUPED_MATMUL_TOP_K), &[1i32])
    }
}
