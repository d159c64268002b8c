//! One convolution from start to finish, with nothing but the `cudnn` crate.

use std::error::Error;

use cudnn::gpu::Driver;
use cudnn::{Conv, Cudnn, DataType, DeviceProfile, Graph, Handle, Heuristic};
use cudnn::{Layout, PlanFilter, Target, TensorSpec};

// One image of C channels and SIZE×SIZE pixels, and K filters of 3×3 taps.
const C: usize = 8;
const K: usize = 16;
const SIZE: usize = 32;
const OUT: usize = SIZE - 2;

fn main() -> Result<(), Box<dyn Error>> {
    // Find cuDNN and open the GPU. Without one, cuDNN can still plan for a description of one.
    let cudnn = Cudnn::find()?;
    let target: Target = match Driver::load() {
        Err(error) if error.is_driver_absent() => DeviceProfile::bundled(cudnn, "h100")?.into(),
        driver => Handle::new(cudnn, &driver?.open(0)?)?.into(),
    };
    println!("{cudnn:?}, for {}", target.name());

    // A graph says what to compute. It names no kernel and holds no memory.
    let spec = |dims: [usize; 4]| {
        TensorSpec::new(DataType::F32, &dims.map(|size| size as u64), Layout::ChannelsFirst)
    };
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec([1, C, SIZE, SIZE]));
    let w = graph.tensor("w", spec([K, C, 3, 3]));
    let y = graph.conv_fprop(x, w, Conv::new(2));
    let graph = graph.output("y", y).build(&target)?;

    // The heuristics propose kernels, best first. Building a proposal gives a plan.
    let configs = graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?;
    let filter = PlanFilter::new().without_tf32().without_compiling_for_profiles();
    let candidates = filter.build_first(&configs);
    let Some(chosen) = candidates.first_accepted() else {
        eprintln!("{}", graph.refusals()?);
        return Err("there is no plan".into());
    };
    println!("cuDNN accepts {}", chosen.tag);
    let (Some(handle), Ok(plan)) = (target.handle(), &chosen.plan) else {
        println!("planned: there is no GPU here, so nothing was executed.");
        return Ok(());
    };

    // The memory is cudarc's, and stays ours. The workspace is the plan's scratch memory.
    let (image, filters) = (values(C * SIZE * SIZE), values(K * C * 3 * 3));
    let stream = handle.gpu().stream();
    let (x_memory, w_memory) = (stream.clone_htod(&image)?, stream.clone_htod(&filters)?);
    let mut y_memory = stream.clone_htod(&vec![f32::NAN; K * OUT * OUT])?;
    let workspace = handle.gpu().alloc(plan.workspace_bytes() as usize)?;

    // Executing only queues the kernels. Copying the result back waits for them.
    let loan = plan.lend().read(x, &x_memory).read(w, &w_memory).write(y, &mut y_memory);
    loan.bind(&workspace)?.execute(handle)?;
    let result = stream.clone_dtoh(&y_memory)?;

    for (index, &actual) in result.iter().enumerate() {
        let expected = plain_loop(&image, &filters, index);
        if actual.is_nan() || (f64::from(actual) - expected).abs() > 1e-3 {
            return Err(format!("y[{index}] is {actual}, and should be {expected}").into());
        }
    }
    println!("passed: all {} outputs agree with a plain loop.", result.len());
    Ok(())
}

/// Numbers from −1 to 1 with no short period.
fn values(count: usize) -> Vec<f32> {
    (0..count).map(|index| ((index * index) as f32).sin()).collect()
}

/// One element of y, as the definition reads.
fn plain_loop(x: &[f32], w: &[f32], index: usize) -> f64 {
    let (k, row, column) = (index / (OUT * OUT), index / OUT % OUT, index % OUT);
    let product = |term: usize| {
        let (c, r, s) = (term / 9, term / 3 % 3, term % 3);
        f64::from(x[(c * SIZE + row + r) * SIZE + column + s]) * f64::from(w[k * C * 9 + term])
    };
    (0..C * 9).map(product).sum()
}
