//! Max and average pooling, forward and backward.

mod problem;
mod reference;

pub use problem::{Kind, Pooled};
