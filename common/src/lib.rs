//! What the samples share. It is internal to them, and may change between releases.
//!
//! A lesson needs only [`lesson`] and its own family in [`ops`]. The rest is for the tools.

pub mod catalogue;
pub mod check;
pub mod child;
pub mod device;
mod invalid;
pub mod lesson;
pub mod numbers;
pub mod ops;
pub mod report;
pub mod run;
pub mod worker;

pub use invalid::Invalid;
