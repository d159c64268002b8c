//! Checking every plan that the heuristics list.

use anyhow::Result;
use common::lesson::{Bench, Lesson, Stop};
use common::report::status::Outcome;
use common::run::bench;
use common::worker::Watch;
use cudnn::{Candidates, EngineConfig, GraphBuilder, Heuristic, NumericalNote, Plan, VariantPack};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The packs of a workload's graphs, in the order that they run.
pub type Chain = Vec<VariantPack>;

/// One engine, for the graphs with one tag.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Engine {
    pub operations: String,
    pub index: u32,
}

pub fn execute(chain: &Chain, bench: &Bench) -> cudnn::Result<()> {
    chain.iter().try_for_each(|pack| pack.execute(bench.handle()))
}

/// Checks each plan of each graph, or `only` one engine's, with one plan of any other graph around it.
/// On a GPU, returns the first chain that is sound.
pub fn sweep(
    graphs: &[GraphBuilder],
    only: Option<&Engine>,
    lesson: &Lesson,
    watch: &Watch,
) -> Result<Option<(Bench, Chain)>> {
    let plans: Vec<Vec<Plan>> =
        graphs.iter().map(|graph| plan(graph, only, lesson, watch)).try_collect()?;
    let Some(bench) = lesson.bench()? else { return Ok(None) };
    // The packs are to share one workspace, so the largest is asked for first.
    bench.bind_all(&plans.concat())?;
    let choices: Vec<Vec<VariantPack>> =
        plans.iter().map(|plans| bench.bind_all(plans)).try_collect()?;
    let (mut around, mut sound): (Option<Chain>, _) =
        (choices.iter().map(|packs| packs.first().cloned()).collect(), None);
    let mut checked = 0;
    for (step, packs) in choices.iter().enumerate() {
        for pack in &packs[usize::from(step > 0).min(packs.len())..] {
            let Some(mut chain) = around.clone() else { break };
            chain[step] = pack.clone();
            let verdict = watch
                .attempt(&lesson.sheet, pack.plan().tag(), || check(&chain, &bench))?
                .flatten();
            checked += u32::from(verdict.is_some());
            // A wrong first plan would take the blame for all the others, and leave them untested.
            if verdict == Some(true) && sound.is_none() {
                (around, sound) = (Some(chain.clone()), Some(chain));
            }
        }
    }
    anyhow::ensure!(checked > 0, Stop::NoPlan("no plan could be executed".into()));
    if let Some(wrong) = around.filter(|_| sound.is_none() && bench.dump.is_some()) {
        bench.check([wrong], |chain| execute(chain, &bench))?;
    }
    Ok(sound.map(|chain| (bench, chain)))
}

fn plan(
    graph: &GraphBuilder,
    only: Option<&Engine>,
    lesson: &Lesson,
    watch: &Watch,
) -> Result<Vec<Plan>> {
    let (graph, filter) = (graph.build(lesson.target())?, lesson.filter());
    let mut configs = graph.heuristics(&Heuristic::ALL)?;
    if let Some(engine) = only {
        if engine.operations != graph.tag() {
            return lesson.record(&graph, filter.build_first(&configs));
        }
        configs.retain(|config| config.tag().engine == engine.index);
    }
    let watched = |config: &EngineConfig| {
        watch.attempt(&lesson.sheet, config.tag(), || Ok(filter.build(config)))
    };
    let built = match watch.has_parent() {
        true => Candidates(configs.iter().map(watched).flatten_ok().try_collect()?),
        false => filter.build_on_threads(&configs, rayon::current_num_threads())?,
    };
    lesson.record(&graph, built)
}

/// Whether a chain is right, and repeats its bits unless it need not. `None` if cuDNN did not execute it.
fn check(chain: &Chain, bench: &Bench) -> Result<Option<bool>> {
    let run = || execute(chain, bench);
    let job = bench.rig.job(chain, &run)?;
    let verdict = bench::check_job(bench, chain, &job)?;
    let may_vary = bench.rig.checker.workload.may_vary()
        || chain.iter().any(|pack| pack.plan().notes().has(NumericalNote::NONDETERMINISTIC));
    if verdict != Some(true) || may_vary || bench.rig.repeats(&job.names(), 3, &run)? {
        return Ok(verdict);
    }
    let reason = "it has no NONDETERMINISTIC note, and its bits differ between runs";
    for pack in chain {
        bench.sheet.row(pack.plan(), |row| row.conclude(Outcome::Incorrect, Some(reason.into())));
    }
    Ok(Some(false))
}
