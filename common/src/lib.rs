//! What the samples share. It is internal to them, and may change between releases.
//!
//! - [`host`] runs on the CPU: number formats, shapes, input data, references and checking.
//! - [`harness`] runs a lesson: arguments, the choice of device, timing and the report.
//!
//! A lesson needs only what is exported here.

pub mod catalogue;
pub mod harness;
pub mod host;

pub use harness::bench::Bench;
pub use harness::entry::ConvLesson;
pub use harness::{Harness, output};
pub use host::Invalid;
pub use host::dims::Layout;
pub use host::dtype::DType;
pub use host::fused::{Activation, Fused, Step};
pub use host::problem::{Op, Problem};
