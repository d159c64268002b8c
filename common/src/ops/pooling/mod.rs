//! Max and average pooling, forward and backward.

mod family;
mod problem;

pub use problem::{Kind, Pooled};
