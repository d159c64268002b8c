//! Searching engines and knobs beyond the heuristics' lists.
//!
//! Most proposals change a knob or two of a plan that is already fast. The rest start afresh in a
//! random engine. cuDNN refuses most of them within microseconds, so the time goes to those it builds.

mod compiling;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use common::harness::report::Outcome;
use common::{Bench, Harness};
use cudnn::{Engine, Knob, Plan, PlanTag, VariantPack};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::worker::Worker;

/// A plan this close to the best is checked, and joins the final race.
const CONTENDER: f64 = 1.03;
/// Each try of a run-time compiled engine costs a second, so it must already be this close.
const WORTH_COMPILING: f64 = 1.5;

/// Returns the fastest plan that `is_right` accepts, and how many plans were timed.
pub fn search(
    worker: &Worker,
    budget: Duration,
    best: VariantPack,
    is_right: impl Fn(&VariantPack) -> Result<bool>,
    gpu: &Bench,
    harness: &Harness,
) -> Result<(VariantPack, u64)> {
    let (started, graph, filter) = (Instant::now(), best.plan().graph().clone(), harness.filter());
    let engines = graph.engines()?.into_iter();
    let (mut compiled, precompiled): (Vec<_>, Vec<_>) = engines
        .filter(|engine| !worker.has_crashed(&graph, engine))
        .partition(|engine| engine.notes().compiles_at_run_time());
    let rows = harness.update_section(|section| section.plans.clone());
    let mut seen: HashSet<PlanTag> = rows.iter().map(|row| row.tag.clone()).collect();
    let mut timed: Vec<(f64, PlanTag)> =
        rows.iter().filter_map(|row| Some((row.time_us?, row.tag.clone()))).collect();
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    // Splitting a sum finer buys speed with accuracy, so the tuner may not go far past the heuristics.
    let passed = rows.iter().filter(|row| row.outcome == Outcome::Passed);
    let error_limit = 2.0 * passed.filter_map(|row| row.rel_error).fold(0.0, f64::max);
    let (mut contenders, mut best_micros, mut count) = (vec![best], timed[0].0, 0);
    let mut random = ChaCha8Rng::seed_from_u64(harness.flags().seed);

    compiled.retain(|engine| {
        let mut close =
            timed.iter().take_while(|(micros, _)| *micros < best_micros * WORTH_COMPILING);
        close.any(|(_, tag)| tag.engine == engine.index())
    });
    let deadline = started + budget;
    let built_elsewhere = compiling::start(compiled, graph.target(), filter, deadline, &mut random);

    let mut last_seen = Instant::now();
    while Instant::now() < deadline && !worker.is_crashing() {
        // Once every proposal has been tried, nothing else would tell the parent so.
        if last_seen.elapsed() > Duration::from_millis(250) {
            worker.show_life()?;
            last_seen = Instant::now();
        }
        let mut propose = || {
            let config = propose(&precompiled, &timed, &mut random)?;
            let is_new = !seen.contains(config.tag());
            is_new.then(|| {
                filter.build(&config).plan.map_err(|_| seen.insert(config.tag().clone())).ok()
            })?
        };
        let Some(plan): Option<Plan> = built_elsewhere.try_recv().ok().or_else(&mut propose) else {
            continue;
        };
        if !seen.insert(plan.tag().clone())
            || plan.workspace_bytes() > gpu.room_for_workspace()?.min(4 << 30)
        {
            continue;
        }
        let pack = gpu.bind(&plan)?;
        let Some(Some(micros)) = worker.attempt(&plan, || time_briefly(&pack, best_micros, gpu))?
        else {
            continue;
        };
        count += 1;
        if micros < best_micros * CONTENDER {
            let is_right = worker.attempt(&plan, || is_right(&pack))? == Some(true);
            if !is_right || harness.update_row(&plan, |row| row.rel_error) > Some(error_limit) {
                continue;
            }
            best_micros = best_micros.min(micros);
            contenders.push(pack);
        }
        timed.insert(
            timed.partition_point(|(faster, _)| *faster < micros),
            (micros, plan.tag().clone()),
        );
    }
    Ok((gpu.race(&contenders)?, count))
}

/// `timed` is sorted, fastest first.
fn propose(
    engines: &[Engine],
    timed: &[(f64, PlanTag)],
    random: &mut ChaCha8Rng,
) -> Option<cudnn::EngineConfig> {
    let rank = (random.random::<f64>().powi(3) * timed.len().min(60) as f64) as usize;
    let parent = &timed[rank].1;
    let engine = match random.random_bool(0.75) {
        true => engines.iter().find(|engine| engine.index() == parent.engine)?,
        false => engines.choose(random)?,
    };
    let changes = if engine.index() == parent.engine { 1.8 } else { 3.0 };
    let knobs = engine.knobs().iter().map(|knob| {
        let kept = parent.knobs.get(&knob.kind).filter(|&&value| knob.allows(value));
        let changes = random.random::<f64>() * (engine.knobs().len() as f64) < changes;
        (knob.kind, kept.filter(|_| !changes).copied().unwrap_or_else(|| draw(knob, random)))
    });
    engine.config(knobs).ok()
}

/// Any value of a short range. Long ranges count slices, where small values matter most.
fn draw(knob: &Knob, random: &mut ChaCha8Rng) -> i64 {
    let count = (knob.max - knob.min).max(0) / knob.step + 1;
    let index = if count > 100 {
        (count as f64).powf(random.random()) as i64 - 1
    } else {
        random.random_range(0..count)
    };
    knob.min + index * knob.step
}

/// One plain run, and a proper sample only if that is not hopeless. `None` if cuDNN declines to run it.
fn time_briefly(pack: &VariantPack, best_micros: f64, gpu: &Bench) -> Result<Option<f64>> {
    let run = || pack.execute(gpu.handle());
    let sample = || -> cudnn::Result<f64> {
        let rough = gpu::Timer::without_graph(gpu.device(), &run)?.sample()?;
        if rough > 1.5 * best_micros + 30.0 {
            Ok(rough)
        } else {
            gpu::Timer::new(gpu.device(), &run)?.sample()
        }
    };
    let micros = sample().ok();
    gpu.device().synchronize()?;
    Ok(micros)
}
