//! Causal conv1d and the back-to-back block, forward and backward.

mod back_to_back;
mod chains;
mod conv1d;
mod family;
mod sequence;
mod streamed;

pub use back_to_back::BackToBack;
pub use chains::Chains;
pub use conv1d::Causal;
pub use sequence::Sequence;
pub use streamed::Streamed;
