//! The families of operation. Each has one folder, and one line in the [`registry`].

pub mod causal;
pub mod conv;
pub mod family;
pub mod registry;
pub mod tensor;
pub mod workload;
