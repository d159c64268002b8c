//! Running plans in a process of their own, so that one that crashes or hangs is a result.
//!
//! The parent sends one question at a time. The worker names each plan before it runs, and answers.

mod message;
mod parent;
mod serve;

pub use message::Suspect;
pub use parent::{Answer, Crash, Worker};
pub use serve::{Watch, serve_if_worker};
