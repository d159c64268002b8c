//! Deciding whether a result is right, and how accurate it is. docs/checking.md gives the reasons.

pub mod blame;
pub mod bounds;
pub mod checker;
pub mod device_reference;
pub mod inputs;
pub mod kernel_names;
pub mod limits;
pub mod memory;
pub mod rig;
pub mod timing;
pub mod trial;
pub mod verdict;
