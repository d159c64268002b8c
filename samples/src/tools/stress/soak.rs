//! Checking and timing a problem's first plan, once or under sustained load.

use std::time::{Duration, Instant};

use anyhow::Result;
use common::lesson::{Run, nvrtc, say};
use common::run::timing;
use common::run::{Chain, execute};
use cudnn::GraphBuilder;
use gpu::Timing;
use tools::machine::health::{Health, Monitor};

use crate::args::Args;

/// A drop in speed beyond this share is reported.
const SLOWDOWN: f64 = 0.1;
/// NVML's clocks and throttle reasons follow a load within this time.
const WARM_UP: Duration = Duration::from_millis(300);
const BURST_MICROS: f64 = 20_000.0;

pub fn run_first(graphs: &[GraphBuilder], args: &Args, run: &Run) -> Result<()> {
    let plans = run.plan_chain(graphs)?;
    if run.gpu().is_none() {
        return Ok(());
    }
    // Comparing on the host would leave the GPU idle most of the time.
    if let (Some(_), Ok(nvrtc)) = (args.soak, nvrtc(run.device().cudnn())) {
        run.rig()?.evaluate_on_gpu(&nvrtc)?;
    }
    let chains = run.check([run.bind_chain(&plans)?])?;
    let micros = run.time(&chains[0])?;
    args.soak.map_or(Ok(()), |length| soak(length, &chains[0], run))?;
    if let Some(monitor) = args.health.then(Monitor::open).flatten() {
        run.note("health", under_load(&monitor, &chains[0], micros, run)?);
    }
    Ok(())
}

/// Reads NVML while the GPU still has work queued.
fn under_load(monitor: &Monitor, chain: &Chain, micros: f64, run: &Run) -> Result<Option<Health>> {
    let (gpu, started) = (run.rig()?.memory.gpu(), Instant::now());
    let queue = || (0..=(BURST_MICROS / micros) as u64).try_for_each(|_| execute(chain));
    while started.elapsed() < WARM_UP {
        queue()?;
    }
    let health = monitor.read(&gpu.info().uuid, &gpu.info().pci_address);
    gpu.synchronize()?;
    Ok(health.map(|health| Health { under_load: true, ..health }))
}

fn soak(length: Duration, chain: &Chain, run: &Run) -> Result<()> {
    let (started, launch) = (Instant::now(), || execute(chain));
    let job = run.rig()?.job(chain, &launch)?;
    let (mut checked, mut wrong, mut times) = (0u64, 0u64, Vec::new());
    // The speed is taken twenty times, evenly spaced, each right after a stretch of load.
    for stretch in 1..=20 {
        while started.elapsed() < length.mul_f64(f64::from(stretch) / 20.0) {
            checked += 1;
            wrong += u64::from(run.check_job(chain, &job)? != Some(true));
        }
        times.push(timing::side_by_side(run.rig()?.memory.gpu(), [&launch])?[0].micros);
    }
    let quarters: Vec<f64> =
        times.chunks(5).filter_map(|quarter| Some(Timing::of(quarter.to_vec())?.micros)).collect();
    let (first, worst) = (quarters[0], quarters.iter().copied().fold(0.0, f64::max));
    say!(
        "soak     {checked} results checked, {wrong} wrong; {first:.1} µs at first, {worst:.1} µs at the slowest"
    );
    run.note("soak", serde_json::json!({"checked": checked, "wrong": wrong, "time_us": times}));
    if wrong > 0 {
        run.sheet.fail(format!("{wrong} of {checked} results were wrong"));
    }
    if worst > first * (1.0 + SLOWDOWN) {
        run.warn(format!("under load the time rose from {first:.1} to {worst:.1} µs: check the cooling and the power limit"));
    }
    Ok(())
}
