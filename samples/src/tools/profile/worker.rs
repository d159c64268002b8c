//! The process that touches cuDNN. It treats problems of every family alike.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use common::lesson::{Run, Stop, nvrtc, plan_cache_file};
use common::ops::problem::{AnyProblem, Work};
use common::report::plan_table;
use common::report::status::{Outcome, Status};
use common::run::flags::Flags;
use common::run::{BUSY_GPU, execute, kernel_names, no_plan, stop, timing};
use cudnn::{Handle, Heuristic, Plan, PlanCache, Sampling, Search, Target, VariantPack};
use itertools::Itertools;
use serde_json::json;
use tools::worker::{self, Watch};
use verify::Fill;

use crate::args::{Args, ReferenceOn};
use crate::case::{self, Case, Origin};
use crate::question::{Question, Turn};
use crate::result::{CaseResult, Roofline};
use crate::screen::{self, Execute, Screen};
use crate::{advise, tune};

/// The parent hears of a growing result at most this often.
const SHARE_EVERY: Duration = Duration::from_millis(100);

/// How long another process is given to leave the GPU.
const PATIENCE: Duration = Duration::from_secs(1);

/// The inputs of a problem with more elements would take too much memory while it waits.
const DRAWN_AHEAD: u64 = 1 << 25;

struct Worker<'a> {
    args: &'a Args,
    target: &'a Target,
    watch: &'a Watch,
    /// By the flags of their yardsticks.
    rooflines: &'a RefCell<HashMap<String, Option<Roofline>>>,
    has_waited: &'a Cell<bool>,
}

/// A problem with its plans built.
struct Prepared {
    run: Run,
    /// The plans that make the last graph's inputs, as a forward pass does, and that graph's own.
    plans: Result<[Vec<Plan>; 2]>,
    result: CaseResult,
}

/// In a worker, answers the parent and exits.
pub fn serve_if_worker(args: &Args) {
    let (rooflines, has_waited, mut ahead) = (&RefCell::default(), &Cell::new(false), None);
    worker::serve_if_worker(&args.flags, |question, target, watch| {
        let worker = Worker { args, target, watch, rooflines, has_waited };
        Ok(match question {
            Question::Room => {
                let gpu = target.handle().map(Handle::gpu).filter(|gpu| !gpu.info().exclusive);
                json!(gpu.map_or(Ok(0), |gpu| gpu.free_memory())?)
            }
            Question::Prepare(case) => {
                ahead = Some(worker.prepare(&case)?);
                json!(())
            }
            Question::Profile(turn) => json!(worker.profile(&turn, ahead.take())?),
        })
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

    /// All that may run while another worker has the GPU.
    fn prepare(&self, case: &Case) -> Result<Prepared> {
        let no_tf32 = self.args.flags.no_tf32 || case.origin.no_tf32;
        let run =
            self.start(case.task.problem()?, &Flags { no_tf32, ..self.args.flags.clone() })?;
        let mut result = CaseResult {
            status: Status::Unavailable,
            reason: Some("it was not finished".into()),
            ..CaseResult::new(case)?
        };
        let plans = self.plan(&run, &mut result);
        Ok(Prepared { run, plans, result })
    }

    fn plan(&self, run: &Run, result: &mut CaseResult) -> Result<[Vec<Plan>; 2]> {
        run.require_room_on_device()?;
        let mut graphs = run.problem.graphs();
        result.defects = case::defects_met(&graphs, &[self.target.cudnn().version()]);
        let graph = graphs.pop().context("the problem has no graph")?;
        let graph = run.filter().build_graph(&graph, self.target)?;
        if self.target.handle().is_none() {
            result.engines = graph.engines()?.iter().map(plan_table::engine_json).collect();
        }
        let plans = [run.plan_chain(&graphs)?, tune::listed_plans(&graph, run, self.watch)?];
        if run.gpu().is_some() && run.checker()?.computation.elements() <= DRAWN_AHEAD {
            run.checker()?.draw_ahead()?;
        }
        Ok(plans)
    }

    fn profile(
        &self,
        turn @ Turn { case, .. }: &Turn,
        ahead: Option<Prepared>,
    ) -> Result<CaseResult> {
        let result = self.finish(turn, ahead.map_or_else(|| self.prepare(case), Ok)?)?;
        if !case.origin.no_tf32 || self.args.flags.no_tf32 || result.status != Status::Skipped {
            return Ok(result);
        }
        // On recent GPUs every matmul of cuDNN's rounds f32 to TF32.
        let in_pytorch =
            Some("torch.set_float32_matmul_precision(\"high\"), which allows TF32".into());
        let origin =
            Origin { no_tf32: false, costs_precision: true, in_pytorch, ..case.origin.clone() };
        self.finish(turn, self.prepare(&Case { origin, ..case.clone() })?)
    }

    fn finish(
        &self,
        turn: &Turn,
        Prepared { run, plans, mut result }: Prepared,
    ) -> Result<CaseResult> {
        let outcome = plans.and_then(|plans| self.measure(turn, &run, plans, &mut result));
        if self.target.handle().is_some_and(|handle| handle.gpu().synchronize().is_err()) {
            let cause =
                run.sheet.finish().faults().pop().or(outcome.err().map(|error| error.to_string()));
            bail!("{}", cause.unwrap_or_default().replace('\n', " "));
        }
        (result.status, result.reason) = match outcome {
            Err(error) if stop::is_no_plan(&error) => {
                let (_, neighbours) = turn.case.task.read()?;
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

    fn measure(
        &self,
        Turn { case: Case { task, .. }, earlier, roofline }: &Turn,
        run: &Run,
        [leading, plans]: [Vec<Plan>; 2],
        result: &mut CaseResult,
    ) -> Result<()> {
        let (problem, sheet, Some(handle)) = (&*run.problem, &run.sheet, run.gpu()) else {
            return Ok(());
        };
        if !self.has_waited.get() {
            // A GPU that stays busy is waited for only once.
            self.has_waited.set(!handle.gpu().wait_until_alone(PATIENCE)?);
        }
        result.roofline = roofline.or_else(|| self.roofline(task.yardstick()?));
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
