//! Searching engines and knobs beyond the heuristics' lists.
//!
//! Most proposals change a knob or two of a plan that is already fast. The rest start afresh in a
//! random engine. cuDNN refuses most of them within microseconds, so the time goes to those it builds.

mod compiling;
mod knobs;

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use common::lesson::Run;
use common::report::status::Outcome;
use cudnn::{Candidates, Engine, Graph, Heuristic, Plan, PlanTag, Sampling, VariantPack};
use gpu::Buffer;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tools::worker::Watch;

use self::knobs::draw;

/// A plan this close to the best is checked, and joins the final race.
const CONTENDER: f64 = 1.03;
/// Each try of a run-time compiled engine costs a second, so it must already be this close.
const WORTH_COMPILING: f64 = 1.5;
/// NVRTC holds a lock for much of its work, so more would only wait.
const COMPILING_THREADS: usize = 4;
/// The time limit starts afresh after so many, since on busy cores a long list may take longer than that.
const BUILT_IN_ONE_STEP: usize = 16;
/// After so many crashes on one problem, the search is not started again.
const MOST_CRASHES: usize = 6;

/// How to try a new plan.
pub struct Trial<'a> {
    /// Buffers that stand in for some of the problem's.
    pub instead: &'a [(&'a str, Buffer)],
    pub is_right: &'a dyn Fn(&VariantPack) -> Result<bool>,
}

/// Records the plans that any heuristic lists.
pub fn listed_plans(graph: &Graph, run: &Run, watch: &Watch) -> Result<Vec<Plan>> {
    let (filter, threads) = (run.filter(), rayon::current_num_threads().min(COMPILING_THREADS));
    let build = || {
        // On Linux this holds for this thread and those that it starts, so a worker that times comes first.
        rustix::process::nice(10).ok();
        let mut built = Candidates::default();
        for configs in graph.heuristics(&Heuristic::ALL)?.chunks(BUILT_IN_ONE_STEP) {
            built.0.extend(filter.build_on_threads(configs, threads)?.0);
            watch.show_life()?;
        }
        anyhow::Ok(built)
    };
    let built = thread::scope(|scope| scope.spawn(build).join());
    run.record(graph, built.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}

/// Returns the fastest plan that is right, and how many plans were timed.
pub fn search(
    watch: &Watch,
    budget: Duration,
    best: VariantPack,
    trial: &Trial,
    run: &Run,
) -> Result<(VariantPack, u64)> {
    let (started, graph, filter) = (Instant::now(), best.plan().graph().clone(), run.filter());
    let engines = graph.engines()?.into_iter();
    // An engine's other knobs are likely to kill a worker too.
    let has_crashed = |engine: &Engine| {
        watch
            .quarantined
            .iter()
            .any(|plan| plan.form == run.sheet.name && plan.tag.engine == engine.index())
    };
    let (mut compiled, precompiled): (Vec<_>, Vec<_>) = engines
        .filter(|engine| !has_crashed(engine))
        .partition(|engine| engine.notes().compiles_at_run_time());
    let rows = run.sheet.section(|section| section.plans.clone());
    let mut seen: HashSet<PlanTag> = rows.iter().map(|row| row.tag.clone()).collect();
    let mut timed: Vec<(f64, PlanTag)> = rows
        .iter()
        .filter(|row| row.outcome == Outcome::Passed)
        .filter_map(|row| Some((row.time_us?, row.tag.clone())))
        .collect();
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    // Splitting a sum finer buys speed with accuracy, so the tuner may not go far past the heuristics.
    let passed = rows.iter().filter(|row| row.outcome == Outcome::Passed);
    let error_limit = 2.0 * passed.filter_map(|row| row.rel_error).fold(0.0, f64::max);
    let (mut contenders, mut best_micros, mut count) = (vec![best], timed[0].0, 0);
    let mut random = ChaCha8Rng::seed_from_u64(run.flags.seed);

    compiled.retain(|engine| {
        let mut close =
            timed.iter().take_while(|(micros, _)| *micros < best_micros * WORTH_COMPILING);
        close.any(|(_, tag)| tag.engine == engine.index())
    });
    let deadline = started + budget;
    let built_elsewhere = compiling::start(compiled, graph.target(), filter, deadline, &mut random);

    let mut last_seen = Instant::now();
    while Instant::now() < deadline && watch.quarantined.len() < MOST_CRASHES {
        // Once every proposal has been tried, nothing else would tell the parent so.
        if last_seen.elapsed() > Duration::from_millis(250) {
            watch.show_life()?;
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
            || plan.workspace_bytes() > run.rig()?.memory.room_for_workspace()?.min(4 << 30)
        {
            continue;
        }
        let pack = run.rig()?.memory.bind(&plan, trial.instead)?;
        let Some(Some(micros)) =
            watch.attempt(&run.sheet, plan.tag(), || time_briefly(&pack, best_micros, run))?
        else {
            continue;
        };
        count += 1;
        if micros < best_micros * CONTENDER {
            let is_right =
                watch.attempt(&run.sheet, plan.tag(), || (trial.is_right)(&pack))? == Some(true);
            if !is_right || run.sheet.row(&plan, |row| row.rel_error) > Some(error_limit) {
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
    Ok((run.fastest(&contenders, Sampling::Race)?, count))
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

/// One plain run, and a proper sample only if that is not hopeless. `None` if cuDNN declines to run it.
fn time_briefly(pack: &VariantPack, best_micros: f64, run: &Run) -> Result<Option<f64>> {
    let (gpu, launch) =
        (run.rig()?.memory.gpu(), || common::run::execute(std::slice::from_ref(pack)));
    let sample = || -> cudnn::Result<f64> {
        let rough = gpu::Timer::without_graph(gpu, &launch)?.sample()?;
        if rough > 1.5 * best_micros + 30.0 {
            Ok(rough)
        } else {
            gpu::Timer::new(gpu, &launch)?.sample()
        }
    };
    let micros = sample().ok();
    run.rig()?.memory.gpu().synchronize()?;
    Ok(micros)
}
