//! Scaled dot-product attention. cuDNN recognises it as a pattern of plain operations, and then runs
//! it in one kernel that never stores the scores.

mod backward;
mod call;
mod change;
mod describe;
mod forward;
mod fp8;
mod options;
mod pages;
mod scores;
mod single;

pub use backward::AttentionGradients;
pub(crate) use call::{ANY_VERSION, Call};
pub use change::ScoreChange;
pub use forward::Attended;
pub use fp8::FP8_SCALES;
pub use options::{Attention, Dropout, Mask};
