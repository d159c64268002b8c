//! Running a sample: from its arguments, through its body, to its exit code.

pub mod arguments;
mod checking;
mod comparing;
pub mod entry;
pub mod flags;
pub mod folders;
mod host;
pub mod kernel_names;
mod measure;
pub mod new_process;
pub mod no_plan;
mod planning;
mod state;
pub mod stop;
pub mod timing;

pub use measure::{BUSY_GPU, Chain, execute};
pub use state::Run;
