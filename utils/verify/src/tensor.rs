//! A tensor of a computation.

use crate::accuracy::Accuracy;
use crate::draw::Draws;
use crate::storage::Storage;

/// A tensor in device memory. One that is both read and written has both parts.
#[derive(Clone)]
#[non_exhaustive]
pub struct TensorDef {
    /// Its name in the graphs.
    pub name: String,
    /// How it lies in memory.
    pub storage: Storage,
    /// What it is filled with.
    pub input: Option<Draws>,
    /// How right it can be.
    pub output: Option<Accuracy>,
    /// The input that this output is the next value of. Leaving that value as it was must fail.
    pub updates: Option<String>,
}
