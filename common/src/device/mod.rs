//! Where a sample runs: on a GPU, on a device profile or on the host, and what may stand in the way.

pub mod finding;
pub mod install;
pub mod machine;
pub mod open;
pub mod pins;
pub mod python;
