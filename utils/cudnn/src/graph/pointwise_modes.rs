//! The functions that a pointwise operation can apply, each with cuDNN's mode for it.

use cudnn_sys::cudnnPointwiseMode_t as RawMode;

use crate::descriptor::{Attribute, Named, attr};

/// What a mode reads, and what kind of value it gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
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
        #[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Pointwise {
            $($(#[$doc])* $name $({ $($(#[$field_doc])* $field: $type),* })?,)*
        }

        impl Pointwise {
            pub(super) fn describe(self) -> (Named<RawMode>, Shape, Vec<(Attribute, f64)>) {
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

    pub(super) fn constants(self) -> Vec<f64> {
        self.describe().2.into_iter().map(|(_, value)| value).collect()
    }
}
