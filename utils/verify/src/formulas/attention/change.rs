//! The soft cap and the caller's change of the scores, one score at a time.

use std::collections::HashMap;

use cudnn::{Op, Pointwise, Step};

use crate::functions;

type Apply = fn([f64; 3], [f64; 3]) -> f64;

#[derive(Clone, Copy)]
enum Operand {
    Constant(f64),
    /// The score is the first of the values, and each step adds one.
    Value(usize),
    /// The sequence, the head, the query or the key.
    Position(usize),
}

#[derive(Clone)]
pub struct Change {
    pub cap: Option<f64>,
    steps: Vec<(Apply, [Operand; 3], [f64; 3])>,
}

impl Change {
    pub fn new(cap: Option<f32>, steps: &[Step]) -> Change {
        let places: HashMap<_, _> = steps.iter().map(|step| step.outputs[0].uid).zip(1..).collect();
        let compile = |step: &Step| {
            let operand = |port: usize| match step.inputs.get(port).and_then(Option::as_ref) {
                Some(input) => match input.constant() {
                    Some(value) => Operand::Constant(input.spec.dtype().round(value)),
                    None => Operand::Value(places.get(&input.uid).copied().unwrap_or(0)),
                },
                None => Operand::Constant(0.0),
            };
            let (mode, operands) = match step.op {
                Op::Pointwise(Pointwise::Index { axis }) => {
                    (Pointwise::Identity, [Operand::Position(axis.into()); 3])
                }
                Op::Pointwise(mode) => (mode, [0, 1, 2].map(operand)),
                _ => unreachable!("the builder lets only pointwise operations change a score"),
            };
            let function = functions::of(mode);
            (function.apply, operands, function.parameters)
        };
        Change { cap: cap.map(f64::from), steps: steps.iter().map(compile).collect() }
    }

    pub fn is_the_callers(&self) -> bool {
        !self.steps.is_empty()
    }

    pub fn is_any(&self) -> bool {
        self.is_the_callers() || self.cap.is_some()
    }

    pub fn of(&self, score: f64, position: [usize; 4]) -> f64 {
        let capped = self.cap.map_or(score, |cap| cap * (score / cap).tanh());
        if self.steps.is_empty() {
            return capped;
        }
        let mut values = vec![capped];
        for (apply, operands, parameters) in &self.steps {
            let read = |operand| match operand {
                Operand::Constant(value) => value,
                Operand::Value(at) => values[at],
                Operand::Position(axis) => position[axis] as f64,
            };
            values.push(apply(operands.map(read), *parameters));
        }
        values[self.steps.len()]
    }

    /// It is measured, and so owes nothing to the gradients that the builder works out.
    pub fn slope(&self, score: f64, position: [usize; 4]) -> f64 {
        let step = 1e-5 * score.abs().max(1.0);
        let slope =
            (self.of(score + step, position) - self.of(score - step, position)) / (2.0 * step);
        if slope.is_finite() { slope } else { 0.0 }
    }
}
