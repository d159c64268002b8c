//! Products of matrices.

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::Op;
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Layout, Result, TensorSpec};

impl GraphBuilder {
    /// The product of `a`, which is (B, M, K), and `b`, which is (B, K, N). There may be more batch
    /// axes than one, and a size of 1 among them is broadcast.
    ///
    /// Nothing says "transposed": an operand's strides tell which way it lies. int8 sums in i32.
    pub fn matmul(&mut self, a: Tensor, b: Tensor) -> Tensor {
        self.matmul_within(a, b, [None; 3])
    }

    /// Like [`Self::matmul`], where M, N and K may each end at a length for each batch entry.
    pub(super) fn matmul_within(
        &mut self,
        a: Tensor,
        b: Tensor,
        [m, n, k]: [Option<Tensor>; 3],
    ) -> Tensor {
        self.add::<1>(Matmul, [Some(a), Some(b), m, n, k])[0]
    }
}

#[derive(Debug)]
struct Matmul;

impl Operation for Matmul {
    fn described(&self) -> Option<Op> {
        Some(Op::Matmul)
    }

    fn tag(&self) -> &'static str {
        "Matmul"
    }

    fn settings(&self) -> String {
        String::new()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_MATMUL_ADESC),
            attr!(OPERATION_MATMUL_BDESC),
            attr!(OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC),
            attr!(OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC),
            attr!(OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC),
        ];
        (read, vec![attr!(OPERATION_MATMUL_CDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (a, b) = (inputs[0].spec.dims(), inputs[1].spec.dims());
        let rank = a.len();
        require!(rank >= 3 && b.len() == rank, "{a:?} and {b:?} need one rank, of 3 or more");
        require!(a[rank - 1] == b[rank - 2], "{a:?} and {b:?} differ in K");
        let mut dims = [&a[..rank - 1], &b[rank - 1..]].concat();
        // Attention lets a group of heads share one of `b`'s.
        for (size, &other) in dims.iter_mut().zip(&b[..rank - 2]) {
            let fits = *size == 1 || size.checked_rem(other) == Some(0);
            require!(fits, "{b:?} does not broadcast to {a:?}");
            *size = other.max(*size);
        }
        let dtype = if self.math(inputs) == DataType::I32 {
            DataType::I32
        } else {
            inputs[0].spec.dtype().intermediate()
        };
        let spec = TensorSpec::new(dtype, &dims, Layout::ChannelsFirst);
        Ok(vec![Inferred { spec, ..Inferred::from(&inputs[..2], &dims) }])
    }

    fn math(&self, inputs: &[&TensorInfo]) -> DataType {
        match inputs[0].spec.dtype() {
            DataType::I8 => DataType::I32,
            other => other.intermediate(),
        }
    }

    fn multiplies(&self) -> bool {
        true
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        let function = Descriptor::new(cudnn, kind!(MATMUL), "")?
            .set_named(attr!(MATMUL_COMP_TYPE), math.raw())?
            .finalize()?;
        Descriptor::new(cudnn, kind!(OPERATION_MATMUL), "")?
            .link(attr!(OPERATION_MATMUL_DESC), &[&function])
    }
}
