//! What a model spells out in steps, and cuDNN has whole: attention, and the RMS norm.

use anyhow::Result;

use super::aten::Arguments;
use super::layers::{Layers, Moment, Spans};
use crate::case::Case;
use crate::read::described::{self, Tensor};
use crate::read::found::Found;

const FUSE: &str = "call F.scaled_dot_product_attention in place of the matmul, softmax and matmul";

const ONE_NORM: &str = "call F.rms_norm in place of the square, mean and root";

enum Step {
    Square(Vec<u64>),
    Root,
    /// A product with a vector.
    Scale(Tensor),
    Product([Tensor; 2]),
    Mask(Tensor),
    Softmax(Vec<u64>),
    Dropout(f64),
}

#[derive(Default)]
pub struct SpelledOut(Spans<Step>);

/// Each with its forward and backward pass. A pass that did not run has a count of 0.
pub struct Fused(Spans<Result<[Case; 2]>>);

impl SpelledOut {
    pub fn add(&mut self, operator: &str, args: &Arguments, at: Moment, micros: f64) {
        let product =
            |first| Some(Step::Product([args.optional(first)?, args.optional(first + 1)?]));
        let mask = |at| args.optional(at).filter(|mask| mask.dims.len() > 1).map(Step::Mask);
        let step = match operator.trim_start_matches("aten::").trim_matches('_') {
            "bmm" => product(0),
            "baddbmm" => product(1),
            "add" | "masked_fill" => mask(1),
            "pow" if args.last_number() == Some(2.0) => {
                args.optional(0).map(|x| Step::Square(x.dims))
            }
            "rsqrt" => Some(Step::Root),
            "mul" => [0, 1]
                .into_iter()
                .filter_map(|at| args.optional(at))
                .find(|it| it.dims.len() == 1)
                .map(Step::Scale),
            "where" => mask(0),
            "softmax" => args.optional(0).map(|scores| Step::Softmax(scores.dims)),
            "dropout" if args.is(2).unwrap_or(false) => args.last_number().map(Step::Dropout),
            _ => None,
        };
        step.into_iter().for_each(|step| self.0.add(at, micros, step));
    }

    pub fn fuse(mut self, layers: &Layers) -> Fused {
        self.0.sort();
        let mut fused = Spans::default();
        self.attentions(&mut fused);
        self.norms(&mut fused);
        fused.keep_outermost();
        for at in layers.with_gradients() {
            if let Some(Ok([_, backward])) = fused.around_mut(at) {
                backward.count = 1;
            }
        }
        Fused(fused)
    }

    fn norms(&self, fused: &mut Spans<Result<[Case; 2]>>) {
        for steps in self.0.0.windows(3) {
            let [(start, _, Step::Square(dims)), (.., Step::Root), (at, end, Step::Scale(scale))] =
                steps
            else {
                continue;
            };
            if start.0 == at.0 && dims.ends_with(&scale.dims) {
                // The trace lacks the epsilon, which has no bearing on the time.
                let x = Tensor { dims: dims.clone(), strides: Vec::new(), ..scale.clone() };
                let pass = |op| described::norm("rms", &x, 1, &format!("--eps 1e-6 --op {op}"));
                fused.add(
                    *start,
                    end - start.1,
                    passes([pass("forward"), pass("backward")], ONE_NORM),
                );
            }
        }
    }

    fn attentions(&self, fused: &mut Spans<Result<[Case; 2]>>) {
        let mut first = None;
        let (mut scores, mut mask, mut dropout) = (None, None, 0.0);
        for (at, end, step) in &self.0.0 {
            match step {
                Step::Mask(tensor) if scores.is_none() => mask = mask.or(Some(tensor)),
                Step::Mask(_) | Step::Square(_) | Step::Root | Step::Scale(_) => {}
                Step::Softmax(dims) => scores = Some(dims),
                Step::Dropout(probability) => dropout = *probability,
                Step::Product([weights, v]) => {
                    let before =
                        first.replace((*at, [weights, v])).filter(|(start, _)| start.0 == at.0);
                    if let Some(((start, [q, k]), scores)) = before.zip(scores) {
                        let pass = |op| {
                            described::spelled_out(
                                [q, k, weights, v],
                                scores,
                                mask,
                                &format!("--dropout {dropout} --op {op}"),
                            )
                        };
                        if let Some((forward, backward)) = pass("forward").zip(pass("backward")) {
                            fused.add(start, end - start.1, passes([forward, backward], FUSE));
                        }
                    }
                    (scores, mask, dropout) = (None, None, 0.0);
                }
            }
        }
    }
}

fn passes([forward, backward]: [Result<Case>; 2], change: &str) -> Result<[Case; 2]> {
    Ok([forward?, Case { count: 0, ..backward? }].map(|mut pass| {
        (pass.origin.is_spelled_out, pass.origin.in_pytorch) = (true, Some(change.into()));
        pass
    }))
}

impl Fused {
    /// The pass that the operator which starts then is a part of.
    pub fn pass_at(&mut self, at: Moment, layers: &Layers) -> Option<&mut Case> {
        let (at, pass) =
            if self.0.place(at).is_some() { (at, 0) } else { (layers.forward(at)?, 1) };
        Some(&mut self.0.around_mut(at)?.as_mut().ok()?[pass])
    }

    pub fn offer(self, layers: &Layers, found: &mut Found) {
        let place = "what the model spells out";
        for (at, passes) in self.0.in_order() {
            let passes = passes.map_err(|cause| found.add(place, Err(cause)));
            for mut pass in passes.into_iter().flatten().filter(|pass| pass.count > 0) {
                pass.name = layers.name(at);
                found.add(place, Ok(pass));
            }
        }
    }
}
