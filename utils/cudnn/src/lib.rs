//! A safe API for cuDNN 9's graph backend and its causal conv1d calls.
//!
//! | stage | types |
//! | --- | --- |
//! | Open the library, and say what to plan for | [`Cudnn`], [`Target`]: a [`Handle`] or a [`DeviceProfile`] |
//! | Say what to compute | [`GraphBuilder`], [`TensorSpec`], [`Graph`] |
//! | Ask how it can be computed | [`Heuristic`], [`Engine`], [`EngineConfig`] |
//! | Choose | [`PlanFilter`], [`errata`], [`find`], [`PlanCache`] |
//! | Run | [`Plan`], [`VariantPack`] |
//!
//! ```no_run
//! use cudnn::{Conv, Cudnn, DataType, Graph, Handle, Heuristic, Layout, PlanFilter, TensorSpec};
//!
//! let gpu = gpu::Driver::load()?.open(0)?;
//! let cudnn = Cudnn::open("/usr/lib/x86_64-linux-gnu".as_ref())?;
//! let handle = Handle::new(cudnn, &gpu)?;
//!
//! let half = |dims: &[u64]| TensorSpec::new(DataType::F16, dims, Layout::ChannelsLast);
//! let mut graph = Graph::builder();
//! let x = graph.tensor("x", half(&[8, 32, 28, 28]));
//! let w = graph.tensor("w", half(&[64, 32, 3, 3]));
//! let y = graph.conv_fprop(x, w, Conv::new(2).pad(&[1, 1]));
//! let graph = graph.output("y", y).build(&handle.clone().into())?;
//!
//! let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
//! let plan = PlanFilter::new().build_first(&configs).plans().pop().ok_or("no plan")?;
//!
//! let mut buffers = Vec::new();
//! for tensor in graph.bound_tensors() {
//!     buffers.push((tensor.uid, gpu.upload(&vec![0; tensor.spec.bytes() as usize])?));
//! }
//! let workspace = gpu.alloc(plan.workspace_bytes() as usize)?;
//! plan.bind(buffers, &workspace)?.execute(&handle)?;
//! gpu.synchronize()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each backend call is a `tracing` event at the trace level.

mod cache;
pub mod causal;
mod config;
mod descriptor;
mod engine;
pub mod errata;
mod error;
mod filter;
mod find;
mod graph;
mod install;
mod library;
mod named;
mod pack;
mod plan;
mod profile;
mod reorder;
mod saved;
mod tag;
mod target;
mod tensor;
mod version;

pub use cache::{Lookup, Miss, PlanCache, Search, Stored};
pub use config::{EngineConfig, Heuristic};
pub use engine::{Engine, Knob, Notes};
pub use error::{Error, Result};
pub use filter::{Candidate, Candidates, PlanFilter, Rejection};
pub use find::{Sampling, Timed, find};
pub use graph::{Conv, ConvMode, Graph, GraphBuilder, Pointwise, Tensor, TensorInfo, TensorRole};
pub use install::{InstallError, companion_folders, mapped_libraries};
pub use library::Cudnn;
pub use named::{BehaviorNote, KnobType, NumericalNote, Status};
pub use pack::{Binding, TensorId, VariantPack};
pub use plan::{KernelCache, Plan};
pub use profile::DeviceProfile;
pub use reorder::reorder_int8x32_filter;
pub use saved::{Origin, SavedConfig, SavedPlan};
pub use tag::PlanTag;
pub use target::{Handle, Target};
pub use tensor::{DataType, Layout, TensorSpec};
pub use version::{Build, Version};
pub use {cudnn_sys as sys, gpu};
