//! Problems as flags. Each family of operations has one folder.

pub mod attention;
pub mod causal;
pub mod conv;
pub mod family;
pub mod matmul;
pub mod norm;
pub mod pooling;
pub mod problem;
