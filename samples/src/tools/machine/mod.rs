//! What the doctor and the smoke test record of a machine and its GPUs.

pub mod checkup;
pub mod health;
pub mod usual_times;
