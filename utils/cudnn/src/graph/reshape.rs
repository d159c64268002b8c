//! Other views of a tensor's memory. No element moves.

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::Op;
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result, TensorSpec};

impl GraphBuilder {
    /// The memory of `x` as a tensor of other sizes, packed in the same layout.
    ///
    /// [`Self::with_strides`] gives the view any other order.
    pub fn reshape(&mut self, x: Tensor, dims: &[u64]) -> Tensor {
        self.add::<1>(Reshape::To(dims.to_vec()), [x])[0]
    }

    /// The memory of `x` with two axes exchanged, sizes and strides alike.
    pub fn transpose(&mut self, x: Tensor, axes: [usize; 2]) -> Tensor {
        self.add::<1>(Reshape::Exchanging(axes), [x])[0]
    }
}

#[derive(Debug)]
enum Reshape {
    To(Vec<u64>),
    Exchanging([usize; 2]),
}

impl Operation for Reshape {
    fn described(&self) -> Option<Op> {
        Some(Op::Reshape)
    }

    fn tag(&self) -> &'static str {
        "Reshape"
    }

    /// The result's sizes and strides say it all.
    fn settings(&self) -> String {
        String::new()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        (vec![attr!(OPERATION_RESHAPE_XDESC)], vec![attr!(OPERATION_RESHAPE_YDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let x = &inputs[0].spec;
        let view = |dims: &[u64]| TensorSpec::new(x.dtype(), dims, x.layout());
        let (dims, strides) = (x.dims(), x.strides());
        let spec = match *self {
            Reshape::To(ref to) => {
                let count = |dims: &[u64]| dims.iter().try_fold(1u64, |n, &d| n.checked_mul(d));
                require!(count(to) == count(dims), "{dims:?} and {to:?} differ in size");
                view(to)
            }
            Reshape::Exchanging([a, b]) => {
                require!(
                    a.max(b) < dims.len().min(strides.len()),
                    "{dims:?} has no axis {}",
                    a.max(b)
                );
                view(dims).with_strides(strides).transposed([a, b])
            }
        };
        Ok(vec![Inferred { spec, stored: inputs[0].stored }])
    }

    fn lower(&self, cudnn: Cudnn, _: DataType) -> Result<Descriptor> {
        Descriptor::new(cudnn, kind!(OPERATION_RESHAPE), "")
    }
}
