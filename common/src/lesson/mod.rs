//! All that a lesson may call, besides the `cudnn` crate and its own family in [`crate::ops`].
//!
//! | to | call |
//! | --- | --- |
//! | start | [`Sample::run`] |
//! | say what is computed, and get the device | [`Run::target`], and then [`Run::gpu`] |
//! | have plans listed and checked | [`Run::filter`], and [`Run::verify`] or [`Run::verify_chain`] |
//! | get the inputs | [`Run::input`] or [`Run::inputs`] |
//! | have its own result checked and timed | [`Run::expect`] |
//! | add to the report | [`Run::compare`], [`Run::winner`], [`Run::note`] |
//!
//! The other items print, name the files that lessons keep, or end a lesson early.

pub mod causal;
mod comparisons;
pub mod int8;

pub use comparisons::{compare_fastest, compare_unfused, reach_of_first_element, rounding_error};

pub use crate::numbers::activation::Activation;
pub use crate::numbers::dims::Layout;
pub use crate::numbers::dtype::DType;
pub use crate::ops::family::{Family, Pass};
pub use crate::ops::problem::AnyProblem;
pub use crate::report::output::{bytes, duration, table, timed};
pub use crate::report::plan_table::{chain_table, engine_table, short};
pub use crate::run::entry::Sample;
pub use crate::run::folders::{nvrtc, plan_cache_file, scratch_folder};
pub use crate::run::stop::Stop;
pub use crate::run::{Run, execute};
pub use crate::{Invalid, require, say};
