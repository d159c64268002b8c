//! Measuring equivalent forms of a problem that cuDNN may run faster.
//!
//! Each is checked end to end: convert the operands, compute, convert the result back, and compare
//! with the original problem's reference.

use std::time::Duration;

use anyhow::{Result, ensure};
use check_kernels::Fold;
use common::lesson::{Run, Stop, nvrtc};
use common::report::status::Status;
use common::run::{execute, stop, timing};
use cudnn::{Sampling, VariantPack};
use gpu::Buffer;
use itertools::Itertools;
use tools::problems::Form;
use tools::worker::Watch;
use verify::{TensorDef, memory};

use crate::result::{Advice, NotTried};
use crate::screen::{Execute, Screen};
use crate::tune;

/// A form's plan that is this many times slower than the original can be no advice.
const USELESS: u32 = 5;

/// Measures a form against the original's best time. `tune` is the search's time for it.
pub fn measure(
    form: Form,
    watch: &Watch,
    tune: Option<Duration>,
    best_micros: f64,
    run: &Run,
) -> Result<Result<Advice, NotTried>> {
    let times = match form.obstacle.clone() {
        Some(reason) => Err(reason),
        None => run
            .beside(&form.name, form.problem.clone(), true, |other| {
                match time(watch, tune, &form, best_micros, other) {
                    // Having no plan, or no room for the converted tensors, is no fault.
                    Err(error) if stop::classify(&error).0 != Status::Failed => {
                        Ok(Err(format!("{error:#}").lines().map(str::trim).join(" ")))
                    }
                    times => times.map(Ok),
                }
            })?
            .unwrap_or(Err("it has no plan".into())),
    };
    Ok(match times {
        Err(reason) => Err(NotTried { form: form.name, reason }),
        Ok([time_us, with_conversion_us]) => Ok(Advice {
            flags: form.problem.flags(),
            form: form.name,
            time_us,
            with_conversion_us,
            gain: best_micros / time_us,
            gain_with_conversion: best_micros / with_conversion_us,
            in_pytorch: form.in_pytorch,
            converts_once: form.converts_once,
        }),
    })
}

/// The time of the form's best right plan, without and with the conversions.
fn time(
    watch: &Watch,
    tune: Option<Duration>,
    form: &Form,
    best_micros: f64,
    run: &Run,
) -> Result<[f64; 2]> {
    let (gpu, nvrtc) = (run.rig()?.memory.gpu(), nvrtc(run.device().cudnn())?);
    let (mut before, mut after, mut parts) =
        (Vec::new(), Vec::new(), vec![Vec::<(&str, Buffer)>::new(); form.parts as usize]);
    let computation = form.problem.computation()?;
    for TensorDef { name, storage, output, .. } in &computation.tensors {
        let (name, bytes, is_split) =
            (&**name, storage.spec.bytes(), form.split.contains(&&**name));
        let mut whole = run.rig()?.memory.buffer(name)?;
        if let Some((_, folding)) =
            form.conversions.iter().find(|(converted, _)| *converted == name)
        {
            let fold = Fold::compile(gpu, &nvrtc, folding)
                .map_err(|error| Stop::Skipped(error.to_string()))?;
            let original = std::mem::replace(
                &mut whole,
                memory::guarded(gpu, if is_split { bytes * form.parts } else { bytes })?,
            );
            if output.is_some() { &mut after } else { &mut before }.push((
                name,
                fold,
                original,
                whole.clone(),
            ));
        }
        for (index, part) in parts.iter_mut().enumerate() {
            let start = if is_split { index * bytes as usize } else { 0 };
            part.push((name, whole.slice(start..start + bytes as usize)?));
        }
    }
    let plans = tune::listed_plans(&form.graph.build(run.device())?, run, watch)?;

    // A plan is timed on the first part, and these are its packs for the others.
    let others = |pack: &VariantPack| {
        parts[1..]
            .iter()
            .map(|part| Ok(run.rig()?.memory.bind(pack.plan(), part)?))
            .collect::<Result<Vec<_>>>()
    };
    let alone = |pack: &VariantPack| execute(std::slice::from_ref(pack));
    let converting = |compute: &dyn Fn() -> cudnn::Result<()>| {
        before
            .iter()
            .try_for_each(|(_, fold, original, converted)| fold.fold(original, converted))?;
        compute()?;
        Ok(after
            .iter()
            .try_for_each(|(_, fold, original, converted)| fold.unfold(original, converted))?)
    };
    let is_right = |pack: &VariantPack, execute: Execute| {
        let (others, packs) = (others(pack)?, std::slice::from_ref(pack));
        let launch = || converting(&|| packs.iter().chain(&others).try_for_each(execute));
        let mut job = run.rig()?.job(packs, &launch)?;
        job.scratch.extend(after.iter().map(|(name, .., converted)| (*name, converted.clone())));
        Ok(run.check_job(packs, &job)? == Some(true))
    };
    let best = Some(Duration::from_secs_f64(best_micros / 1e6));
    let screen = Screen { run, watch, best, hopeless: USELESS, earlier: &[], is_right: &is_right };
    let right = screen.contenders(&run.bind_all(&plans, &parts[0])?, &|| Ok(()))?;
    ensure!(
        !right.is_empty(),
        Stop::NoPlan(format!(
            "none of its plans is right and within {USELESS} times the original's time"
        ))
    );
    let mut best = run.fastest(&right, Sampling::Race)?;
    // A tuned original would otherwise be compared with a form that had no such chance.
    if let Some(budget) = tune {
        let trial = tune::Trial { instead: &parts[0], is_right: &|pack| is_right(pack, &alone) };
        (best, _) = tune::search(watch, budget, best, &trial, run)?;
    }
    run.sheet.choose(best.plan());
    let packs = [vec![best.clone()], others(&best)?].concat();
    let compute = || execute(&packs);
    timing::rest();
    Ok(timing::side_by_side(gpu, [&compute, &|| converting(&compute)])?.map(|timing| timing.micros))
}
