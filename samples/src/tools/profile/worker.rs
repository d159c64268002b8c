//! The process that touches cuDNN. It treats problems of every family alike.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use common::lesson::{Run, Stop, nvrtc, plan_cache_file};
use common::ops::problem::{AnyProblem, Work};
use common::report::json::PlanRow;
use common::report::plan_table;
use common::report::status::{Outcome, Status};
use common::run::flags::Flags;
use common::run::{BUSY_GPU, execute, kernel_names, no_plan, stop, timing};
use cudnn::{Heuristic, PlanCache, Sampling, Search, Target, VariantPack};
use itertools::Itertools;
use tools::problems::Task;
use tools::worker::{self, Watch};
use verify::Fill;

use crate::args::{Args, ReferenceOn};
use crate::case::{self, Case, Origin};
use crate::result::{CaseResult, Roofline};
use crate::screen::{self, Execute, Screen};
use crate::{advise, tune};

/// The parent hears of a growing result at most this often.
const SHARE_EVERY: Duration = Duration::from_millis(100);

/// How long another process is given to leave the GPU.
const PATIENCE: Duration = Duration::from_secs(1);

struct Worker<'a> {
    args: &'a Args,
    target: &'a Target,
    watch: &'a Watch,
    /// By the flags of their yardsticks.
    rooflines: &'a RefCell<HashMap<String, Option<Roofline>>>,
    has_waited: &'a Cell<bool>,
}

/// In a worker, answers the parent and exits. A question is a problem, and what earlier workers found.
pub fn serve_if_worker(args: &Args) {
    let (rooflines, has_waited) = (&RefCell::default(), &Cell::new(false));
    worker::serve_if_worker(&args.flags, |(case, earlier): (Case, Vec<PlanRow>), target, watch| {
        Worker { args, target, watch, rooflines, has_waited }.profile(&case, &earlier)
    });
}

/// A result with the plans as they stand.
fn with_report(result: CaseResult, run: &Run) -> CaseResult {
    let report = run.sheet.finish();
    let (status, reason) = match report.diagnosis() {
        faults if faults.is_empty() => (result.status, result.reason),
        faults => (Status::Failed, Some(faults.join("\n"))),
    };
    let warnings =
        [report.warnings, run.checker().map(|checker| checker.cautions()).unwrap_or_default()]
            .concat();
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
    fn start(&self, problem: Arc<dyn AnyProblem>, flags: &Flags) -> Result<Run> {
        let mut run = Run::new("cudnn_profile", problem, flags, Some(self.target))?;
        // `choose_reference` decides that here.
        run.chooses_reference = false;
        Ok(run)
    }

    fn profile(&self, case: &Case, earlier: &[PlanRow]) -> Result<CaseResult> {
        let result = self.profile_as_given(case, earlier)?;
        if !case.origin.no_tf32 || self.args.flags.no_tf32 || result.status != Status::Skipped {
            return Ok(result);
        }
        // On recent GPUs every matmul of cuDNN's rounds f32 to TF32.
        let in_pytorch =
            Some("torch.set_float32_matmul_precision(\"high\"), which allows TF32".into());
        let origin =
            Origin { no_tf32: false, costs_precision: true, in_pytorch, ..case.origin.clone() };
        self.profile_as_given(&Case { origin, ..case.clone() }, earlier)
    }

    fn profile_as_given(&self, case: &Case, earlier: &[PlanRow]) -> Result<CaseResult> {
        let (problem, neighbours) = case.task.read()?;
        let no_tf32 = self.args.flags.no_tf32 || case.origin.no_tf32;
        let flags = &Flags { no_tf32, ..self.args.flags.clone() };
        let mut result = CaseResult {
            status: Status::Unavailable,
            reason: Some("it was not finished".into()),
            ..CaseResult::new(case)?
        };
        let run = self.start(problem, flags)?;
        let outcome = self.measure(&case.task, &run, earlier, &mut result);
        if self.target.handle().is_some_and(|handle| handle.gpu().synchronize().is_err()) {
            let cause =
                run.sheet.finish().faults().pop().or(outcome.err().map(|error| error.to_string()));
            bail!("{}", cause.unwrap_or_default().replace('\n', " "));
        }
        (result.status, result.reason) = match outcome {
            Err(error) if stop::is_no_plan(&error) => {
                let with_graphs =
                    neighbours.into_iter().map(|other| (other.clone(), other.graphs()));
                let nearest = no_plan::nearest(with_graphs, self.target, run.filter());
                (Status::Skipped, Some(format!("{error:#}\n{nearest}")))
            }
            Err(error) => (stop::classify(&error).0, Some(format!("{error:#}"))),
            Ok(()) if self.target.handle().is_some() => (Status::Passed, None),
            Ok(()) => (Status::Planned, None),
        };
        Ok(with_report(result, &run))
    }

    /// Profiles the problem's last graph. Any before it only make its inputs, as a forward pass does.
    fn measure(
        &self,
        task: &Task,
        run: &Run,
        earlier: &[PlanRow],
        result: &mut CaseResult,
    ) -> Result<()> {
        let (problem, sheet) = (&*run.problem, &run.sheet);
        run.require_room_on_device()?;
        let mut graphs = problem.graphs();
        result.defects = case::defects_met(&graphs, &[self.target.cudnn().version()]);
        let graph = graphs.pop().context("the problem has no graph")?;
        let graph = run.filter().build_graph(&graph, self.target)?;
        if self.target.handle().is_none() {
            result.engines = graph.engines()?.iter().map(plan_table::engine_json).collect();
        }
        let (leading, plans) = (run.plan_chain(&graphs)?, tune::listed_plans(&graph, run)?);
        if let Some(handle) = run.gpu().filter(|_| !self.has_waited.get()) {
            // A GPU that stays busy is waited for only once.
            self.has_waited.set(!handle.gpu().wait_until_alone(PATIENCE)?);
        }
        result.roofline = self.target.handle().and_then(|_| self.roofline(task.yardstick()?));
        let Some(handle) = run.gpu() else { return Ok(()) };

        result.reference = Some(self.choose_reference(run)?.to_string());
        // The packs are to share one workspace, so the largest is asked for first.
        run.bind_all(&[&leading[..], &plans].concat(), &[])?;
        let (leading, packs) = (run.bind_chain(&leading)?, run.bind_all(&plans, &[])?);

        let alone = |pack: &VariantPack| pack.execute(handle);
        let is_right = |pack: &VariantPack, execute_last: Execute| {
            let chain = [&leading[..], std::slice::from_ref(pack)].concat();
            let launch = || execute(&leading).and_then(|()| execute_last(pack));
            Ok(run.check_job(&chain, &run.rig()?.job(&chain, &launch)?)? == Some(true))
        };
        let shared = Cell::new(Instant::now());
        let share = |result: &CaseResult| {
            self.watch.share(with_report(result.clone(), run)).map(|()| shared.set(Instant::now()))
        };
        result.first = packs.first().map(|pack| pack.plan().tag().clone());
        let screen = Screen {
            run,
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

        let mut best = run.fastest(&contenders, Sampling::Race)?;
        if let Some(budget) = self.args.tune {
            share(result)?;
            let trial = tune::Trial { instead: &[], is_right: &|pack| is_right(pack, &alone) };
            (best, result.tuned_plans) = tune::search(self.watch, budget, best, &trial, run)?;
        }

        // Both are timed afresh, so that the gain owes nothing to the luck that made one the winner.
        timing::rest();
        let rival =
            contenders.iter().filter(|pack| pack.plan().tag() == first.plan().tag()).cloned();
        let finalists =
            rival.chain([best]).unique_by(|pack| pack.plan().tag().clone()).collect_vec();
        let ranking = cudnn::rank(handle, &finalists, Sampling::Race)?;
        let (best, micros) = (finalists[run.winner(&ranking)?].clone(), ranking[0].micros);
        run.choose(best.plan(), &[&leading[..], std::slice::from_ref(&best)].concat())?;
        sheet.section(|section| section.time_us = Some(micros));
        self.store(&best, run);

        result.first_time_us = sheet.row(first.plan(), |row| row.time_us);
        [result.first_kernels, result.kernels] =
            [first, &best].map(|pack| kernel_names::of(handle.gpu(), &|| alone(pack)));
        let rate = Some(problem.work().rate(micros) * problem.share_of_last_graph());
        (result.tflops, result.gb_per_s) =
            if let Work::Flops(_) = problem.work() { (rate, None) } else { (None, rate) };
        let ceiling = |roof: Roofline| roof.tflops.min(roof.gb_per_s * result.flops_per_byte / 1e3);
        result.roofline_share =
            result.tflops.zip(result.roofline).map(|(tflops, roof)| tflops / ceiling(roof));
        for form in task.forms().into_iter().filter(|_| self.args.advise) {
            share(result)?;
            match advise::measure(form, self.watch, self.args.tune, micros, run)? {
                Ok(advice) => result.advice.push(advice),
                Err(not_tried) => result.not_tried.push(not_tried),
            }
        }
        Ok(())
    }

    fn choose_reference(&self, run: &Run) -> Result<ReferenceOn> {
        let (computation, cudnn) = (&run.checker()?.computation, self.target.cudnn());
        let is_big =
            matches!(run.problem.work(), Work::Flops(2e9..)) || computation.bytes() > 4 << 20;
        let is_wanted = self
            .args
            .reference
            .map_or(is_big && cudnn.nvrtc().is_some(), |asked| asked == ReferenceOn::Device);
        let is_on_gpu = is_wanted && run.rig()?.evaluate_on_gpu(&nvrtc(cudnn)?)?;
        common::require!(
            is_on_gpu || self.args.reference != Some(ReferenceOn::Device),
            "there is no --reference device for {}",
            run.problem.flags()
        );
        Ok(if is_on_gpu { ReferenceOn::Device } else { ReferenceOn::Host })
    }

    fn store(&self, best: &VariantPack, run: &Run) {
        let file = self.args.cache.clone().or_else(plan_cache_file).filter(|_| !self.args.no_cache);
        // The last race may have been quiet, and an earlier one not.
        let file = file.filter(|_| !run.sheet.finish().warnings.iter().any(|it| it == BUSY_GPU));
        let stored =
            file.map(|file| PlanCache::at(file).store(best.plan(), Search::Tuned, run.filter()));
        if let Some(Err(error)) = stored {
            run.warn(error);
        }
    }

    /// The best rates that this GPU reaches on a large problem and a large copy.
    fn roofline(&self, yardstick: Arc<dyn AnyProblem>) -> Option<Roofline> {
        let measure = || -> Result<Roofline> {
            let flags =
                Flags { dump: None, load: None, fill: Fill::Normal, ..self.args.flags.clone() };
            let (run, graph) = (
                self.start(yardstick.clone(), &flags)?,
                yardstick.graphs().swap_remove(0).build(self.target)?,
            );
            let (configs, filter) = (
                graph.heuristics(&[Heuristic::A, Heuristic::Fallback])?,
                run.filter().clone().avoid_compiling(),
            );
            let plans = configs
                .iter()
                .filter_map(|config| filter.build(config).plan.ok())
                .take(8)
                .collect_vec();
            self.choose_reference(&run)?;
            let packs =
                run.check(run.bind_all(&plans, &[])?.into_iter().map(|pack| vec![pack]))?.concat();
            let (micros, gpu) =
                (run.time(&[run.fastest(&packs, Sampling::Race)?])?, run.rig()?.memory.gpu());
            let (from, to) = (gpu.alloc(256 << 20)?, gpu.alloc(256 << 20)?);
            let [copy] = timing::side_by_side(gpu, [&|| Ok(to.copy_from(&from)?)])?;
            Ok(Roofline {
                tflops: yardstick.work().rate(micros),
                gb_per_s: 2.0 * from.len() as f64 / copy.micros / 1e3,
            })
        };
        *self.rooflines.borrow_mut().entry(yardstick.flags()).or_insert_with(|| measure().ok())
    }
}
