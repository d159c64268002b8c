//! What a family of operations gives the lessons and the tools.

use std::sync::Arc;

use clap::{Args, Command, FromArgMatches};
use itertools::Itertools;
use serde::Serialize;
use serde_json::Value;

use super::dice::Dice;
use super::workload::Workload;
use crate::catalogue::Least;
use crate::device::finding::Finding;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::{Invalid, require};

/// A family's problem: a workload that flags describe.
pub trait Family: Workload + Clone + 'static {
    /// The report's `problem.family`.
    const NAME: &'static str;
    /// The problem that a tool runs when it is given none, as flags.
    const USUAL: &'static str = "";

    type Flags: Args;

    /// The problem that `flags` make of `base`, or of nothing.
    fn from_flags(flags: Self::Flags, base: Option<&Self>) -> Result<Self, Invalid>;

    /// Similar problems to suggest when this one has no plan, nearest first.
    fn neighbours(&self) -> Vec<Self> {
        Vec::new()
    }

    /// What the smoke test runs, besides the lessons.
    fn cases() -> Vec<Case> {
        Vec::new()
    }

    /// The flags of a random problem for the hunt. They may be invalid, and are then drawn again.
    fn random(_: &mut Dice) -> String {
        Self::USUAL.to_owned()
    }

    /// A small workload of every kind and type in the family. The check is tested on each.
    fn examples() -> Vec<Arc<dyn Workload>> {
        Vec::new()
    }

    /// What the doctor should say of this family on a machine with this cuDNN.
    fn findings(_: cudnn::Build) -> Vec<Finding> {
        Vec::new()
    }

    /// Reads what [`Workload::flags`] writes.
    fn parse(flags: &str) -> Result<Self, Invalid> {
        let command = Self::Flags::augment_args(Command::new(Self::NAME).no_binary_name(true));
        let matches =
            command.args_override_self(true).try_get_matches_from(flags.split_whitespace());
        let flags = matches.and_then(|matches| Self::Flags::from_arg_matches(&matches));
        Self::from_flags(flags.map_err(|error| Invalid(error.to_string()))?, None)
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

/// How far a problem goes. A backward pass needs the forward one's results, so it runs both.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    Forward,
    Backward,
}

crate::spelled!(Pass { Forward: "forward", Backward: "backward" });

/// The report's `problem`, for one whose fields are named after its flags.
pub fn as_json(family: &str, problem: &impl Serialize) -> Value {
    // By way of text, an f32 keeps the digits that were typed.
    let text = serde_json::to_string(problem).unwrap_or_default();
    let mut json: Value = serde_json::from_str(&text).unwrap_or_default();
    json["family"] = family.into();
    json
}

/// The flags of such a problem.
pub fn as_flags(problem: &impl Serialize) -> String {
    let flag = |(key, value): (&String, &Value)| {
        let flag = format!("--{}", key.replace('_', "-"));
        match value {
            _ if key == "family" || *value == 0.0 => None,
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some(flag),
            Value::String(text) => Some(format!("{flag} {text}")),
            Value::Array(sizes) => Some(format!("{flag} {}", sizes.iter().join(","))),
            _ => Some(format!("{flag} {value}")),
        }
    };
    as_json("", problem).as_object().into_iter().flatten().filter_map(flag).join(" ")
}

/// A family's examples, from their flags.
pub fn parsed<F: Family>(flags: impl Iterator<Item = String>) -> Vec<Arc<dyn Workload>> {
    flags.map(|flags| Arc::new(F::parse(&flags).expect("an example is valid")) as _).collect()
}

/// Refuses a flag's size that is 0 or over `most`.
pub fn require_sizes(sizes: &[(&str, u64)], most: u64) -> Result<(), Invalid> {
    for (flag, size) in sizes {
        require!((1..=most).contains(size), "--{flag} has {size}, and sizes run from 1 to {most}");
    }
    Ok(())
}

/// Refuses the types and layouts that only convolution has.
pub fn require_float(dtype: DType, layout: Layout) -> Result<(), Invalid> {
    let is_float = matches!(dtype, DType::F32 | DType::F16 | DType::Bf16);
    require!(is_float, "--dtype {dtype}: the types are f32, f16 and bf16");
    require!(
        matches!(layout, Layout::Nchw | Layout::Nhwc),
        "--layout {layout}: the layouts are nchw and nhwc"
    );
    Ok(())
}
