//! Products of matrices, with their epilogues.

mod experts;
mod family;
mod graph;
mod problem;

pub use experts::Experts;
pub use problem::{Epilogue, Matmul, Transposed};
