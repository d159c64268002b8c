//! Layer, RMS, batch and instance norm, forward and backward.

mod graph;
mod problem;
mod reference;

pub use problem::{Kind, Normalisation};
