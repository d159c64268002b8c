//! Convolution, and the training step that is built around one.

mod family;
mod flags;
mod graph;
mod network;
mod problem;

pub use flags::{ProblemFlags, ShapeFlags};
pub use network::Network;
pub use problem::{Mode, Op, Problem};
