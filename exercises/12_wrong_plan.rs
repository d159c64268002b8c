//! A plan can build, run without an error, and still give a wrong result. This project keeps a list
//! of such defects in cuDNN, and its `PlanFilter` leaves their plans out. Here you do that
//! yourself.
//!
//! This function is called for each config of a weight gradient whose image is padded only at its
//! end, as TensorFlow does at stride 2.
//!
//! Task: find the wrong plans, and return true only for the others. Look that case up in
//! docs/defects.md, and test `config.tag().engine`. Or ask the library's list, with
//! `defects::matching(config.graph(), config.tag())`.

use cudnn::{EngineConfig, defects};

pub fn answer(config: &EngineConfig) -> bool {
    // TODO: this keeps every config.
    true
}

// Hint: `defects::matching` gives `None` for a config that has no known defect.
