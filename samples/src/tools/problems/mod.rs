//! The problems that the tools draw on. Each family has one file here, and one line in [`FAMILIES`].

mod attention;
mod causal;
mod conv;
mod conv_forms;
mod dice;
mod drawn;
mod matmul;
mod norm;
mod pooling;
mod registry;

pub use dice::Dice;
pub use drawn::{Case, Form, Purpose};
pub use registry::{Asked, Entry, FAMILIES, Task, family};
