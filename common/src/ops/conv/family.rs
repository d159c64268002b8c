//! Convolution as a family.

use cudnn::GraphBuilder;
use verify::{Hints, Storage};

use super::flags::ProblemFlags;
use super::problem::Problem;
use crate::Invalid;
use crate::ops::family::Family;
use crate::ops::problem::{AnyProblem, Work, by_name};

impl AnyProblem for Problem {
    fn flags(&self) -> String {
        if self.alpha == 1.0 { self.to_string() } else { format!("{self} --alpha={}", self.alpha) }
    }

    fn json(&self) -> serde_json::Value {
        self.to_json()
    }

    fn work(&self) -> Work {
        Work::Flops(self.flops())
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        vec![self.graph()]
    }

    /// The channels that a vector layout adds hold zeros, in a bias and a residual too.
    fn hints(&self) -> Hints {
        let padded = |like| {
            let (dims, groups) = self.sizes(like);
            Storage::from(self.spec(like)).padded_from(dims, groups)
        };
        let mut real = vec![1; self.output.len()];
        real[1] = self.output[1];
        let channels = Storage::from(self.channels()).padded_from(&real, [1, self.groups]);
        let all = [
            ("x", padded("x")),
            ("w", padded("w")),
            ("y", padded("y")),
            ("z", padded("y")),
            ("b", channels.clone()),
            ("scale", channels),
        ];
        Hints {
            storages: by_name(all.into_iter().filter(|_| self.layout.lanes() > 1)),
            ..Hints::default()
        }
    }
}

impl Family for Problem {
    const NAME: &str = Problem::FAMILY;
    const USUAL: &str = "--input 8,32,28,28 --filter 64,32,3,3 --pad 1 --dtype f16 --layout nhwc";

    type Flags = ProblemFlags;

    /// What is left out is an f16 channels-last fprop.
    fn from_flags(flags: ProblemFlags, base: Option<&Problem>) -> Result<Problem, Invalid> {
        flags.apply(base.unwrap_or(&Problem::new(&[], &[])))
    }

    fn neighbours(&self) -> Vec<Problem> {
        self.similar()
    }
}
