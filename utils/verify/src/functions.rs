//! The function of each pointwise mode. Each is written once, in what Rust and CUDA have in common.

use cudnn::Pointwise;
use libm::{
    atan2, ceil, cos, erf, erfc, exp, expm1, fabs, floor, fmod, log, log1p, pow, sin, sqrt, tan,
    tanh,
};

/// What a function does to the accuracy of its operands.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It keeps whole numbers whole.
    Whole,
    /// It rounds once or twice.
    Rounded,
    /// A GPU approximates it.
    Approximated,
}

pub struct Function {
    /// What the kernel knows it by.
    pub number: u64,
    pub kind: Kind,
    /// Of three operands and the parameters.
    pub apply: fn([f64; 3], [f64; 3]) -> f64,
    pub parameters: [f64; 3],
}

fn pick(condition: bool, yes: f64, no: f64) -> f64 {
    if condition { yes } else { no }
}

macro_rules! functions {
    ($a:ident $b:ident $c:ident $p:ident $q:ident $r:ident;
     $(fn $helper:ident($x:ident) = $body:expr;)* =>
     $($mode:ident $({ $($field:ident: $parameter:ident),* })? is $kind:ident = $formula:expr;)*) => {
        $(fn $helper($x: f64) -> f64 { $body })*

        enum Number { $($mode),* }

        /// The same for a kernel.
        pub const CUDA_FORMULAS: &str = concat!(
            "#define pick(condition, yes, no) ((condition) ? (yes) : (no))\n",
            $("__device__ double ", stringify!($helper), "(double ", stringify!($x), ") { return ", stringify!($body), "; }\n",)*
            "enum Mode { ", $(stringify!($mode), ", ",)* "};\n",
            "__device__ double apply(long long mode, double a, double b, double c, double p, double q, double r) {\n",
            $("if (mode == ", stringify!($mode), ") return ", stringify!($formula), ";\n",)*
            "return 0; }\n"
        );

        #[allow(unused_variables, unused_assignments)]
        pub fn of(mode: Pointwise) -> Function {
            let [mut $p, mut $q, mut $r] = [0.0; 3];
            match mode {
                $(Pointwise::$mode $({ $($field),* })? => {
                    $($($parameter = f64::from($field);)*)?
                    let apply = |[$a, $b, $c]: [f64; 3], [$p, $q, $r]: [f64; 3]| $formula;
                    Function { number: Number::$mode as u64, kind: Kind::$kind, apply, parameters: [$p, $q, $r] }
                })*
            }
        }
    };
}

// A gradient's a is dy, and its b is the activation's input. A NaN in a passes through every ReLU.
functions! {
    a b c p q r;
    fn sigmoid(x) = 1.0 / (1.0 + exp(-x));
    fn normal_below(x) = 0.5 * erfc(-x / sqrt(2.0));
    fn root_of_two_over_pi(x) = x * sqrt(2.0 / atan2(0.0, -1.0));
    fn gelu_tanh(x) = tanh(root_of_two_over_pi(x + 0.044715 * x * x * x));
    =>
    Add is Whole = a + b;
    ScaledAdd { alpha: p, alpha2: q } is Rounded = p * a + q * b;
    Sub is Whole = a - b;
    Mul is Whole = a * b;
    Min is Whole = pick(b < a, b, a);
    Max is Whole = pick(b > a, b, a);
    Identity is Whole = a;
    Relu is Whole = pick(a < 0.0, 0.0, a);
    Clamp { low: p, high: q } is Rounded = pick(a < p, p, pick(a > q, q, a));
    LeakyRelu { slope: p } is Rounded = pick(a < 0.0, p * a, a);
    LeakyClamp { low: p, high: q, slope: r } is Rounded = pick(a < p, p + r * (a - p), pick(a > q, q, a));
    Sigmoid is Approximated = sigmoid(a);
    Swish is Approximated = a * sigmoid(a);
    SwishWith { beta: p } is Approximated = a * sigmoid(p * a);
    Gelu is Approximated = a * normal_below(a);
    GeluTanh is Approximated = 0.5 * a * (1.0 + gelu_tanh(a));
    Tanh is Approximated = tanh(a);
    Elu { alpha: p } is Approximated = pick(a > 0.0, a, p * expm1(a));
    Softplus { beta: p } is Approximated = (pick(p * a > 0.0, p * a, 0.0) + log1p(exp(-fabs(p * a)))) / p;
    ReluBackward is Whole = pick(b > 0.0, a, 0.0);
    LeakyReluBackward { slope: p } is Rounded = pick(b > 0.0, a, p * a);
    LeakyClampBackward { low: p, high: q, slope: r } is Rounded = pick(b > p, pick(b < q, a, 0.0), r * a);
    SigmoidBackward is Approximated = a * sigmoid(b) * sigmoid(-b);
    SwishBackward is Approximated = a * sigmoid(b) * (1.0 + b * sigmoid(-b));
    SwishWithBackward { beta: p } is Approximated = a * sigmoid(p * b) * (1.0 + p * b * sigmoid(-p * b));
    GeluBackward is Approximated = a * (normal_below(b) + root_of_two_over_pi(0.5 * b * exp(-0.5 * b * b)));
    GeluTanhBackward is Approximated = 0.5 * a * (1.0 + gelu_tanh(b))
        * (1.0 + (1.0 - gelu_tanh(b)) * root_of_two_over_pi(b + 0.134145 * b * b * b));
    TanhBackward is Approximated = a * (1.0 - tanh(b) * tanh(b));
    EluBackward { alpha: p } is Approximated = pick(b > 0.0, a, a * p * exp(b));
    SoftplusBackward { beta: p } is Approximated = a * sigmoid(p * b);
    AddSquare is Whole = a + b * b;
    Div is Approximated = a / b;
    Mod is Approximated = fmod(a, b);
    FloorMod is Approximated = a - b * floor(a / b);
    Pow is Approximated = pow(a, b);
    Atan2 is Approximated = atan2(a, b);
    Abs is Whole = fabs(a);
    Neg is Whole = -a;
    Reciprocal is Approximated = 1.0 / a;
    Ceil is Whole = ceil(a);
    Floor is Whole = floor(a);
    Sqrt is Approximated = sqrt(a);
    Rsqrt is Approximated = 1.0 / sqrt(a);
    Exp is Approximated = exp(a);
    Log is Approximated = log(a);
    Sin is Approximated = sin(a);
    Cos is Approximated = cos(a);
    Tan is Approximated = tan(a);
    Erf is Approximated = erf(a);
    Equal is Whole = pick(a == b, 1.0, 0.0);
    NotEqual is Whole = pick(a != b, 1.0, 0.0);
    Greater is Whole = pick(a > b, 1.0, 0.0);
    GreaterOrEqual is Whole = pick(a >= b, 1.0, 0.0);
    Less is Whole = pick(a < b, 1.0, 0.0);
    LessOrEqual is Whole = pick(a <= b, 1.0, 0.0);
    And is Whole = pick(a != 0.0 && b != 0.0, 1.0, 0.0);
    Or is Whole = pick(a != 0.0 || b != 0.0, 1.0, 0.0);
    Not is Whole = pick(a == 0.0, 1.0, 0.0);
    // It is given each element's position in place of its value.
    Index { axis: p } is Whole = a;
    Select is Whole = pick(c != 0.0, a, b);
}

#[cfg(test)]
mod tests {
    use cudnn::Pointwise::*;

    #[test]
    fn each_gradient_is_the_slope_of_its_activation() {
        let (low, high, slope, beta, alpha) = (-0.5, 1.5, 0.25, 1.5, 0.75);
        for (forward, backward) in [
            (Relu, ReluBackward),
            (LeakyRelu { slope }, LeakyReluBackward { slope }),
            (LeakyClamp { low, high, slope }, LeakyClampBackward { low, high, slope }),
            (Sigmoid, SigmoidBackward),
            (Swish, SwishBackward),
            (SwishWith { beta }, SwishWithBackward { beta }),
            (Gelu, GeluBackward),
            (GeluTanh, GeluTanhBackward),
            (Tanh, TanhBackward),
            (Elu { alpha }, EluBackward { alpha }),
            (Softplus { beta }, SoftplusBackward { beta }),
        ] {
            let [f, gradient] = [forward, backward].map(super::of).map(|function| {
                move |a: f64, b: f64| (function.apply)([a, b, 0.0], function.parameters)
            });
            for x in [-4.1, -0.7, -0.2, 0.3, 1.1, 2.6] {
                let slope = (f(x + 1e-6, 0.0) - f(x - 1e-6, 0.0)) / 2e-6;
                assert!((gradient(3.0, x) - 3.0 * slope).abs() < 1e-8, "{backward:?} at {x}");
            }
        }
    }
}
