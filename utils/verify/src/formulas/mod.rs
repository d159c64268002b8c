//! Each operation's formula in f64, with its inputs and how right its results can be.

mod attention;
mod convolution;
mod dequantize;
mod experts;
mod formula;
mod matmul;
mod norm;
mod pointwise;
mod pooling;
mod products;
mod random;
mod reduction;

pub use attention::ports;
use cudnn::{Op, Step};
pub use formula::{Formula, Operands, Sources};
pub use pointwise::needs_positive;

/// An operation that is added to the builder does not compile until it has a line here.
pub fn of(step: &Step) -> Box<dyn Formula + '_> {
    match &step.op {
        &Op::Convolution { pass, ref pad, ref stride, ref dilation, mode, alpha } => Box::new(
            convolution::Convolution::new(step, pass, [pad, stride, dilation], mode, alpha),
        ),
        Op::Matmul => Box::new(matmul::Matmul(step)),
        Op::GroupedMatmul => Box::new(experts::GroupedMatmul(step)),
        Op::Dequantize(block) => Box::new(dequantize::Dequantize(step, *block)),
        Op::Pointwise(mode) => Box::new(pointwise::Elementwise(step, *mode)),
        Op::Reshape => Box::new(pointwise::Reshape(step)),
        Op::Reduce(how) => Box::new(reduction::Reduce(step, *how)),
        Op::ChannelSums => Box::new(reduction::ChannelSums(step)),
        Op::Bernoulli(probability) => Box::new(random::Bernoulli(step, *probability)),
        Op::Norm(norm) => Box::new(norm::Forward(norm::Groups::new(step, *norm))),
        Op::NormBackward(norm) => Box::new(norm::Backward(norm::Groups::new(step, *norm))),
        Op::Pool(pooling) => Box::new(pooling::Forward(step, pooling)),
        Op::PoolBackward(pooling) => Box::new(pooling::Backward(step, pooling)),
        Op::Attention(options) => Box::new(attention::Attend::new(step, options)),
    }
}
