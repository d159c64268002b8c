//! The two sums for each channel that a batch norm starts from.

use cudnn_sys::cudnnGenStatsMode_t as Mode;

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::Op;
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result};

impl GraphBuilder {
    /// For each channel of `x`, the sum of its elements and the sum of their squares, in f32.
    pub fn channel_sums(&mut self, x: Tensor) -> [Tensor; 2] {
        self.add(ChannelSums, [x])
    }
}

#[derive(Debug)]
struct ChannelSums;

impl Operation for ChannelSums {
    fn described(&self) -> Option<Op> {
        Some(Op::ChannelSums)
    }

    fn tag(&self) -> &'static str {
        "GenStats"
    }

    fn settings(&self) -> String {
        String::new()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let sums = vec![attr!(OPERATION_GENSTATS_SUMDESC), attr!(OPERATION_GENSTATS_SQSUMDESC)];
        (vec![attr!(OPERATION_GENSTATS_XDESC)], sums)
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let x = inputs[0].spec.dims();
        require!(x.len() > 1, "{x:?} has no channels");
        let mut dims = vec![1; x.len()];
        dims[1] = x[1];
        Ok([(); 2].map(|()| Inferred::from(inputs, &dims).typed(DataType::F32)).into())
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        let mode = Named(Mode::CUDNN_GENSTATS_SUM_SQSUM, "SUM_SQSUM");
        Descriptor::new(cudnn, kind!(OPERATION_GEN_STATS), "")?
            .set_named(attr!(OPERATION_GENSTATS_MODE), mode)?
            .set_named(attr!(OPERATION_GENSTATS_MATH_PREC), math.raw())
    }
}
