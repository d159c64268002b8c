//! What a family of operations gives the lessons and the tools.

use clap::{Args, Command, FromArgMatches};
use itertools::Itertools;
use serde::Serialize;
use serde_json::Value;

use super::problem::AnyProblem;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::{Invalid, require};

/// A kind of problem that flags describe.
pub trait Family: AnyProblem + Clone + 'static {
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

    /// Reads what [`AnyProblem::flags`] writes.
    fn parse(flags: &str) -> Result<Self, Invalid> {
        let command = Self::Flags::augment_args(Command::new(Self::NAME).no_binary_name(true));
        let matches =
            command.args_override_self(true).try_get_matches_from(flags.split_whitespace());
        let flags = matches.and_then(|matches| Self::Flags::from_arg_matches(&matches));
        Self::from_flags(flags.map_err(|error| Invalid(error.to_string()))?, None)
    }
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
