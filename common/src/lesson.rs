//! All that a lesson may call, besides the `cudnn` crate and its own family in [`crate::ops`].
//!
//! | to | call |
//! | --- | --- |
//! | start | [`Sample::run`], or [`Sample::run_on`] for a workload of the lesson's own |
//! | plan | [`Lesson::target`], [`Lesson::filter`], [`Lesson::record`], [`Lesson::plan_chain`], [`Lesson::plan_some`] |
//! | get memory | [`Lesson::bench`], then [`Bench::handle`], [`Bench::buffer`], [`Bench::workspace`], [`Bench::bind_all`], [`Bench::read`] |
//! | check and time | [`Bench::check`], [`Bench::error`], [`Bench::error_from_inputs`], [`Bench::winner`], [`Bench::fastest`], [`Bench::time`] |
//! | compare | [`Lesson::compare`], [`Lesson::compare_chain`], [`Lesson::compare_in_new_process`] |
//! | report | [`Lesson::detail`], [`Lesson::warn`], [`Lesson::note_cache`], [`Lesson::flags`] |
//!
//! The other items print, name the files that lessons keep, or end a lesson early.

pub use crate::numbers::activation::Activation;
pub use crate::numbers::dims::Layout;
pub use crate::numbers::dtype::DType;
pub use crate::ops::family::{Family, Pass};
pub use crate::report::output::{bytes, duration, table, timed};
pub use crate::report::plan_table::{chain_table, engine_table, short};
pub use crate::run::bench::Bench;
pub use crate::run::entry::Sample;
pub use crate::run::folders::{nvrtc, plan_cache_file, scratch_folder};
pub use crate::run::lesson::Lesson;
pub use crate::run::stop::Stop;
pub use crate::{Invalid, require, say};
