//! Attention, forward and backward, with the paged cache and the transformer block built around it.

mod block;
mod block_graphs;
mod family;
mod graph;
mod paged;
mod problem;
mod reference;
mod workload;

pub use block::Block;
pub use paged::Paged;
pub use problem::{Attend, Mask, Order};
