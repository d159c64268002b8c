//! Running a sample: from its arguments, through its body, to its exit code.

pub mod arguments;
pub mod bench;
pub mod entry;
pub mod errata_file;
pub mod flags;
pub mod folders;
pub mod host;
pub mod lesson;
pub mod new_process;
pub mod no_plan;
pub mod stop;
pub mod wiring;
