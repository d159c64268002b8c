//! Layer, RMS, batch and instance norm, forward and backward.

mod family;
mod graph;
mod problem;

pub use problem::{Kind, Normalisation};
