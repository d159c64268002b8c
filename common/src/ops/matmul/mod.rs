//! Products of matrices, with their epilogues.

mod graph;
mod problem;
mod reference;

pub use problem::{Epilogue, Matmul, Transposed};
