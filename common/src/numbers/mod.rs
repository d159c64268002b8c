//! Number formats, shapes and files of numbers. Nothing here calls CUDA.

pub mod activation;
pub mod dims;
pub mod dtype;
pub mod float;
pub mod npy;
mod sequences;
mod tokens;
