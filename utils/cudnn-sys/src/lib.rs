//! Raw bindings to cuDNN 9, generated from the 9.29 headers and loaded at run time.
//!
//! Every field of [`Api`] is a `Result`, because an older cuDNN lacks the newer functions. Read
//! the field to handle that: the method of the same name panics on a missing function. Enums are
//! newtypes, so a value from a newer cuDNN is carried through.
//!
//! ```no_run
//! // SAFETY: the file is a complete cuDNN 9, and cudnnGetVersion takes no arguments.
//! let version = unsafe { cudnn_sys::Api::new("libcudnn.so.9")?.cudnnGetVersion?() };
//! assert!(version >= 90000);
//! # Ok::<(), libloading::Error>(())
//! ```
//!
//! cuDNN aborts the process when its install is incomplete. The `cudnn` crate checks for that first.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;

pub use bindings::*;
