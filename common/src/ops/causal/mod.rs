//! Causal conv1d and the back-to-back block, forward and backward.

mod back_to_back;
mod benchmark;
mod chains;
mod conv1d;
mod exercise;
mod family;
mod provider;
mod reference;
mod rows;
mod sequence;
mod stream_benchmark;
mod streamed;

pub use back_to_back::BackToBack;
pub use chains::{Chains, Totals};
pub use conv1d::Causal;
pub use exercise::{Passes, buffers, exercise, nwh_weight_order, print_rows, set_weight_layout};
pub use provider::{Provider, ProviderFlags, compute_on_host};
pub use sequence::Sequence;
pub use stream_benchmark::{Timed, bench_stream, check_and_time};
pub use streamed::Streamed;
