//! The families of operation. Each has one folder, and one line in the [`registry`].

pub mod attention;
pub mod causal;
pub mod conv;
pub mod dice;
pub mod family;
pub mod matmul;
mod matrix;
pub mod norm;
pub mod pooling;
pub mod registry;
pub mod tensor;
pub mod workload;
