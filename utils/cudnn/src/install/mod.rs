//! Opening one install of cuDNN, so that a broken one is an error and not a crash.

mod command;
mod error;
mod load;
mod shared_object;

pub(crate) use command::output_of;
pub use error::InstallError;
pub use load::companion_folders;
pub use load::mapped_folder;
pub(crate) use load::{Loaded, load, map, open_api, probe};
pub use shared_object::mapped_libraries;
pub(crate) use shared_object::open as open_library;
