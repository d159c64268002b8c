//! What the causal lessons share: choosing who computes, and checking and timing each.

mod benchmark;
mod exercise;
mod provider;
mod stream_benchmark;

pub use exercise::{
    Passes, Totals, buffers, exercise, nwh_weight_order, print_rows, set_weight_layout,
};
pub use provider::{Others, Provider, ProviderFlags, missing_headers};
pub use stream_benchmark::{Timed, bench_stream, check_and_time};
