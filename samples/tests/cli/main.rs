//! The binaries and scripts, run as their users run them.
//!
//! A test that needs cuDNN or a GPU is ignored, and `scripts/test.sh` runs it where it can. Such
//! tests take cuDNN's library folder from `CUDNN_PATH`.

mod bad_input;
mod course;
mod defects;
mod doctor;
mod environments;
mod fleet;
mod layout;
mod learn;
mod lessons;
mod models;
mod nothing_lost;
mod on_gpu;
mod pastes;
mod plan_cache;
mod profile;
mod programs;
mod released;
mod run_fleet;
mod scripts;
mod smoke;
mod smoke_reports;
mod support;
mod transformer;
