//! Products of matrices, with their epilogues.

mod family;
mod graph;
mod problem;

pub use problem::{Epilogue, Matmul, Transposed};
