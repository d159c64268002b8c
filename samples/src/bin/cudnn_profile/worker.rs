//! The process that touches cuDNN. It knows problems only as workloads.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use common::check::checker::{Checker, Source};
use common::check::inputs::Fill;
use common::check::{kernel_names, limits, timing};
use common::device::open;
use common::lesson::{Bench, Lesson, Stop, nvrtc, plan_cache_file};
use common::ops::workload::{Work, Workload};
use common::report::json::Environment;
use common::report::status::{Outcome, Status};
use common::report::{output, plan_table};
use common::run::flags::Flags;
use common::run::{bench, lesson, no_plan, stop};
use cudnn::{Graph, Heuristic, PlanCache, Sampling, Search, Target, VariantPack};
use itertools::Itertools;

use crate::args::{Args, ReferenceOn};
use crate::result::{CaseResult, Event, Roofline, Task};
use crate::supervisor::Assignment;
use crate::watch::Watch;
use crate::{advise, tune};

/// A plan that takes longer than this is timed by its checked run.
const SLOW: Duration = Duration::from_millis(100);

struct Worker<'a> {
    args: &'a Args,
    target: Target,
    watch: Watch,
    /// By the flags of their yardsticks.
    rooflines: RefCell<HashMap<String, Option<Roofline>>>,
}

/// Works through the assignment in `folder`. An error means that the context is lost.
pub fn work(args: &Args, folder: &Path) -> Result<()> {
    let Assignment { cases, quarantined } =
        serde_json::from_slice(&std::fs::read(folder.join("assignment.json"))?)?;
    let events = File::options().append(true).open(folder.join("events"))?;
    let watch = Watch { events, quarantined: quarantined.into() };
    let target = match open::open_target(&args.flags.device, args.flags.cudnn.as_deref()) {
        Ok(target) => target,
        Err(error) => {
            return watch.tell(&Event::Stopped(stop::classify(&error).0, format!("{error:#}")));
        }
    };
    watch.tell(&Event::Opened(Environment::of(Some(&target))))?;
    let worker = Worker { args, target, watch, rooflines: RefCell::default() };
    for task in &cases {
        let result = output::silently(|| worker.profile(task))?;
        worker.watch.tell(&Event::Finished(result.into()))?;
        worker.watch.quarantined.take();
    }
    Ok(())
}

impl Worker<'_> {
    fn start(&self, workload: Arc<dyn Workload>, flags: Flags, source: Source) -> Result<Lesson> {
        let (filter, checker) = (flags.filter()?, Checker::new(workload, source));
        let mut lesson =
            lesson::start("cudnn_profile", flags, filter, self.target.clone(), checker.into());
        // `choose_reference` decides that here.
        lesson.host_limit = f64::INFINITY;
        Ok(lesson)
    }

    fn profile(&self, task: &Task) -> Result<CaseResult> {
        let ((workload, neighbours), flags) = (task.read()?, &self.args.flags);
        let mut result = CaseResult::new(task, &*workload);
        let lesson = self.start(workload, flags.clone(), flags.source())?;
        let outcome = self.measure(&lesson, &mut result);
        let report = lesson.sheet.finish();
        let mut faults = report.faults();
        if self.target.handle().is_some_and(|handle| handle.gpu().synchronize().is_err()) {
            let cause = faults.pop().or(outcome.err().map(|error| error.to_string()));
            bail!("{}", cause.unwrap_or_default().replace('\n', " "));
        }
        (result.status, result.reason) = match outcome {
            _ if !faults.is_empty() => (Status::Failed, Some(faults.join("\n"))),
            Err(error) if stop::is_no_plan(&error) => {
                let with_graphs =
                    neighbours.into_iter().map(|other| (other.clone(), other.graphs()));
                let nearest = no_plan::nearest(with_graphs, &self.target, lesson.filter());
                (Status::Skipped, Some(format!("{error:#}\n{nearest}")))
            }
            Err(error) => (stop::classify(&error).0, Some(format!("{error:#}"))),
            Ok(()) if self.target.handle().is_some() => (Status::Passed, None),
            Ok(()) => (Status::Planned, None),
        };
        Ok(CaseResult {
            section: report.main,
            comparisons: report.comparisons,
            warnings: [report.warnings, lesson.checker.cautions()].concat(),
            ..result
        })
    }

    fn graph(&self, workload: &dyn Workload) -> Result<Graph> {
        let only = workload.graphs().into_iter().exactly_one().ok();
        Ok(only.context("only a problem of one graph can be profiled")?.build(&self.target)?)
    }

    fn measure(&self, lesson: &Lesson, result: &mut CaseResult) -> Result<()> {
        let (workload, sheet) = (&*lesson.checker.workload, &lesson.sheet);
        limits::require_on_device(workload, &self.target)?;
        let graph = self.graph(workload)?;
        if self.target.handle().is_none() {
            result.engines = graph.engines()?.iter().map(plan_table::engine_json).collect();
        }
        let plans = tune::listed_plans(&graph, lesson)?;
        result.roofline = self.target.handle().and_then(|_| self.roofline(workload.yardstick()?));
        let Some(bench) = lesson.bench()? else { return Ok(()) };

        result.reference = Some(self.choose_reference(&bench)?.to_string());
        let packs = bench.bind_all(&plans)?;
        let contenders = self.check_all(&packs, &bench)?;
        let is_right =
            |pack: &&VariantPack| sheet.row(pack.plan(), |row| row.outcome == Outcome::Passed);
        let first = packs
            .iter()
            .find(is_right)
            .context(Stop::NoPlan("no plan could be executed".into()))?;
        let mut best = tune::race(&contenders, &bench)?;
        if let Some(budget) = self.args.tune {
            let trial = tune::Trial {
                instead: &[],
                is_right: &|pack| check(pack, &bench, &|| pack.execute(bench.handle())),
            };
            (best, result.tuned_plans) =
                tune::search(&self.watch, budget, best, &trial, &bench, lesson)?;
        }

        // Both are timed afresh, so that the gain owes nothing to the luck that made one the winner.
        timing::rest();
        let finalists = [first.clone(), best]
            .into_iter()
            .unique_by(|pack| pack.plan().tag().clone())
            .collect_vec();
        let ranking = cudnn::find(bench.handle(), &finalists, Sampling::Race)?;
        let best = bench.winner(&finalists, &ranking)?;
        bench.time(&best)?;
        sheet.section(|section| section.time_us = Some(ranking[0].micros));
        self.store(&best, lesson);

        result.first = Some(first.plan().tag().clone());
        result.first_time_us = sheet.row(first.plan(), |row| row.time_us);
        [result.first_kernels, result.kernels] = [first, &best]
            .map(|pack| kernel_names::of(bench.rig.gpu(), &|| pack.execute(bench.handle())));
        let tflops = workload.work().rate(ranking[0].micros);
        let ceiling = |roof: Roofline| roof.tflops.min(roof.gb_per_s * result.flops_per_byte / 1e3);
        (result.tflops, result.roofline_share) =
            (Some(tflops), result.roofline.map(|roof| tflops / ceiling(roof)));
        if self.args.advise {
            result.advice =
                advise::measure(&self.watch, self.args.tune, ranking[0].micros, &bench, lesson)?;
        }
        Ok(())
    }

    fn choose_reference(&self, bench: &Bench) -> Result<ReferenceOn> {
        let (workload, cudnn) = (&bench.rig.checker.workload, self.target.cudnn());
        let is_big = matches!(workload.work(), Work::Flops(2e9..)) || workload.bytes() > 4 << 20;
        let is_possible = workload.device_reference().is_some() && cudnn.nvrtc().is_some();
        let by_size = if is_big && is_possible { ReferenceOn::Device } else { ReferenceOn::Host };
        let choice = self.args.reference.unwrap_or(by_size);
        if choice == ReferenceOn::Device {
            bench.rig.use_device_reference(&nvrtc(cudnn)?)?;
        }
        Ok(choice)
    }

    /// The packs that are right and quick, or else the fastest one that is right and slow.
    fn check_all(&self, packs: &[VariantPack], bench: &Bench) -> Result<Vec<VariantPack>> {
        let mut right = Vec::new();
        for pack in packs {
            let took = Cell::new(Duration::ZERO);
            let run = || {
                // The call itself may load a kernel, so only the wait after it is the plan's time.
                bench.rig.gpu().synchronize()?;
                pack.execute(bench.handle())?;
                let (result, wait) = output::timed(|| bench.rig.gpu().synchronize());
                took.set(wait);
                Ok(result?)
            };
            if self.watch.attempt(&bench.sheet, pack.plan(), || check(pack, bench, &run))?
                == Some(true)
            {
                let slow = Some(took.get()).filter(|&took| took >= SLOW);
                bench.sheet.row(pack.plan(), |row| {
                    row.time_us = slow.map(|took| took.as_secs_f64() * 1e6)
                });
                right.push((slow, pack.clone()));
            }
        }
        Ok(right
            .into_iter()
            .min_set_by_key(|(slow, _)| *slow)
            .into_iter()
            .map(|(_, pack)| pack)
            .collect())
    }

    fn store(&self, best: &VariantPack, lesson: &Lesson) {
        let file = self.args.cache.clone().or_else(plan_cache_file).filter(|_| !self.args.no_cache);
        let stored =
            file.map(|file| PlanCache::at(file).store(best.plan(), Search::Tuned, lesson.filter()));
        if let Some(Err(error)) = stored {
            lesson.warn(error);
        }
    }

    /// The best rates that this GPU reaches on a large problem and a large copy.
    fn roofline(&self, yardstick: Arc<dyn Workload>) -> Option<Roofline> {
        let measure = || -> Result<Roofline> {
            let flags = Flags { dump: None, ..self.args.flags.clone() };
            let source = Source { load: None, fill: Fill::Normal, ..flags.source() };
            let (lesson, graph) =
                (self.start(yardstick.clone(), flags, source)?, self.graph(&*yardstick)?);
            let (configs, filter) = (
                graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?,
                lesson.filter().clone().avoid_compiling(),
            );
            let plans = configs
                .iter()
                .filter_map(|config| filter.build(config).plan.ok())
                .take(8)
                .collect_vec();
            let bench = lesson.bench()?.context("there is no GPU")?;
            self.choose_reference(&bench)?;
            let packs =
                bench.check(bench.bind_all(&plans)?, |pack| pack.execute(bench.handle()))?;
            let micros = bench.time(&tune::race(&packs, &bench)?)?;
            let (from, to) = (bench.rig.gpu().alloc(256 << 20)?, bench.rig.gpu().alloc(256 << 20)?);
            let [copy] = timing::side_by_side(bench.rig.gpu(), [&|| Ok(to.copy_from(&from)?)])?;
            Ok(Roofline {
                tflops: yardstick.work().rate(micros),
                gb_per_s: 2.0 * from.len() as f64 / copy.micros / 1e3,
            })
        };
        *self.rooflines.borrow_mut().entry(yardstick.flags()).or_insert_with(|| measure().ok())
    }
}

/// Whether `run`, which executes `pack`, is right.
fn check(pack: &VariantPack, bench: &Bench, run: timing::Run) -> Result<bool> {
    let packs = std::slice::from_ref(pack);
    Ok(bench::check_job(bench, packs, &bench.rig.job(packs, run)?)? == Some(true))
}
