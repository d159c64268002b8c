//! Number formats and shapes. Nothing here calls CUDA.

pub mod activation;
pub mod dims;
pub mod dtype;
pub mod float;
