//! The process that touches cuDNN. It tells its parent each plan before running it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use common::harness::report::{Environment, Outcome, Status};
use common::harness::stop::{self, Stop};
use common::harness::timing::{self, Timing};
use common::harness::{device, kernel_names, memory, plan_table};
use common::host::workload::Workload;
use common::{Bench, DType, Harness, Problem, output};
use cudnn::{Candidate, EngineConfig, Heuristic, PlanCache, Search, Target, VariantPack};
use itertools::Itertools;

use crate::input::Case;
use crate::result::{CaseResult, Event, Roofline, Suspect};
use crate::supervisor::Assignment;
use crate::{Args, ReferenceOn, advise, tune};

/// A plan that takes longer than this is timed by its one checked run.
const SLOW: Duration = Duration::from_millis(100);

pub struct Worker<'a> {
    pub args: &'a Args,
    target: Target,
    events: File,
    quarantined: RefCell<Vec<Suspect>>,
    rooflines: RefCell<HashMap<DType, Option<Roofline>>>,
}

/// Works through the assignment in `folder`. An error means that the context is lost.
pub fn work(args: &Args, folder: &Path) -> Result<()> {
    let Assignment { cases, quarantined } =
        serde_json::from_slice(&std::fs::read(folder.join("assignment.json"))?)?;
    let events = File::options().append(true).open(folder.join("events"))?;
    let opened = device::open(&args.flags.device, args.flags.cudnn.as_deref()).and_then(|place| {
        let how = "Run scripts/fetch_cudnn.sh, and name a GPU or a profile with --device. --list needs neither.";
        Ok(place.target.ok_or_else(|| device::finding::Finding::error("cudnn_missing", "profiling needs cuDNN, and the host has no plans", how))?)
    });
    let target = match opened {
        Ok(target) => target,
        Err(error) => {
            return tell(&events, &Event::Stopped(stop::classify(&error).0, format!("{error:#}")));
        }
    };
    tell(&events, &Event::Opened(Environment::of(Some(&target))))?;
    let worker = Worker {
        args,
        target,
        events,
        quarantined: quarantined.into(),
        rooflines: RefCell::default(),
    };
    for case in &cases {
        let result = output::silently(|| worker.profile(case))?;
        tell(&worker.events, &Event::Finished(result.into()))?;
        worker.quarantined.take();
    }
    Ok(())
}

fn tell(mut events: &File, event: &Event) -> Result<()> {
    Ok(events.write_all(format!("{}\n", serde_json::json!(event)).as_bytes())?)
}

impl Worker<'_> {
    fn profile(&self, case: &Case) -> Result<CaseResult> {
        let harness = Harness::new(
            "cudnn_profile",
            self.args.flags.clone(),
            Some(self.target.clone()),
            Arc::new(case.problem.clone()),
        )?;
        let mut result = CaseResult::new(case);
        let outcome = self.measure(&case.problem, &harness, &mut result);
        let report = harness.report();
        if self.target.handle().is_some_and(|handle| handle.gpu().synchronize().is_err()) {
            bail!(
                "{}",
                report
                    .faults()
                    .pop()
                    .or(outcome.err().map(|error| error.to_string()))
                    .unwrap_or_default()
                    .replace('\n', " ")
            );
        }
        (result.status, result.reason) = match outcome {
            _ if !report.faults().is_empty() => (Status::Failed, Some(report.faults().join("\n"))),
            Err(error) if stop::is_no_plan(&error) => {
                let nearest = case
                    .problem
                    .neighbours()
                    .into_iter()
                    .find(|other| self.has_plan(other, &harness));
                let way_out = nearest.map_or(String::new(), |other| {
                    format!(". The nearest problem with a plan is: {other}")
                });
                (Status::Skipped, Some(format!("{error:#}{way_out}")))
            }
            Err(error) => (stop::classify(&error).0, Some(format!("{error:#}"))),
            Ok(()) if self.target.handle().is_some() => (Status::Passed, None),
            Ok(()) => (Status::Planned, None),
        };
        Ok(CaseResult {
            section: report.main,
            comparisons: report.comparisons,
            warnings: report.warnings,
            ..result
        })
    }

    fn has_plan(&self, problem: &Problem, harness: &Harness) -> bool {
        let configs =
            problem.graph().build(&self.target).and_then(|graph| graph.heuristics(&Heuristic::ALL));
        configs.is_ok_and(|configs| !harness.filter().build_first(&configs).plans().is_empty())
    }

    fn measure(&self, problem: &Problem, harness: &Harness, result: &mut CaseResult) -> Result<()> {
        memory::require_on_device(problem, &self.target)?;
        let graph = problem.graph().build(&self.target)?;
        if self.target.handle().is_none() {
            result.engines = graph.engines()?.iter().map(plan_table::engine_json).collect();
        }
        let configs = graph.heuristics(&Heuristic::ALL)?;
        let plans = harness.record(&graph, harness.build_in_parallel(&configs))?;
        if self.target.handle().is_some() {
            result.roofline = self.roofline(problem.dtype);
        }

        harness.on_gpu(|gpu| {
            result.reference = Some(self.choose_reference(problem, gpu, harness)?.to_string());
            let (quick, slow) = self.check_all(gpu.bind_all(&plans)?, gpu, harness)?;
            let is_right = |plan: &&cudnn::Plan| {
                harness.update_row(plan, |row| row.outcome == Outcome::Passed)
            };
            let Some(first) = plans.iter().find(is_right) else {
                bail!(Stop::NoPlan("no plan could be executed".into()))
            };
            let (first, mut best) = (
                gpu.bind(first)?,
                gpu.race(if quick.is_empty() { slow.as_slice() } else { &quick })?,
            );
            if let Some(budget) = self.args.tune {
                (best, result.tuned_plans) =
                    tune::search(self, budget, best, |pack| gpu.check_pack(pack), gpu, harness)?;
            }

            timing::rest();
            let [first_time, best_time] =
                gpu.time_all(&[first.clone(), best.clone()], 2 * timing::CAREFUL)?[..]
            else {
                unreachable!()
            };
            let is_better =
                best.plan().tag() != first.plan().tag() && best_time.micros < first_time.micros;
            let (best, best_time) =
                if is_better { (best, best_time) } else { (first.clone(), first_time) };
            gpu.verify(&best, || best.execute(gpu.handle()))?;
            harness.update_row(best.plan(), |row| row.set_timing(best_time));
            harness.update_section(|section| section.time_us = Some(best_time.micros));
            self.store(&best, harness);

            (result.first, result.first_time_us) =
                (Some(first.plan().tag().clone()), Some(first_time.micros));
            [result.first_kernels, result.kernels] = [&first, &best]
                .map(|pack| kernel_names::of(gpu.device(), &|| pack.execute(gpu.handle())));
            let tflops = problem.work().rate(best_time.micros);
            result.tflops = Some(tflops);
            result.roofline_share = result
                .roofline
                .map(|roof| tflops / roof.tflops.min(roof.gb_per_s * result.flops_per_byte / 1e3));
            if self.args.advise {
                result.advice = advise::measure(self, problem, best_time.micros, gpu, harness)?;
            }
            Ok(())
        })?;
        Ok(())
    }

    fn choose_reference(
        &self,
        problem: &Problem,
        gpu: &Bench,
        harness: &Harness,
    ) -> Result<ReferenceOn> {
        let is_big = problem.flops() > 2e9 || problem.bytes() > 4 << 20;
        let is_possible = problem.layout.lanes() == 1 && harness.target().cudnn().nvrtc().is_some();
        let choice = self.args.reference.unwrap_or(if is_big && is_possible {
            ReferenceOn::Device
        } else {
            ReferenceOn::Host
        });
        if choice == ReferenceOn::Device {
            gpu.check_on_device(problem)?;
        }
        Ok(choice)
    }

    /// Runs `work` on behalf of a plan, unless it has killed a worker. The parent reports those.
    pub fn attempt<T>(
        &self,
        plan: &cudnn::Plan,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let suspect = Suspect { tag: plan.tag().clone(), graph: plan.graph().key().to_owned() };
        if self.quarantined.borrow().contains(&suspect) {
            return Ok(None);
        }
        tell(&self.events, &Event::Trying(Some(suspect)))?;
        let value = work()?;
        self.show_life()?;
        Ok(Some(value))
    }

    /// Tells the parent that no plan is running, and that the worker does not hang.
    pub fn show_life(&self) -> Result<()> {
        tell(&self.events, &Event::Trying(None))
    }

    /// Whether a plan of this engine has killed a worker. Its other knobs are likely to do so too.
    pub fn has_crashed(&self, graph: &cudnn::Graph, engine: &cudnn::Engine) -> bool {
        let known = self.quarantined.borrow();
        known.iter().any(|plan| plan.graph == graph.key() && plan.tag.engine == engine.index())
    }

    /// Whether so many tuned plans have crashed that the tuner should stop.
    pub fn is_crashing(&self) -> bool {
        self.quarantined.borrow().len() >= 6
    }

    /// The packs that are right and quick, and the fastest one that is right and slow.
    fn check_all(
        &self,
        packs: Vec<VariantPack>,
        gpu: &Bench,
        harness: &Harness,
    ) -> Result<(Vec<VariantPack>, Option<VariantPack>)> {
        let (mut quick, mut slow) = (Vec::new(), Vec::new());
        for pack in packs {
            let took = Cell::new(Duration::ZERO);
            let run = || {
                // The call itself may load a kernel, so only the wait after it is the plan's time.
                pack.execute(gpu.handle())?;
                let (result, wait) = output::timed(|| gpu.device().synchronize());
                took.set(wait);
                Ok(result?)
            };
            let verdict =
                self.attempt(pack.plan(), || gpu.try_packs(std::slice::from_ref(&pack), &run))?;
            match verdict.flatten().is_some_and(|verdict| verdict.passed()) {
                true if took.get() < SLOW => quick.push(pack),
                true => {
                    harness.update_row(pack.plan(), |row| {
                        row.time_us = Some(took.get().as_secs_f64() * 1e6)
                    });
                    slow.push((took.get(), pack));
                }
                false => {}
            }
        }
        Ok((quick, slow.into_iter().min_by_key(|(took, _)| *took).map(|(_, pack)| pack)))
    }

    fn store(&self, best: &VariantPack, harness: &Harness) {
        let file = self
            .args
            .cache
            .clone()
            .or_else(common::harness::plan_cache_file)
            .filter(|_| !self.args.no_cache);
        if let Some(Err(error)) =
            file.map(|file| PlanCache::at(file).store(best.plan(), Search::Tuned, harness.filter()))
        {
            harness.warn(error);
        }
    }

    /// The best rates that this GPU reaches on a large convolution of `dtype` and a large copy.
    fn roofline(&self, dtype: DType) -> Option<Roofline> {
        let measure = || -> Result<Option<Roofline>> {
            let problem = "--input 33,512,16,16 --filter 1024,512,3,3 --pad 1"
                .parse::<Problem>()?
                .with(|problem| problem.dtype = dtype)?;
            let flags = common::harness::flags::Flags {
                dump: None,
                load: None,
                fill: common::host::data::Fill::Normal,
                ..self.args.flags.clone()
            };
            let harness = Harness::new(
                "roofline",
                flags,
                Some(self.target.clone()),
                Arc::new(problem.clone()),
            )?;
            let configs = problem
                .graph()
                .build(&self.target)?
                .heuristics(&[Heuristic::A, Heuristic::Fallback])?;
            let precompiled = |config: &&EngineConfig| {
                dtype == DType::F8 || !config.notes().compiles_at_run_time()
            };
            let built =
                configs.iter().filter(precompiled).map(|config| harness.filter().build(config));
            let plans = built.filter_map(|Candidate { plan, .. }| plan.ok()).take(8).collect_vec();
            harness.on_gpu(|gpu| {
                self.choose_reference(&problem, gpu, &harness)?;
                let best = gpu.fastest(&plans)?;
                let micros = gpu.verify(&best, || best.execute(gpu.handle()))?;
                let [from, to] = [(); 2].map(|()| gpu.device().alloc(256 << 20));
                let (from, to) = (from?, to?);
                let Timing { micros: copy, .. } = timing::interleaved(
                    gpu.device(),
                    &[&|| Ok(to.copy_from(&from)?)],
                    timing::CAREFUL,
                )?[0];
                Ok(Roofline {
                    tflops: problem.work().rate(micros),
                    gb_per_s: 2.0 * from.len() as f64 / copy / 1e3,
                })
            })
        };
        *self.rooflines.borrow_mut().entry(dtype).or_insert_with(|| measure().ok().flatten())
    }
}
