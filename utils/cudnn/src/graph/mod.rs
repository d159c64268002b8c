//! What to compute: tensors, and the operations between them. Each operation has its own file.

mod attention;
mod builder;
mod built;
mod convolution;
mod fold;
mod indices;
mod inspect;
mod likeness;
mod lower;
mod matmul;
mod node;
mod norm;
mod pointwise;
mod pooling;
mod random;
mod reduction;
mod reshape;
mod split;
mod statistics;
mod sums;
mod tensor;
#[cfg(test)]
mod tests;

pub(crate) use attention::Call;
pub use attention::{Attended, Attention, AttentionGradients, Dropout, Mask};
pub use builder::GraphBuilder;
pub use built::Graph;
pub use convolution::{Conv, ConvMode};
pub use norm::{Norm, NormGradients, NormInputs, Statistics};
pub use pointwise::Pointwise;
pub use pooling::{Pool, Pooling};
pub use reduction::Reduction;
pub use tensor::{Tensor, TensorId, TensorInfo, TensorRole};
