//! Small CUDA kernels that convert tensors: float to half, and copies between equivalent forms.
//!
//! ```no_run
//! let gpu = gpu::Driver::load()?.open(0)?;
//! let nvrtc = gpu::Nvrtc::open("libnvrtc.so.13".as_ref())?;
//! let kernels = check_kernels::Kernels::compile(&gpu, &nvrtc)?;
//! let half = kernels.float_to_half(&gpu.upload(&1f32.to_le_bytes())?)?;
//! assert_eq!(half.read()?, 0x3c00u16.to_le_bytes());
//! # Ok::<(), gpu::Error>(())
//! ```

mod fold;
mod half;

pub use fold::{Fold, Folding};
pub use half::Kernels;
