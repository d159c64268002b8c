//! Max and average pooling, forward and backward.
//!
//! A maximum's gradient goes to the one element that won, so the forward pass notes which that was.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use common::lesson::{Pass, Run, Sample, bytes, say};
use common::ops::pooling::Pooled;
use cudnn::{Buffers, Graph};

/// Take the maximum or the mean of each window, forward and backward.
#[derive(Parser)]
#[command(after_help = "Examples:
  run_pooling --window 3 --stride 2 --pad 1
  run_pooling --kind avg --input 32,512,7,7 --window 7")]
struct Args {}

fn main() -> ExitCode {
    Sample { name: env!("CARGO_CRATE_NAME"), default: "", nvidia: None }.run(teach)
}

fn teach(_: &Args, problem: &Pooled, run: &Run) -> Result<()> {
    let (pooling, x) = (problem.pooling(), problem.x());
    let mut forward = Graph::builder();
    let input = forward.tensor("x", x.clone());
    if let Some(spec) = problem.indices() {
        // An index is a place within one window, so a byte holds it, and x need not be kept.
        let [y, indices] = forward.pool_with_indices(input, &pooling);
        forward.output("y", y).output("indices", indices);
        say!("saved    {} of indices, in place of x's {}", bytes(spec.bytes()), bytes(x.bytes()));
    } else {
        let y = forward.pool(input, &pooling);
        forward.output("y", y);
    }
    let mut graphs = vec![forward];

    // A mean shares its gradient out evenly, and needs nothing from the forward pass.
    if problem.op == Pass::Backward {
        let mut backward = Graph::builder();
        let dy = backward.tensor("dy", problem.y());
        let indices = problem.indices().map(|spec| backward.tensor("indices", spec));
        let dx = backward.pool_backward(dy, indices, &pooling, x.dims());
        backward.output("dx", dx);
        graphs.push(backward);
    }

    if run.target(&graphs).is_none() {
        return Ok(());
    }

    // For bf16 without indices the first choice has a known defect, which the filter passes over.
    let plans = run.verify_chain(&graphs, 1)?;
    let Some(handle) = run.gpu() else { return Ok(()) };
    let packs = Buffers::new(run.inputs(&plans)?).bind(&plans)?;
    packs.iter().try_for_each(|pack| pack.execute(handle))?;
    run.expect(&packs)?;
    Ok(())
}
