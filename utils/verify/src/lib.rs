//! Checks a cuDNN plan against its own graph, which it evaluates step by step in f64.
//!
//! ```no_run
//! # fn test(plan: cudnn::Plan) -> cudnn::Result<()> {
//! let verdict = verify::check(&[plan])?;
//! assert!(verdict.passed(), "{verdict}");
//! # Ok(())
//! # }
//! ```
//!
//! | to | use |
//! | --- | --- |
//! | Say what is computed | [`Computation`], from graphs and any [`Hints`] |
//! | Evaluate it, with no GPU or cuDNN | [`Checker::given`], and then [`Trial::compute`] |
//! | Check anything that runs on the host | [`Checker::check_on_host`] |
//! | Check plans, or kernels of your own, on a GPU | [`Rig`] |
//!
//! docs/checking.md explains the verdict.

/// Returns [`cudnn::Error::Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(cudnn::Error::Invalid(format!($($message)+)));
        }
    };
}

mod accuracy;
mod bounds;
mod caution;
mod checker;
mod computation;
mod derivation;
mod device;
mod draw;
mod evaluate;
mod formulas;
mod functions;
pub mod host_memory;
mod inputs;
mod layout;
pub mod memory;
pub mod npy;
mod picture;
mod ragged;
mod results;
mod rig;
mod seen;
mod storage;
mod summary;
mod tensor;
mod trial;
mod value;
mod verdict;

pub use accuracy::{Accuracy, Exactness, Precision, Scale};
pub use bounds::Shortcuts;
pub use checker::{Checker, Source};
pub use computation::{Adjust, Computation, Hints};
pub use device::kernel_sources;
pub use draw::{Draw, Draws, Fill, Tensors};
pub use picture::svg;
pub use rig::{Job, Launch, Rig};
pub use storage::{Moved, Storage};
pub use tensor::TensorDef;
pub use trial::Trial;
pub use verdict::{Verdict, Wrong};

use cudnn::{Plan, Result};

/// Checks one plan, or several that run in order and pass tensors to each other by name.
///
/// It makes the inputs and the memory itself. An error means that there is no verdict.
pub fn check(plans: &[Plan]) -> Result<Verdict> {
    let (rig, handle) = (rig_for(plans)?, handle_of(plans)?);
    if let Some(library) = handle.cudnn().nvrtc().filter(|_| rig.checker.computation.is_large()) {
        rig.evaluate_on_gpu(&gpu::Nvrtc::open(library)?)?;
    }
    let packs = plans.iter().map(|plan| rig.memory.bind(plan, &[])).collect::<Result<Vec<_>>>()?;
    let run = || packs.iter().try_for_each(|pack| pack.execute(handle));
    rig.check(&rig.job(&packs, &run)?)
}

/// Inputs and guarded memory for plans that run in order.
pub fn rig_for(plans: &[Plan]) -> Result<Rig> {
    let graphs: Vec<_> = plans.iter().map(|plan| plan.graph().source().clone()).collect();
    let (handle, computation) = (handle_of(plans)?, Computation::new(&graphs, Hints::default())?);
    let rig = Rig::new(handle, Checker::new(computation, Source::default()).into())?;
    rig.memory.workspace(plans.iter().map(Plan::workspace_bytes).max().unwrap_or(0))?;
    Ok(rig)
}

fn handle_of(plans: &[Plan]) -> Result<&cudnn::Handle> {
    let handle = plans.first().and_then(|plan| plan.graph().target().handle());
    handle.ok_or(cudnn::Error::Invalid("only a plan for a GPU can be checked".into()))
}
