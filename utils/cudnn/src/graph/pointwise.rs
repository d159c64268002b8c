//! Operations that work element by element.

use cudnn_sys::cudnnPointwiseMode_t as RawMode;
use itertools::Itertools;

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, PROPAGATE_NAN, Port};
use super::tensor::{Tensor, TensorInfo, TensorRole};
use crate::descriptor::{Attribute, Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result, Version};

/// What a mode reads, and what kind of value it gives.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Unary,
    Binary,
    /// dy and x, giving dx.
    Gradient,
    Comparison,
    Logic(usize),
    Index,
    Choice,
}

/// Each line is a variant with its parameters, then cuDNN's mode and its shape. A parameter names
/// the attribute that it sets.
macro_rules! modes {
    ($(
        $(#[$doc:meta])* $name:ident
        $({ $($(#[$field_doc:meta])* $field:ident: $type:ty => $attribute:ident),* $(,)? })?
        = $raw:ident, $shape:expr;
    )*) => {
        /// An element-by-element operation on operands a, b and c. An operand's dimensions of size 1
        /// are broadcast.
        ///
        /// A `Backward` mode takes dy and the input x of its activation, and gives dx.
        #[derive(Debug, Clone, Copy, PartialEq)]
        #[non_exhaustive]
        pub enum Pointwise {
            $($(#[$doc])* $name $({ $($(#[$field_doc])* $field: $type),* })?,)*
        }

        impl Pointwise {
            fn describe(self) -> (Named<RawMode>, Shape, Vec<(Attribute, f64)>) {
                use Shape::*;
                match self {
                    $(Pointwise::$name $({ $($field),* })? => (
                        pastey::paste!(Named(RawMode::[<CUDNN_POINTWISE_ $raw>], stringify!($raw))),
                        $shape,
                        vec![$($((attr!($attribute), f64::from($field))),*)?],
                    ),)*
                }
            }
        }
    };
}

modes! {
    /// a + b
    Add = ADD, Binary;
    /// `alpha`·a + `alpha2`·b
    ScaledAdd {
        /// The factor of the first operand.
        alpha: f64 => OPERATION_POINTWISE_ALPHA1,
        /// The factor of the second.
        alpha2: f64 => OPERATION_POINTWISE_ALPHA2,
    } = ADD, Binary;
    /// a − b
    Sub = SUB, Binary;
    /// a·b
    Mul = MUL, Binary;
    /// The smaller of a and b.
    Min = MIN, Binary;
    /// The larger of a and b.
    Max = MAX, Binary;
    /// a, which converts its type.
    Identity = IDENTITY, Unary;
    /// max(a, 0)
    Relu = RELU_FWD, Unary;
    /// a, limited to a range. cuDNN calls this a ReLU with clips.
    Clamp {
        /// The least result.
        low: f64 => POINTWISE_RELU_LOWER_CLIP,
        /// The greatest.
        high: f64 => POINTWISE_RELU_UPPER_CLIP,
    } = RELU_FWD, Unary;
    /// 1 / (1 + e⁻ᵃ)
    Sigmoid = SIGMOID_FWD, Unary;
    /// a·sigmoid(a), also called SiLU.
    Swish = SWISH_FWD, Unary;
    /// a·Φ(a), with the exact normal distribution.
    Gelu = GELU_FWD, Unary;
    /// The gradient of [`Self::Relu`].
    ReluBackward = RELU_BWD, Gradient;
    /// The gradient of [`Self::Swish`].
    SwishBackward = SWISH_BWD, Gradient;

    /// a where it is positive, and else `slope`·a.
    LeakyRelu {
        /// The factor of negative values.
        slope: f64 => POINTWISE_RELU_LOWER_CLIP_SLOPE,
    } = RELU_FWD, Unary;
    /// A ReLU with all of cuDNN's parameters: below `low` it is `low` + `slope`·(a − `low`).
    LeakyClamp {
        /// Where the slope starts.
        low: f64 => POINTWISE_RELU_LOWER_CLIP,
        /// The greatest result.
        high: f64 => POINTWISE_RELU_UPPER_CLIP,
        /// The slope below `low`.
        slope: f64 => POINTWISE_RELU_LOWER_CLIP_SLOPE,
    } = RELU_FWD, Unary;
    /// tanh a
    Tanh = TANH_FWD, Unary;
    /// a where it is positive, and else `alpha`·(eᵃ − 1).
    Elu {
        /// The size of the most negative result.
        alpha: f64 => POINTWISE_ELU_ALPHA,
    } = ELU_FWD, Unary;
    /// ln(1 + exp(`beta`·a)) / `beta`
    Softplus {
        /// How sharp its bend is.
        beta: f64 => POINTWISE_SOFTPLUS_BETA,
    } = SOFTPLUS_FWD, Unary;
    /// a·sigmoid(`beta`·a)
    SwishWith {
        /// How sharp its bend is.
        beta: f64 => POINTWISE_SWISH_BETA,
    } = SWISH_FWD, Unary;
    /// GELU with Φ approximated by a tanh.
    GeluTanh = GELU_APPROX_TANH_FWD, Unary;

    /// The gradient of [`Self::LeakyRelu`].
    LeakyReluBackward {
        /// As in the forward pass.
        slope: f64 => POINTWISE_RELU_LOWER_CLIP_SLOPE,
    } = RELU_BWD, Gradient;
    /// The gradient of [`Self::LeakyClamp`], and with a slope of 0 that of [`Self::Clamp`].
    LeakyClampBackward {
        /// As in the forward pass.
        low: f64 => POINTWISE_RELU_LOWER_CLIP,
        /// As in the forward pass.
        high: f64 => POINTWISE_RELU_UPPER_CLIP,
        /// As in the forward pass.
        slope: f64 => POINTWISE_RELU_LOWER_CLIP_SLOPE,
    } = RELU_BWD, Gradient;
    /// The gradient of [`Self::Tanh`].
    TanhBackward = TANH_BWD, Gradient;
    /// The gradient of [`Self::Sigmoid`].
    SigmoidBackward = SIGMOID_BWD, Gradient;
    /// The gradient of [`Self::Elu`].
    EluBackward {
        /// As in the forward pass.
        alpha: f64 => POINTWISE_ELU_ALPHA,
    } = ELU_BWD, Gradient;
    /// The gradient of [`Self::Softplus`].
    SoftplusBackward {
        /// As in the forward pass.
        beta: f64 => POINTWISE_SOFTPLUS_BETA,
    } = SOFTPLUS_BWD, Gradient;
    /// The gradient of [`Self::SwishWith`].
    SwishWithBackward {
        /// As in the forward pass.
        beta: f64 => POINTWISE_SWISH_BETA,
    } = SWISH_BWD, Gradient;
    /// The gradient of [`Self::Gelu`].
    GeluBackward = GELU_BWD, Gradient;
    /// The gradient of [`Self::GeluTanh`].
    GeluTanhBackward = GELU_APPROX_TANH_BWD, Gradient;

    /// a + b²
    AddSquare = ADD_SQUARE, Binary;
    /// a / b
    Div = DIV, Binary;
    /// The remainder of a / b, with the sign of a.
    Mod = MOD, Binary;
    /// The remainder of a / b, with the sign of b.
    FloorMod = FLOOR_MOD, Binary;
    /// a to the power b.
    Pow = POW, Binary;
    /// The angle of the point (b, a).
    Atan2 = ATAN2, Binary;
    /// |a|
    Abs = ABS, Unary;
    /// −a
    Neg = NEG, Unary;
    /// 1 / a
    Reciprocal = RECIPROCAL, Unary;
    /// a, rounded up.
    Ceil = CEIL, Unary;
    /// a, rounded down.
    Floor = FLOOR, Unary;
    /// √a
    Sqrt = SQRT, Unary;
    /// 1 / √a
    Rsqrt = RSQRT, Unary;
    /// eᵃ
    Exp = EXP, Unary;
    /// ln a
    Log = LOG, Unary;
    /// sin a
    Sin = SIN, Unary;
    /// cos a
    Cos = COS, Unary;
    /// tan a
    Tan = TAN, Unary;
    /// The error function of a.
    Erf = ERF, Unary;

    /// a = b
    Equal = CMP_EQ, Comparison;
    /// a ≠ b
    NotEqual = CMP_NEQ, Comparison;
    /// a > b
    Greater = CMP_GT, Comparison;
    /// a ≥ b
    GreaterOrEqual = CMP_GE, Comparison;
    /// a < b
    Less = CMP_LT, Comparison;
    /// a ≤ b
    LessOrEqual = CMP_LE, Comparison;
    /// Whether a and b both hold.
    And = LOGICAL_AND, Logic(2);
    /// Whether a or b holds.
    Or = LOGICAL_OR, Logic(2);
    /// Whether a does not hold.
    Not = LOGICAL_NOT, Logic(1);
    /// Each element's position along an axis of a, as an i32. The values of a are not read.
    Index {
        /// The axis, from 0.
        axis: u8 => POINTWISE_AXIS,
    } = GEN_INDEX, Index;
    /// a where c holds, and else b.
    Select = BINARY_SELECT, Choice;
}

impl Pointwise {
    /// How many operands it takes.
    pub fn operands(self) -> usize {
        match self.describe().1 {
            Shape::Unary | Shape::Index => 1,
            Shape::Binary | Shape::Gradient | Shape::Comparison => 2,
            Shape::Logic(count) => count,
            Shape::Choice => 3,
        }
    }

    fn constants(self) -> Vec<f64> {
        self.describe().2.into_iter().map(|(_, value)| value).collect()
    }
}

impl GraphBuilder {
    /// An element-by-element operation. The result has the shape that the operands broadcast to.
    pub fn pointwise(&mut self, mode: Pointwise, operands: &[Tensor]) -> Tensor {
        self.add::<1>(mode, operands.iter().copied())[0]
    }
}

impl Operation for Pointwise {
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
        require!(inputs.len() == self.operands(), "{self:?} takes {} operands", self.operands());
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
