//! What the two int8 lessons share.

use anyhow::Result;

use crate::numbers::dims::commas;
use crate::numbers::dtype::DType;
use crate::ops::conv::{Op, Problem};
use crate::report::output;
use crate::run::Run;
use crate::{require, say};

/// `problem` with its alpha, if it is an int8 fprop.
pub fn scaled(problem: Problem, alpha: f64) -> Result<Problem> {
    require!(problem.dtype == DType::I8, "--dtype {}: this lesson is about i8", problem.dtype);
    require!(problem.op == Op::Fprop, "--op {}: cuDNN runs int8 in fprop only", problem.op);
    Ok(problem.with(|problem| problem.alpha = alpha)?)
}

/// Prints each tensor as the user sees it, as it is padded, and as cuDNN is told it.
pub fn print_tensors(problem: &Problem) {
    let row = |name: &str| {
        let spec = problem.spec(name);
        let sizes = [problem.sizes(name).0, spec.dims(), &spec.described_dims(), spec.strides()]
            .map(commas);
        [name.to_owned()].into_iter().chain(sizes).chain([spec.lanes().to_string()])
    };
    let headings =
        ["tensor", "logical dims", "padded dims", "vector dims", "strides in vectors", ">vector"];
    output::table(&headings, ["x", "w", "y"].map(row));
}

/// Prints how much of y is at int8's limits. A check of all-saturated outputs would prove little.
pub fn print_saturation(y: &[f64], run: &Run) {
    let share = y.iter().filter(|&&value| value == 127.0 || value == -128.0).count() as f64
        / y.len() as f64;
    say!("result   bit-exact, with {:.1}% of the outputs saturated", 100.0 * share);
    run.note("saturated_share", share);
}
