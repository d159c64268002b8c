//! Checking every plan that the heuristics list.

use std::collections::HashMap;
use std::time::SystemTime;

use anyhow::Result;
use common::lesson::{Run, Stop};
use common::report::status::Outcome;
use common::run::{Chain, execute};
use cudnn::{Candidates, GraphBuilder, Heuristic, NumericalNote, Plan, VariantPack, defects};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tools::worker::Watch;
use verify::Verdict;

const RUNS_FOR_A_RACE: usize = 8;

/// One engine, for the graphs with one tag.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Engine {
    pub operations: String,
    pub index: u32,
}

/// Which of the listed plans a sweep takes.
#[derive(Debug, Default)]
pub struct Scope {
    pub only: Option<Engine>,
    /// The most plans of one engine that are compiled.
    pub compile_limit: Option<u16>,
    /// A graph that has a plan gets no more compiled.
    pub avoids_compiling: bool,
    /// The same holds from then on.
    pub until: Option<SystemTime>,
}

/// Checks each plan of each graph, with one plan of any other graph around it.
/// On a GPU, returns the first chain that is sound.
pub fn sweep(
    graphs: &[GraphBuilder],
    scope: &Scope,
    run: &Run,
    watch: &Watch,
) -> Result<Option<Chain>> {
    let plans: Vec<Vec<Plan>> =
        graphs.iter().map(|graph| plan(graph, scope, run, watch)).try_collect()?;
    if run.gpu().is_none() {
        return Ok(None);
    }
    // The packs are to share one workspace, so the largest is asked for first.
    run.bind_all(&plans.concat(), &[])?;
    let choices: Vec<Vec<VariantPack>> =
        plans.iter().map(|plans| run.bind_all(plans, &[])).try_collect()?;
    let firsts: Option<Chain> = choices.iter().map(|packs| packs.first().cloned()).collect();
    let (mut sound, mut wrong): (Option<Chain>, Option<Chain>) = (None, None);
    // A wrong neighbour leaves a plan unjudged, so it gets a second turn in a chain that is sound.
    let turns = || {
        choices
            .iter()
            .enumerate()
            .rev()
            .flat_map(|(step, packs)| packs.iter().map(move |pack| (step, pack)))
    };
    for (is_second, (step, pack)) in
        turns().map(|turn| (false, turn)).chain(turns().map(|turn| (true, turn)))
    {
        let Some(mut chain) = sound.clone().or(firsts.clone().filter(|_| !is_second)) else {
            break;
        };
        if run.sheet.row(pack.plan(), |row| row.outcome) != Outcome::Built {
            continue;
        }
        chain[step] = pack.clone();
        let unproven = if sound.is_some() { &chain[step..=step] } else { &chain };
        match watch
            .attempt(&run.sheet, pack.plan().tag(), || check(&chain, unproven, run))?
            .flatten()
        {
            Some(true) => sound.get_or_insert(chain),
            Some(false) => wrong.get_or_insert(chain),
            None => continue,
        };
    }
    anyhow::ensure!(
        sound.is_some() || wrong.is_some(),
        Stop::NoPlan("no plan could be executed".into())
    );
    if let Some(wrong) =
        wrong.filter(|_| run.flags.dump.is_some() && (sound.is_none() || scope.only.is_some()))
    {
        run.check([wrong])?;
    }
    Ok(sound)
}

fn plan(graph: &GraphBuilder, scope: &Scope, run: &Run, watch: &Watch) -> Result<Vec<Plan>> {
    let (graph, filter) = (run.filter().build_graph(graph, run.device())?, run.filter());
    let mut configs = graph.heuristics(&Heuristic::ALL)?;
    if let Some(engine) = &scope.only {
        if engine.operations != graph.tag() {
            return run.record(&graph, filter.build_first(&configs));
        }
        configs.retain(|config| config.tag().engine == engine.index);
    }
    let mut seen = HashMap::<u32, u16>::new();
    configs.retain(|config| {
        let count = seen.entry(config.tag().engine).or_default();
        *count += u16::from(config.notes().compiles_at_run_time());
        scope.compile_limit.is_none_or(|limit| *count <= limit)
    });
    let is_sparing =
        || scope.avoids_compiling || scope.until.is_some_and(|end| SystemTime::now() > end);
    if !watch.has_parent() && !is_sparing() {
        return run
            .record(&graph, filter.build_on_threads(&configs, rayon::current_num_threads())?);
    }
    let mut built = Candidates::default();
    for config in &configs {
        if !(config.notes().compiles_at_run_time()
            && built.first_accepted().is_some()
            && is_sparing())
        {
            built.0.extend(watch.attempt(&run.sheet, config.tag(), || Ok(filter.build(config)))?);
        }
    }
    run.record(&graph, built)
}

/// Whether a chain is right, and repeats its bits unless it need not. `None` if cuDNN did not execute it.
fn check(chain: &Chain, unproven: &[VariantPack], run: &Run) -> Result<Option<bool>> {
    let launch = || execute(chain);
    let rig = run.rig()?;
    let job = rig.job(chain, &launch)?;
    let verdict = run.check_job(chain, &job)?;
    let is_excused = |plan: &Plan| {
        let is_known = || defects::varying(plan.graph(), plan.tag()).is_some();
        plan.notes().has(NumericalNote::NONDETERMINISTIC)
            || (!run.flags.allow_defects && is_known())
    };
    let may_vary =
        rig.checker.computation.may_vary() || chain.iter().map(VariantPack::plan).any(is_excused);
    if verdict != Some(true) || may_vary || rig.repeats(&job.names(), 3, &launch)? {
        return Ok(verdict);
    }
    // Bits that vary may be the sign of a race, which makes only some runs wrong.
    for _ in 0..RUNS_FOR_A_RACE {
        if run.check_job(chain, &job)? != Some(true) {
            return Ok(Some(false));
        }
    }
    // The fault is the first plan's whose own outputs vary. A race may not show a second time.
    let varies = |pack: &&VariantPack| {
        let own = rig.job(std::slice::from_ref(*pack), &launch);
        own.and_then(|own| rig.repeats(&own.names(), 8, &launch)).is_ok_and(|repeats| !repeats)
    };
    let reason = "it has no NONDETERMINISTIC note, and its bits differ between runs";
    if let Some(plan) = chain.iter().find(varies).or(unproven.last()).map(VariantPack::plan) {
        let defect = defects::showing(plan.graph(), plan.tag(), |it| it == defects::Symptom::Wrong)
            .or_else(|| defects::varying(plan.graph(), plan.tag()));
        run.sheet.set_verdict(
            plan,
            &Verdict { rel_error: run.error(plan), ..Verdict::of_fault(Some(reason.into())) },
            defect,
        );
    }
    Ok(Some(false))
}
