//! The host's time for one execution, on raw pointers and through a pack. It needs a GPU.

use std::error::Error;
use std::ffi::c_void;
use std::time::Instant;

use cudnn::gpu::{Buffer, Driver, Timing};
use cudnn::{Conv, Cudnn, DataType, Graph, Handle, Layout, TensorSpec};

/// Few enough that the driver's queue never fills, and so that no call waits for the GPU.
const CALLS: u32 = 200;
const ROUNDS: usize = 200;

fn main() -> Result<(), Box<dyn Error>> {
    let handle = Handle::new(Cudnn::find()?, &Driver::load()?.open(0)?)?;
    let named =
        |name, dims: [u64; 4]| (name, TensorSpec::new(DataType::F16, &dims, Layout::ChannelsLast));
    let (x, w) = (named("x", [1, 64, 8, 8]), named("w", [64, 64, 1, 1]));
    let graph = Graph::function("y", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, Conv::new(2)));
    let plan = graph.plan(&handle.clone().into())?;

    let zeros = || handle.gpu().upload(&[0; 8192]);
    let (buffers, workspace) =
        ([zeros()?, zeros()?, zeros()?], handle.gpu().alloc(plan.workspace_bytes() as usize)?);
    let pack = plan.bind((1..).zip(&buffers), &workspace)?;
    let raw = |buffer: &Buffer| buffer.address() as *mut c_void;
    let pointers = [1, 2, 3].map(|uid| (uid, raw(&buffers[uid as usize - 1])));
    // SAFETY: the pack has checked the same memory, and keeps it.
    let on_pointers = || unsafe { plan.execute_raw(&handle, &pointers, raw(&workspace)) };
    let execute =
        *handle.cudnn().api().cudnnBackendExecute.as_ref().map_err(ToString::to_string)?;
    let raw_handle = handle.with_raw(Ok)?;
    let alone = || {
        // SAFETY: the three are live, and no other thread uses them.
        let status = unsafe { execute(raw_handle, plan.as_raw(), pack.as_raw()) };
        assert_eq!(status.0, 0);
        Ok(())
    };

    let ways: [(&str, &dyn Fn() -> cudnn::Result<()>); 3] = [
        ("cudnnBackendExecute alone", &alone),
        ("VariantPack::execute", &|| pack.execute(&handle)),
        ("Plan::execute_raw", &on_pointers),
    ];
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for ((_, way), samples) in ways.iter().zip(&mut samples) {
            let started = Instant::now();
            (0..CALLS).try_for_each(|_| way())?;
            samples.push((started.elapsed() / CALLS).as_secs_f64() * 1e6);
            handle.gpu().synchronize()?;
        }
    }
    for ((name, _), timing) in ways.iter().zip(samples.into_iter().filter_map(Timing::of)) {
        println!("{name:<26} {:.2} µs", timing.micros);
    }
    Ok(())
}
