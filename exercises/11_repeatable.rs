//! For one graph, cuDNN's heuristics propose a list of configs. A config is an engine with its
//! settings, and building one gives a plan. Your program chooses among them.
//!
//! Each config has notes, which tell how it computes. Some engines add their sums in whatever order
//! the GPU's threads finish, so the last bits differ from run to run.
//!
//! Task: this function is called for each config of a weight gradient. Return true only for those
//! whose results repeat exactly. `config.notes().has(NumericalNote::…)` tests for one note. Grade
//! the file as it is to see which note matters.

use cudnn::{EngineConfig, NumericalNote};

pub fn answer(config: &EngineConfig) -> bool {
    // TODO: this keeps every config.
    true
}

// Hint: Keep a config if it does not have the note `NONDETERMINISTIC`.
