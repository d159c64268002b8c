//! A safe API for cuDNN 9's graph backend and its causal conv1d calls.
//!
//! | stage | types |
//! | --- | --- |
//! | Find the library, and say what to plan for | [`Cudnn::find`], [`Target`]: a [`Handle`] or a [`DeviceProfile`] |
//! | Say what to compute | [`GraphBuilder`], [`TensorSpec`], [`Graph`] |
//! | Ask how it can be computed, or why not | [`Heuristic`], [`Engine`], [`EngineConfig`], [`Refusals`] |
//! | Choose | [`PlanFilter`], [`errata`], [`defects`], [`find`], [`PlanCache`] |
//! | Or both in one call | [`GraphBuilder::plan`], [`PlanFilter::plan`], [`PlanCache::plan`] |
//! | Run | [`Plan::bind`] for shared buffers, [`Buffers`] for a chain of plans, [`Plan::lend`] for cudarc's slices, [`Plan::execute_raw`] for pointers |
//!
//! This whole program needs no other dependency. Without a GPU it plans for an H100.
//!
//! ```no_run
#![doc = include_str!("../examples/convolution.rs")]
//! ```
//!
//! Each backend call is a `tracing` event at the trace level.

mod binding;
mod buffers;
mod built;
mod cache;
mod candidate;
pub mod causal;
mod choice;
mod config;
mod data_type;
pub mod defects;
mod descriptor;
mod elements;
mod embedded;
mod engine;
pub mod errata;
mod error;
mod filter;
mod find;
mod float;
mod graph;
mod handle;
mod heuristic;
mod install;
mod library;
mod loan;
mod named;
mod notes;
mod origin;
mod pack;
mod plan;
mod profile;
mod refusal;
mod reorder;
mod saved;
pub mod search;
mod slots;
mod tag;
mod target;
mod tensor;
mod trial;
mod version;
mod vote;

pub use binding::Binding;
pub use buffers::Buffers;
pub use built::Graph;
pub use cache::{Lookup, Miss, PlanCache, Search, Stored};
pub use candidate::{Candidate, Candidates, Rejection};
pub use choice::{Choice, Needs};
pub use config::EngineConfig;
pub use data_type::DataType;
pub use engine::{Engine, Knob};
pub use error::{Error, Result};
pub use filter::PlanFilter;
pub use find::{Sampling, Timed, find, rank};
pub use graph::{
    Attended, Attention, AttentionGradients, Conv, ConvMode, ConvPass, Dropout, FP8_SCALES,
    GraphBuilder, Mask, Norm, NormGradients, NormInputs, Op, Pointwise, Pool, Pooling, Reduction,
    ScoreChange, Statistics, Step, Tensor, TensorId, TensorInfo, TensorRole,
};
pub use handle::Handle;
pub use heuristic::Heuristic;
pub use install::{InstallError, companion_folders, mapped_folder, mapped_libraries};
pub use library::Cudnn;
pub use loan::{BorrowedPack, Loan};
pub use named::{BehaviorNote, KnobType, NumericalNote, Status};
pub use notes::Notes;
pub use origin::Origin;
pub use pack::VariantPack;
pub use plan::{KernelCache, Plan};
pub use profile::{BundledProfile, DeviceProfile};
pub use refusal::{Refusal, Refusals};
pub use reorder::reorder_int8x32_filter;
pub use saved::{SavedConfig, SavedPlan};
pub use tag::PlanTag;
pub use target::Target;
pub use tensor::{Layout, TensorSpec};
pub use version::{Build, Version};
pub use {cudnn_sys as sys, gpu};
