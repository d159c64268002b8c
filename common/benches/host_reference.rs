//! Times the host reference against the plain loop: `cargo bench -p common`.

use std::hint::black_box;
use std::time::Instant;

use common::check::inputs::{Fill, Kind, generate};
use common::ops::conv::{Op, Problem, gemm, plain};

type Convolve = fn(&Problem, &[f64], &[f64]) -> Vec<f64>;

fn main() -> anyhow::Result<()> {
    let one_core = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    for &op in Op::ALL {
        let problem =
            Problem { op, ..Problem::new(&[8, 64, 56, 56], &[64, 64, 3, 3]) }.checked()?;
        let inputs = generate(&problem, 1, Kind::Usual(Fill::Normal));
        let [first, second, _] = op.tensors();
        let gflops = |convolve: Convolve| {
            let once = |_| {
                let started = Instant::now();
                black_box(convolve(&problem, &inputs[first], &inputs[second]));
                problem.flops() / started.elapsed().as_secs_f64() / 1e9
            };
            (0..5).map(once).fold(0.0, f64::max)
        };
        let (slow, fast) = one_core.install(|| (gflops(plain::<f64>), gflops(gemm)));
        println!(
            "{op}: plain loop {slow:.1} GFLOP/s, reference {fast:.1} ({:.1}×) on one core; {:.1} on {} cores",
            fast / slow,
            gflops(gemm),
            rayon::current_num_threads()
        );
    }
    Ok(())
}
