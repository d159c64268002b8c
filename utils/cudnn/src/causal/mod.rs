//! Causal conv1d: its shapes and buffers, and cuDNN's [`Calls`] for it.
//!
//! Each of D channels has its own filter of K taps, and sees only the present and the past:
//!
//! y\[t\] = activation(b + Σⱼ w\[j\]·x\[t − (K − 1) + j\]), with zeros before t = 0.
//!
//! ```
//! use cudnn::causal::{Activation, Conv1d, Element, Layout, Sizes};
//!
//! let sizes = Sizes { batch: 8, dim: 4096, seq_len: 2048, element: Element::Bf16 };
//! let conv = Conv1d { sizes, width: 4, layout: Layout::Ncw, activation: Activation::Silu };
//! assert_eq!(conv.sizes.elements(), 1 << 26);
//! assert!(Conv1d { width: 0, ..conv }.validate().is_err());
//! ```

mod calls;
mod fft;
mod problem;

pub use self::calls::*;
pub use self::fft::{Fft, MAX_FFT_WIDTH};
pub use self::problem::*;
