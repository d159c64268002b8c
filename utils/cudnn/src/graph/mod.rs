//! What to compute: tensors, and the operations between them. Each operation has its own file.

mod builder;
mod built;
mod convolution;
mod node;
mod pointwise;
mod reduction;
mod reshape;
mod split;
mod statistics;
mod tensor;
#[cfg(test)]
mod tests;

pub use builder::GraphBuilder;
pub use built::Graph;
pub use convolution::{Conv, ConvMode};
pub use pointwise::Pointwise;
pub use reduction::Reduction;
pub use tensor::{Tensor, TensorId, TensorInfo, TensorRole};
