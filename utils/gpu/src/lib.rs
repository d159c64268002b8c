//! The little that [`cudarc`] lacks.
//!
//! - [`Driver`] loads and starts the CUDA driver, and returns an error where cudarc would panic.
//! - [`Gpu`] is one device with one stream, and [`Buffer`] is shared, untyped memory on it.
//! - [`Nvrtc`] compiles CUDA source to a CUBIN with no GPU, and [`Kernel`] launches the result.
//! - [`Recording`] captures work as a CUDA graph, replays it and names its kernels.
//! - [`Timer`] measures work with CUDA events, and [`Timing`] compares several pieces fairly.
//!
//! ```no_run
//! let gpu = gpu::Driver::load()?.open(0)?;
//! let (from, to) = (gpu.upload(&[7; 1 << 20])?, gpu.alloc(1 << 20)?);
//! let copy = || to.copy_from(&from);
//! let micros = gpu::Timer::new(&gpu, &copy)?.sample()?;
//! println!("{} copies 1 MiB in {micros:.1} µs", gpu.info().name);
//! # Ok::<(), gpu::Error>(())
//! ```

mod buffer;
mod checks;
mod device;
mod driver;
mod error;
mod keep_alive;
mod kernel;
mod lent;
mod nvrtc;
mod queue;
mod recording;
mod sharing;
mod tensor_map;
mod timer;

pub use buffer::Buffer;
pub use checks::{require_room, require_separate};
pub use cudarc;
pub use device::{DeviceInfo, Gpu};
pub use driver::Driver;
pub use error::{Error, Result};
pub use keep_alive::{beside_any_capture, in_any_capture, keep_for_recording};
pub use kernel::{Argument, Kernel, Launch, Module};
pub use lent::{Lent, Slice};
pub use nvrtc::{Nvrtc, Source};
pub use recording::Recording;
pub use sharing::Company;
pub use tensor_map::TensorMap;
pub use timer::{Timer, Timing};
