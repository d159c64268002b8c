//! Measuring equivalent forms of a problem that cuDNN may run faster.
//!
//! Each is checked end to end: convert the operands, compute, convert the result back, and compare
//! with the original problem's reference.

use std::time::Duration;

use anyhow::{Result, ensure};
use check_kernels::Fold;
use common::check::{memory, timing};
use common::lesson::{Bench, Lesson, Stop, nvrtc};
use common::ops::workload::Form;
use common::run::{bench, lesson};
use cudnn::VariantPack;

use crate::result::Advice;
use crate::tune;
use crate::watch::Watch;

/// Measures each form against the original's best time. `tune` is the search's time for each.
pub fn measure(
    watch: &Watch,
    tune: Option<Duration>,
    best_micros: f64,
    bench: &Bench,
    lesson: &Lesson,
) -> Result<Vec<Advice>> {
    let mut advice = Vec::new();
    for form in lesson.checker.workload.forms() {
        let times = lesson::beside(lesson, &form.name, form.workload.clone(), |other| {
            let same_memory =
                Bench { rig: bench.rig.clone(), sheet: other.sheet.clone(), dump: None };
            run(watch, tune, &form, &same_memory, other)
        })?;
        advice.extend(times.map(|[time_us, with_conversion_us]| Advice {
            flags: form.workload.flags(),
            form: form.name,
            time_us,
            with_conversion_us,
            gain: best_micros / time_us,
            gain_with_conversion: best_micros / with_conversion_us,
        }));
    }
    Ok(advice)
}

/// The time of the form's best right plan, without and with the conversions.
fn run(
    watch: &Watch,
    tune: Option<Duration>,
    form: &Form,
    bench: &Bench,
    lesson: &Lesson,
) -> Result<[f64; 2]> {
    let (gpu, nvrtc) = (bench.rig.gpu(), nvrtc(lesson.target().cudnn())?);
    let (mut instead, mut before, mut after) = (Vec::new(), Vec::new(), Vec::new());
    for &(name, ref folding) in &form.conversions {
        let fold = Fold::compile(gpu, &nvrtc, folding)
            .map_err(|error| Stop::Skipped(error.to_string()))?;
        let tensor = lesson.checker.tensor(name)?;
        let converted = memory::guarded(gpu, tensor.storage.bytes())?;
        let side = if tensor.output.is_some() { &mut after } else { &mut before };
        side.push((name, fold, bench.buffer(name)?, converted.clone()));
        instead.push((name, converted));
    }
    let plans = tune::listed_plans(&form.workload.graphs()[0].build(lesson.target())?, lesson)?;

    let whole = |pack: &VariantPack| {
        before
            .iter()
            .try_for_each(|(_, fold, original, converted)| fold.fold(original, converted))?;
        pack.execute(bench.handle())?;
        Ok(after
            .iter()
            .try_for_each(|(_, fold, original, converted)| fold.unfold(original, converted))?)
    };
    let is_right = |pack: &VariantPack| {
        let (run, packs) = (|| whole(pack), std::slice::from_ref(pack));
        let mut job = bench.rig.job(packs, &run)?;
        job.scratch.extend(after.iter().map(|(name, .., converted)| (*name, converted.clone())));
        Ok(bench::check_job(bench, packs, &job)? == Some(true))
    };
    let mut right = Vec::new();
    for pack in bench::bind_all(bench, &plans, &instead)? {
        if watch.attempt(&bench.sheet, pack.plan(), || is_right(&pack))? == Some(true) {
            right.push(pack);
        }
    }
    ensure!(!right.is_empty(), Stop::NoPlan("no plan could be executed".into()));
    let mut best = tune::race(&right, bench)?;
    // A tuned original would otherwise be compared with a form that had no such chance.
    if let Some(budget) = tune {
        let trial = tune::Trial { instead: &instead, is_right: &is_right };
        (best, _) = tune::search(watch, budget, best, &trial, bench, lesson)?;
    }
    bench.sheet.choose(best.plan());
    timing::rest();
    let times = timing::side_by_side(gpu, [&|| best.execute(bench.handle()), &|| whole(&best)])?;
    Ok(times.map(|timing| timing.micros))
}
