//! Attention, forward and backward, with the paged cache and the transformer block built around it.

mod block;
mod family;
mod graph;
mod paged;
mod problem;
mod rope;

pub use block::Block;
pub use paged::Paged;
pub use problem::{Attend, Mask, Order};
pub use rope::Rope;
