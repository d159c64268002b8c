//! The report's `problem.epilogue`: what a graph does after its convolution.

use std::collections::BTreeMap;

use cudnn::{Op, Pointwise, Reduction, Step};
use serde_json::{Value, json};

/// These steps in the words that `scripts/crosscheck.py` reads, or `["formula"]` if it lacks one.
pub fn describe(steps: &[Step], scalars: &BTreeMap<String, f64>) -> Value {
    let activate = |name: &str| Some(Some(json!({"activate": name})));
    let word = |(index, step): (usize, &Step)| {
        let operand = step.inputs.last()?.as_ref()?.name.as_str();
        let follows_gate = index > 0 && is_gate(&steps[index - 1].op);
        let Op::Pointwise(mode) = step.op else {
            return matches!(step.op, Op::Reduce(Reduction::MaxAbs)).then(|| Some(json!("amax")));
        };
        match (mode, operand) {
            (Pointwise::ScaledAdd { alpha, alpha2 }, "z") => {
                Some(Some(json!({"residual": {"alpha": alpha, "alpha2": alpha2}})))
            }
            (Pointwise::Add, "b") => Some(Some(json!("bias"))),
            (Pointwise::Mul, "scale") => Some(Some(json!("scale"))),
            // Hard-swish is four steps, and the product after its gate stands for all.
            (Pointwise::Mul, _) if follows_gate => activate("hard-swish"),
            (Pointwise::Add, "three") | (Pointwise::Mul, "sixth") => Some(None),
            _ if is_gate(&step.op) && scalars.contains_key("sixth") => Some(None),
            (Pointwise::Mul, name) => {
                Some(Some(json!({"multiply": {"name": name, "value": scalars.get(name)?}})))
            }
            (Pointwise::Relu, _) => activate("relu"),
            (Pointwise::Clamp { low: -1.0, high: 1.0 }, _) => activate("clamp"),
            (Pointwise::Sigmoid, _) => activate("sigmoid"),
            (Pointwise::Swish, _) => activate("swish"),
            (Pointwise::Gelu, _) => activate("gelu"),
            _ => None,
        }
    };
    let words: Option<Vec<_>> = steps.iter().enumerate().map(word).collect();
    words.map_or(json!(["formula"]), |words| words.into_iter().flatten().collect())
}

fn is_gate(op: &Op) -> bool {
    matches!(op, Op::Pointwise(Pointwise::Clamp { low: 0.0, high: 6.0 }))
}
