//! What to compute: tensors, and the operations between them. Each operation has its own file.

mod attention;
mod builder;
mod convolution;
mod dequantize;
mod experts;
mod fold;
mod indices;
mod inspect;
mod likeness;
mod lower;
mod matmul;
mod node;
mod norm;
mod op;
mod pointwise;
mod pointwise_modes;
mod pooling;
mod random;
mod reduction;
mod reshape;
mod split;
mod statistics;
mod steps;
mod sums;
mod tensor;
#[cfg(test)]
mod tests;
mod zero_bias;

pub(crate) use attention::{ANY_VERSION, Call};
pub use attention::{
    Attended, Attention, AttentionGradients, Dropout, FP8_SCALES, Mask, ScoreChange,
};
pub use builder::GraphBuilder;
pub use convolution::Conv;
pub(crate) use lower::Lowered;
pub use norm::{NormGradients, NormInputs, Statistics};
pub use op::{ConvMode, ConvPass, Norm, Op, Pool, Pooling, Reduction};
pub use pointwise_modes::Pointwise;
pub use steps::Step;
pub use tensor::{Tensor, TensorId, TensorInfo, TensorRole};
