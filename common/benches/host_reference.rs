//! Times the evaluation of a convolution in f64 on the host: `cargo bench -p common`.

use std::time::Instant;

use common::ops::conv::{Op, Problem};
use common::ops::problem::AnyProblem;
use verify::{Checker, Source, Trial};

fn main() -> anyhow::Result<()> {
    let one_core = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    for &op in Op::ALL {
        let problem =
            Problem { op, ..Problem::new(&[8, 64, 56, 56], &[64, 64, 3, 3]) }.checked()?;
        let checker = Checker::new(problem.computation()?, Source::default());
        let (computation, inputs) = (&checker.computation, &checker.given()?.inputs);
        let best_of_five = || {
            (0..5).try_fold(0.0, |best: f64, _| {
                let started = Instant::now();
                Trial::new(computation.clone(), inputs.clone()).expected(op.tensors()[2])?;
                anyhow::Ok(best.max(problem.flops() / started.elapsed().as_secs_f64() / 1e9))
            })
        };
        let (alone, together) = (one_core.install(best_of_five)?, best_of_five()?);
        println!(
            "{op}: {alone:.1} GFLOP/s on one core, {together:.1} on {}",
            rayon::current_num_threads()
        );
    }
    Ok(())
}
