//! What the samples share. It is internal to them, and may change between releases.
//!
//! A lesson needs only [`lesson`] and its own family in [`ops`]. The tools use the rest too.

pub mod catalogue;
pub mod child;
pub mod device;
mod invalid;
pub mod lesson;
pub mod numbers;
pub mod ops;
pub mod report;
pub mod run;

pub use invalid::Invalid;
