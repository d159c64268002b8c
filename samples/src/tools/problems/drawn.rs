//! What the tools ask of a family, beyond what a lesson does.

use std::sync::Arc;

use check_kernels::Folding;
use common::catalogue::Least;
use common::device::finding::Finding;
use common::ops::family::Family;
use common::ops::problem::AnyProblem;
use cudnn::GraphBuilder;

use super::dice::Dice;

/// A family that the tools draw their problems from.
pub trait Drawn: Family {
    /// The flags of a random problem for the hunt. They may be invalid, and are then drawn again.
    fn random(dice: &mut Dice) -> String;

    /// What the smoke test runs, besides the lessons.
    fn cases() -> Vec<Case> {
        Vec::new()
    }

    /// What the doctor should say of this family on a machine with this cuDNN.
    fn findings(_: cudnn::Build) -> Vec<Finding> {
        Vec::new()
    }

    /// Equivalent forms that cuDNN may run faster.
    fn forms(&self) -> Vec<Form> {
        Vec::new()
    }

    /// A large problem of the same type, which shows how fast this GPU can compute.
    fn yardstick(&self) -> Option<Arc<dyn AnyProblem>> {
        None
    }
}

/// A problem of the smoke test.
#[derive(Debug, Clone)]
pub struct Case {
    pub name: String,
    pub flags: String,
    pub purpose: Purpose,
    /// Where it must have a plan. `None` if cuDNN may refuse it anywhere.
    pub least: Option<Least>,
}

impl Case {
    pub fn new(name: &str, flags: &str, purpose: Purpose, least: impl Into<Option<Least>>) -> Case {
        Case { name: name.into(), flags: flags.into(), purpose, least: least.into() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Its first plan is timed at every level, and compared between GPUs.
    Load,
    /// All its plans are checked at the full level.
    Sweep,
    /// Its first plan runs for as long as `--soak` says.
    Soak,
}

/// Another problem with the same result, once some tensors have been converted.
pub struct Form {
    pub name: String,
    /// What to change in a PyTorch model to get it.
    pub in_pytorch: String,
    /// One part's work.
    pub problem: Arc<dyn AnyProblem>,
    pub graph: GraphBuilder,
    pub conversions: Vec<(&'static str, Folding)>,
    /// Whether a whole model can stay in this form, so that no layer converts.
    pub converts_once: bool,
    /// How often the graph runs, each time on the next equal share of the tensors in `split`.
    pub parts: u64,
    pub split: &'static [&'static str],
    /// Why it cannot be tried, or is not worth trying.
    pub obstacle: Option<String>,
}
