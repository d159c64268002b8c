//! Narrow values that share a scale in blocks.

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::Op;
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result, Version};

impl GraphBuilder {
    /// Each element of a batch of matrices times the scale of its block, which has so many rows and
    /// columns. Only a matmul can read the result, and [`Self::with_type`] says in which type.
    pub fn dequantize(&mut self, x: Tensor, scales: Tensor, block: [u32; 2]) -> Tensor {
        self.add::<1>(Dequantize(block), [x, scales])[0]
    }
}

#[derive(Debug)]
struct Dequantize([u32; 2]);

impl Operation for Dequantize {
    fn described(&self) -> Option<Op> {
        Some(Op::Dequantize(self.0))
    }

    fn tag(&self) -> &'static str {
        "BlockScaleDequantize"
    }

    fn settings(&self) -> String {
        format!("{:?}", self.0)
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_BLOCK_SCALE_DEQUANTIZE_XDESC),
            attr!(OPERATION_BLOCK_SCALE_DEQUANTIZE_SCALE_DESC),
        ];
        (read, vec![attr!(OPERATION_BLOCK_SCALE_DEQUANTIZE_YDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (x, scales, block) = (&inputs[0].spec, &inputs[1].spec, self.0);
        require!(block.iter().all(|size| (1..1 << 31).contains(size)), "{block:?} is no block");
        require!(x.dims().len() == 3, "{:?} is no batch of matrices", x.dims());
        let blocks = [1, block[0], block[1]].into_iter().zip(x.dims());
        let wanted: Vec<_> = blocks.map(|(block, size)| size.div_ceil(block.into())).collect();
        require!(
            scales.dims() == wanted,
            "its scales are {:?}, and its blocks {wanted:?}",
            scales.dims()
        );
        let inferred = Inferred::from(&inputs[..1], x.dims());
        Ok(vec![
            Inferred { spec: inferred.spec.with_strides(x.strides()), ..inferred }
                .typed(DataType::F32),
        ])
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        cudnn.require_version(Version(91100), "block scales")?;
        Descriptor::new(cudnn, kind!(OPERATION_BLOCK_SCALE_DEQUANTIZE), "")?
            .set_named(attr!(OPERATION_BLOCK_SCALE_DEQUANTIZE_MATH_PREC), math.raw())?
            .set(
                attr!(OPERATION_BLOCK_SCALE_DEQUANTIZE_BLOCK_SIZE),
                &self.0.map(|size| size as i32),
            )
    }
}
