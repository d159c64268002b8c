//! Convolution, with the fusions and the training step that are built around one.

mod cases;
mod comparisons;
mod device_reference;
mod family;
mod flags;
mod forms;
mod fused;
mod gemm;
mod graph;
pub mod int8;
mod network;
mod plain;
mod problem;
mod reference;

pub use comparisons::{compare_fastest, compare_unfused, rounding_error};
pub use flags::{ProblemFlags, ShapeFlags};
pub use fused::{Fused, Operands, Step};
pub use gemm::gemm;
pub use network::Network;
pub use plain::plain;
pub use problem::{Mode, Op, Problem};
