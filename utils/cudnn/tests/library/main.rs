//! Real cuDNN, from the library folder in `CUDNN_PATH`: planning on a device profile, and executing on a GPU.

mod defects;
mod embedding;
mod memory;
mod operations;
mod planning;
mod profiles;
mod released;
mod support;
