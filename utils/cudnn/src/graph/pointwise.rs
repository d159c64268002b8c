//! Operations that work element by element.

use itertools::Itertools;

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, PROPAGATE_NAN, Port};
use super::op::Op;
use super::pointwise_modes::{Pointwise, Shape};
use super::tensor::{Tensor, TensorInfo, TensorRole};
use crate::descriptor::{Descriptor, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result, Version};

impl GraphBuilder {
    /// An element-by-element operation. The result has the shape that the operands broadcast to.
    pub fn pointwise(&mut self, mode: Pointwise, operands: &[Tensor]) -> Tensor {
        self.add::<1>(mode, operands.iter().copied())[0]
    }
}

impl Operation for Pointwise {
    fn described(&self) -> Option<Op> {
        Some(Op::Pointwise(*self))
    }

    fn tag(&self) -> &'static str {
        self.describe().0.1
    }

    /// Modes that share a tag differ in their number of constants.
    fn settings(&self) -> String {
        format!("{:?}", self.constants())
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let x = attr!(OPERATION_POINTWISE_XDESC);
        if self.describe().1 == Shape::Gradient {
            let (dy, dx) = (attr!(OPERATION_POINTWISE_DYDESC), attr!(OPERATION_POINTWISE_DXDESC));
            return (vec![dy, x], vec![dx]);
        }
        let read = [x, attr!(OPERATION_POINTWISE_BDESC), attr!(OPERATION_POINTWISE_TDESC)];
        (read[..self.operands()].to_vec(), vec![attr!(OPERATION_POINTWISE_YDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (count, plural) = (self.operands(), if self.operands() == 1 { "" } else { "s" });
        require!(inputs.len() == count, "{self:?} takes {count} operand{plural}");
        require!(self.constants().iter().all(|c| c.is_finite()), "{self:?} is not finite");
        let mut dims = inputs[0].spec.dims().to_vec();
        for other in inputs.iter().map(|input| input.spec.dims()) {
            let axes_fit = other.iter().zip(&dims).all(|(a, b)| a == b || *a == 1 || *b == 1);
            require!(
                other.len() == dims.len() && axes_fit,
                "{other:?} does not broadcast to {dims:?}"
            );
            dims.iter_mut().zip(other).for_each(|(size, other)| *size = (*size).max(*other));
        }
        if let Pointwise::Index { axis } = *self {
            require!(usize::from(axis) < dims.len(), "{dims:?} has no axis {axis}");
        }

        // What is broadcast says nothing of the result's layout or type, and nor does a condition.
        let values = &inputs[..inputs.len().min(2)];
        let fullness =
            |input: &&TensorInfo| (input.role != TensorRole::Scalar, input.spec.elements());
        let result = Inferred::from(&values.iter().copied().max_set_by_key(fullness), &dims);
        Ok(vec![match self.describe().1 {
            Shape::Comparison | Shape::Logic(_) => result.typed(DataType::Bool),
            Shape::Index => result.typed(DataType::I32),
            _ => result,
        }])
    }

    fn math(&self, inputs: &[&TensorInfo]) -> DataType {
        let is_f64 = inputs.iter().any(|input| input.spec.dtype() == DataType::F64);
        match self.describe().1 {
            Shape::Logic(_) => DataType::Bool,
            _ if is_f64 => DataType::F64,
            _ => DataType::F32,
        }
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        let (mode, _, parameters) = self.describe();
        match self {
            Pointwise::Atan2 => cudnn.require_version(Version(90100), mode.1)?,
            Pointwise::FloorMod => cudnn.require_version(Version(92700), mode.1)?,
            _ => {}
        }
        let set_parameters = |to: Descriptor| {
            parameters.iter().try_fold(to, |to, &(name, value)| to.set_factor(name, value, math))
        };
        let function = Descriptor::new(cudnn, kind!(POINTWISE), mode.1)?
            .set_named(attr!(POINTWISE_MODE), mode)?
            .set_named(attr!(POINTWISE_MATH_PREC), math.raw())?;
        // Left to itself, a ReLU turns a NaN into its lower clip.
        let function = match mode.1.starts_with("RELU") {
            true => function.set_named(attr!(POINTWISE_NAN_PROPAGATION), PROPAGATE_NAN)?,
            false => function,
        };
        let operation = Descriptor::new(cudnn, kind!(OPERATION_POINTWISE), mode.1)?;
        let (function, operation) = match *self {
            Pointwise::ScaledAdd { .. } => (function, set_parameters(operation)?),
            Pointwise::Index { axis } => {
                (function.set(attr!(POINTWISE_AXIS), &[i64::from(axis)])?, operation)
            }
            _ => (set_parameters(function)?, operation),
        };
        operation.link(attr!(OPERATION_POINTWISE_PW_DESCRIPTOR), &[&function.finalize()?])
    }
}
