//! What the tools share. The other folders here are the tools themselves.

pub mod errata_file;
pub mod machine;
pub mod problems;
pub mod worker;
