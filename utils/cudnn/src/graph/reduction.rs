//! Reductions along some axes of a tensor.

use cudnn_sys::cudnnReduceTensorOp_t as Raw;

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::{Op, Reduction};
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result};

impl Reduction {
    fn raw(self) -> Named<Raw> {
        macro_rules! named {
            ($name:ident) => {
                pastey::paste!(Named(Raw::[<CUDNN_REDUCE_TENSOR_ $name>], stringify!($name)))
            };
        }
        match self {
            Reduction::Sum => named!(ADD),
            Reduction::Mean => named!(AVG),
            Reduction::Product => named!(MUL),
            Reduction::NonzeroProduct => named!(MUL_NO_ZEROS),
            Reduction::Min => named!(MIN),
            Reduction::Max => named!(MAX),
            Reduction::MaxAbs => named!(AMAX),
            Reduction::Norm1 => named!(NORM1),
            Reduction::Norm2 => named!(NORM2),
        }
    }
}

impl GraphBuilder {
    /// Reduces `x` over each axis where `dims` has size 1.
    pub fn reduce(&mut self, how: Reduction, x: Tensor, dims: &[u64]) -> Tensor {
        self.add::<1>(Reduce { how, dims: dims.to_vec(), in_groups: false }, [x])[0]
    }

    /// Like [`Self::sum`], where a size may also divide that of `x`. Only attention takes that.
    pub(super) fn sum_in_groups(&mut self, x: Tensor, dims: &[u64]) -> Tensor {
        self.add::<1>(Reduce { how: Reduction::Sum, dims: dims.to_vec(), in_groups: true }, [x])[0]
    }

    /// Sums `x` over each axis where `dims` has size 1.
    pub fn sum(&mut self, x: Tensor, dims: &[u64]) -> Tensor {
        self.reduce(Reduction::Sum, x, dims)
    }

    /// The largest magnitude in `x`, which FP8 training uses to choose the next scale.
    pub fn amax(&mut self, x: Tensor) -> Tensor {
        let rank = self.spec(x).map_or(1, |spec| spec.dims().len());
        self.reduce(Reduction::MaxAbs, x, &vec![1; rank])
    }
}

#[derive(Debug)]
struct Reduce {
    how: Reduction,
    dims: Vec<u64>,
    in_groups: bool,
}

impl Operation for Reduce {
    fn described(&self) -> Option<Op> {
        Some(Op::Reduce(self.how))
    }

    fn tag(&self) -> &'static str {
        "Reduction"
    }

    fn settings(&self) -> String {
        if self.how == Reduction::Sum { "sum".into() } else { self.how.raw().1.to_lowercase() }
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        (vec![attr!(OPERATION_REDUCTION_XDESC)], vec![attr!(OPERATION_REDUCTION_YDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (small, full) = (&self.dims, inputs[0].spec.dims());
        let axes_fit = small.iter().zip(full).all(|(small, full)| {
            small == full || *small == 1 || (self.in_groups && full.checked_rem(*small) == Some(0))
        });
        require!(small.len() == full.len() && axes_fit, "{small:?} does not broadcast to {full:?}");
        Ok(vec![Inferred::from(inputs, small)])
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        let how = self.how.raw();
        let function = Descriptor::new(cudnn, kind!(REDUCTION), how.1)?
            .set_named(attr!(REDUCTION_OPERATOR), how)?
            .set_named(attr!(REDUCTION_COMP_TYPE), math.raw())?
            .finalize()?;
        Descriptor::new(cudnn, kind!(OPERATION_REDUCTION), how.1)?
            .link(attr!(OPERATION_REDUCTION_DESC), &[&function])
    }
}
