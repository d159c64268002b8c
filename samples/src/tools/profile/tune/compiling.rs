//! The tuner's proposals for run-time compiled engines, built on idle cores while it times others.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use cudnn::{Engine, Knob, KnobType, Plan, PlanFilter, Target};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::knobs::draw;

/// A compilation that starts later than this before the deadline would end after it.
const USUAL_TIME: Duration = Duration::from_millis(700);

/// Some knob values compile for over a minute, and cannot be stopped. So nothing waits for these
/// threads, and one pool serves every search, which bounds how many can be stuck.
static POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = rayon::current_num_threads().saturating_sub(2).clamp(1, 8);
    ThreadPoolBuilder::new().num_threads(threads).build().ok()
});

/// Builds plans with random knobs until `deadline`, and sends each as it is ready.
pub fn start(
    engines: Vec<Engine>,
    target: &Target,
    filter: &PlanFilter,
    deadline: Instant,
    random: &mut ChaCha8Rng,
) -> Receiver<Plan> {
    let (sender, receiver) = mpsc::channel();
    let has_choices = engines.iter().any(|engine| safe_knobs(engine.knobs()).next().is_some());
    let Some(pool) = POOL.as_ref().filter(|_| has_choices) else { return receiver };
    let taken = Arc::new(Mutex::new(HashSet::new()));
    for _ in 0..pool.current_num_threads() {
        let (engines, target, filter) = (engines.clone(), target.clone(), filter.clone());
        let (sender, taken) = (sender.clone(), taken.clone());
        let mut random = ChaCha8Rng::seed_from_u64(random.random());
        let mut build = move || {
            let own = target.for_another_thread().ok()?;
            while Instant::now() + USUAL_TIME < deadline {
                let engine = engines.choose(&mut random)?;
                let knobs = safe_knobs(engine.knobs());
                let config = engine.config(knobs.map(|knob| (knob.kind, draw(knob, &mut random))));
                let new = config.ok().filter(|new| taken.lock().unwrap().insert(new.tag().clone()));
                match new.map(|new| filter.build_with(&new, |config| config.build_on(&own)).plan) {
                    Some(Ok(plan)) => sender.send(plan).ok()?,
                    // Leaves the graph's handle to the timing thread.
                    _ => std::thread::sleep(Duration::from_millis(2)),
                }
            }
            Some(())
        };
        pool.spawn(move || build().unwrap_or_default());
    }
    receiver
}

/// This keeps clear of the defects dgrad-split-sum-hangs and wgrad-split-sum-hangs, on any engine.
fn safe_knobs(knobs: &[Knob]) -> impl Iterator<Item = &Knob> {
    knobs.iter().filter(|knob| knob.kind != KnobType::SPLIT_K_SLC)
}
