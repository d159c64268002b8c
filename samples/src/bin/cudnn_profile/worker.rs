//! The process that touches cuDNN. It knows problems only as workloads.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use common::check::checker::{Checker, Source};
use common::check::inputs::Fill;
use common::check::{kernel_names, limits, timing};
use common::lesson::{Bench, Lesson, Stop, nvrtc, plan_cache_file};
use common::ops::workload::{Work, Workload};
use common::report::json::PlanRow;
use common::report::plan_table;
use common::report::status::{Outcome, Status};
use common::run::flags::Flags;
use common::run::{bench, lesson, no_plan, stop};
use common::worker::{self, Watch};
use cudnn::{Heuristic, PlanCache, Sampling, Search, Target, VariantPack};
use itertools::Itertools;

use crate::args::{Args, ReferenceOn};
use crate::case::{self, Case};
use crate::result::{CaseResult, Roofline};
use crate::screen::{self, Execute, Screen};
use crate::{advise, tune};

/// The parent hears of a growing result at most this often.
const SHARE_EVERY: Duration = Duration::from_millis(100);

struct Worker<'a> {
    args: &'a Args,
    target: &'a Target,
    watch: &'a Watch,
    /// By the flags of their yardsticks.
    rooflines: &'a RefCell<HashMap<String, Option<Roofline>>>,
}

/// In a worker, answers the parent and exits. A question is a problem, and what earlier workers found.
pub fn serve_if_worker(args: &Args) {
    let rooflines = &RefCell::default();
    worker::serve_if_worker(&args.flags, |(case, earlier): (Case, Vec<PlanRow>), target, watch| {
        Worker { args, target, watch, rooflines }.profile(&case, &earlier)
    });
}

/// A result with the plans as they stand.
fn with_report(result: CaseResult, lesson: &Lesson) -> CaseResult {
    let report = lesson.sheet.finish();
    let (status, reason) = match report.diagnosis() {
        faults if faults.is_empty() => (result.status, result.reason),
        faults => (Status::Failed, Some(faults.join("\n"))),
    };
    let warnings = [report.warnings, lesson.checker.cautions()].concat();
    CaseResult {
        status,
        reason,
        section: report.main,
        comparisons: report.comparisons,
        warnings,
        ..result
    }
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

    fn profile(&self, case: &Case, earlier: &[PlanRow]) -> Result<CaseResult> {
        let ((workload, neighbours), flags) = (case.task.read()?, &self.args.flags);
        let mut result = CaseResult {
            status: Status::Unavailable,
            reason: Some("it was not finished".into()),
            ..CaseResult::new(case)?
        };
        let lesson = self.start(workload, flags.clone(), flags.source())?;
        let outcome = self.measure(&lesson, earlier, &mut result);
        if self.target.handle().is_some_and(|handle| handle.gpu().synchronize().is_err()) {
            let cause = lesson
                .sheet
                .finish()
                .faults()
                .pop()
                .or(outcome.err().map(|error| error.to_string()));
            bail!("{}", cause.unwrap_or_default().replace('\n', " "));
        }
        (result.status, result.reason) = match outcome {
            Err(error) if stop::is_no_plan(&error) => {
                let with_graphs =
                    neighbours.into_iter().map(|other| (other.clone(), other.graphs()));
                let nearest = no_plan::nearest(with_graphs, self.target, lesson.filter());
                (Status::Skipped, Some(format!("{error:#}\n{nearest}")))
            }
            Err(error) => (stop::classify(&error).0, Some(format!("{error:#}"))),
            Ok(()) if self.target.handle().is_some() => (Status::Passed, None),
            Ok(()) => (Status::Planned, None),
        };
        Ok(with_report(result, &lesson))
    }

    /// Profiles the workload's last graph. Any before it only make its inputs, as a forward pass does.
    fn measure(&self, lesson: &Lesson, earlier: &[PlanRow], result: &mut CaseResult) -> Result<()> {
        let (workload, sheet) = (&*lesson.checker.workload, &lesson.sheet);
        limits::require_on_device(workload, self.target)?;
        let mut graphs = workload.graphs();
        result.defects = case::defects_met(&graphs, &[self.target.cudnn().version()]);
        let graph = graphs.pop().context("the problem has no graph")?;
        let graph = lesson.filter().build_graph(&graph, self.target)?;
        if self.target.handle().is_none() {
            result.engines = graph.engines()?.iter().map(plan_table::engine_json).collect();
        }
        let (leading, plans) = (lesson.plan_chain(&graphs)?, tune::listed_plans(&graph, lesson)?);
        result.roofline = self.target.handle().and_then(|_| self.roofline(workload.yardstick()?));
        let Some(bench) = lesson.bench()? else { return Ok(()) };

        result.reference = Some(self.choose_reference(&bench)?.to_string());
        // The packs are to share one workspace, so the largest is asked for first.
        bench.bind_all(&[&leading[..], &plans].concat())?;
        let (leading, packs) = (bench.bind_all(&leading)?, bench.bind_all(&plans)?);
        let execute = |pack: &VariantPack| pack.execute(bench.handle());
        let is_right = |pack: &VariantPack, execute_last: Execute| {
            let chain = [&leading[..], std::slice::from_ref(pack)].concat();
            let run = || leading.iter().try_for_each(execute).and_then(|()| execute_last(pack));
            Ok(bench::check_job(&bench, &chain, &bench.rig.job(&chain, &run)?)? == Some(true))
        };
        let shared = Cell::new(Instant::now());
        let share = |result: &CaseResult| {
            self.watch
                .share(with_report(result.clone(), lesson))
                .map(|()| shared.set(Instant::now()))
        };
        result.first = packs.first().map(|pack| pack.plan().tag().clone());
        let screen = Screen {
            bench: &bench,
            watch: self.watch,
            best: None,
            hopeless: screen::HOPELESS,
            earlier,
            is_right: &is_right,
        };
        let contenders = screen.contenders(&packs, &|| {
            if shared.get().elapsed() > SHARE_EVERY { share(result) } else { Ok(()) }
        })?;
        anyhow::ensure!(!contenders.is_empty(), Stop::Skipped("no plan could be executed".into()));
        // A program goes on to the next plan if cuDNN declines to execute one.
        let first = packs
            .iter()
            .find(|pack| sheet.row(pack.plan(), |row| row.outcome != Outcome::NotSupported))
            .unwrap_or(&packs[0]);
        result.first = Some(first.plan().tag().clone());

        let mut best = tune::race(&contenders, &bench)?;
        if let Some(budget) = self.args.tune {
            share(result)?;
            let trial = tune::Trial { instead: &[], is_right: &|pack| is_right(pack, &execute) };
            (best, result.tuned_plans) =
                tune::search(self.watch, budget, best, &trial, &bench, lesson)?;
        }

        // Both are timed afresh, so that the gain owes nothing to the luck that made one the winner.
        timing::rest();
        let rival =
            contenders.iter().filter(|pack| pack.plan().tag() == first.plan().tag()).cloned();
        let finalists =
            rival.chain([best]).unique_by(|pack| pack.plan().tag().clone()).collect_vec();
        let ranking = cudnn::rank(bench.handle(), &finalists, Sampling::Race)?;
        let (best, micros) = (bench.winner(&finalists, &ranking)?, ranking[0].micros);
        bench::choose(&bench, best.plan(), &[&leading[..], std::slice::from_ref(&best)].concat())?;
        sheet.section(|section| section.time_us = Some(micros));
        self.store(&best, lesson);

        result.first_time_us = sheet.row(first.plan(), |row| row.time_us);
        [result.first_kernels, result.kernels] =
            [first, &best].map(|pack| kernel_names::of(bench.rig.gpu(), &|| execute(pack)));
        let rate = Some(workload.work().rate(micros) * workload.share_of_last_graph());
        (result.tflops, result.gb_per_s) =
            if let Work::Flops(_) = workload.work() { (rate, None) } else { (None, rate) };
        let ceiling = |roof: Roofline| roof.tflops.min(roof.gb_per_s * result.flops_per_byte / 1e3);
        result.roofline_share =
            result.tflops.zip(result.roofline).map(|(tflops, roof)| tflops / ceiling(roof));
        for form in workload.forms().into_iter().filter(|_| self.args.advise) {
            share(result)?;
            match advise::measure(form, self.watch, self.args.tune, micros, &bench, lesson)? {
                Ok(advice) => result.advice.push(advice),
                Err(not_tried) => result.not_tried.push(not_tried),
            }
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
            let (lesson, graph) = (
                self.start(yardstick.clone(), flags, source)?,
                yardstick.graphs().swap_remove(0).build(self.target)?,
            );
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
