//! Equivalent forms of a problem that cuDNN may run faster.
//!
//! Each is checked end to end: convert the operands, convolve, convert the result back, and compare
//! with the original problem's reference.

use anyhow::Result;
use check_kernels::{Fold, Folding};
use common::harness::bench::Job;
use common::harness::device_reference::element;
use common::harness::stop::Stop;
use common::harness::timing;
use common::host::problem::Mode;
use common::{Bench, Harness, Layout, Problem};
use cudnn::{Graph, Heuristic};
use itertools::Itertools;

use crate::result::Advice;
use crate::tune;
use crate::worker::Worker;

struct Form {
    name: String,
    problem: Problem,
    /// The pixels along H and W that become channels of x and w.
    fold: [u64; 2],
}

fn forms(original: &Problem) -> Vec<Form> {
    let Ok(last) = original.with(|problem| problem.layout = Layout::Nhwc) else {
        return Vec::new();
    };
    let form = |name: String, problem: Result<Problem, _>| {
        Some(Form { name, problem: problem.ok()?, fold: [1, 1] })
    };
    let mut forms = vec![form("channels last".into(), Ok::<_, common::Invalid>(last.clone()))];
    if original.groups == 1 {
        // Tensor cores load 16 bytes of channels at a time. For a few channels, half of that is enough.
        let lanes = 16 / original.dtype.bytes() as u64;
        let padded = |multiple: u64| {
            last.with(|problem| {
                problem.input[1] = problem.input[1].next_multiple_of(multiple);
                (problem.filter[0], problem.filter[1]) =
                    (problem.filter[0].next_multiple_of(lanes), problem.input[1]);
            })
        };
        let few = original.input[1] <= 4;
        for multiple in [lanes]
            .into_iter()
            .chain(few.then_some(4))
            .chain((original.input[1] > 128).then_some(64))
        {
            forms.push(form(
                format!("channels padded to a multiple of {multiple}"),
                padded(multiple),
            ));
        }
        forms.push(padded(4).ok().filter(|_| few).and_then(|padded| folded(&padded)));
    }
    forms
        .into_iter()
        .flatten()
        .filter(|form| form.problem != *original)
        .unique_by(|form| form.problem.to_string())
        .collect()
}

/// A strided convolution as a dense one on an image whose stride×stride blocks are channels.
fn folded(problem: &Problem) -> Option<Form> {
    let fold: [u64; 2] = problem.stride.clone().try_into().ok()?;
    let is_plain = problem.mode == Mode::Correlation && problem.dilation == [1, 1];
    let problem = problem.with(|dense| {
        dense.input[1] *= fold[0] * fold[1];
        dense.filter[1] = dense.input[1];
        for axis in 2..4 {
            dense.filter[axis] = problem.filter[axis].div_ceil(fold[axis - 2]);
            // The padding is written into the folded image.
            dense.input[axis] = problem.output[axis] + dense.filter[axis] - 1;
        }
        (dense.pad, dense.post_pad, dense.stride) = (vec![0], vec![0], vec![1]);
    });
    (is_plain && fold != [1, 1]).then_some(Form {
        name: format!("{}×{} pixels folded into channels", fold[0], fold[1]),
        problem: problem.ok()?,
        fold,
    })
}

impl Form {
    /// How one tensor is converted, or `None` if it stays as it is.
    fn folding(&self, original: &Problem, name: &str) -> Option<Folding> {
        let (from, to) = (original.storage(name), self.problem.storage(name));
        let four = |dims: &[u64]| {
            [dims[0], dims[1], dims[2..dims.len() - 1].iter().product(), dims[dims.len() - 1]]
        };
        let is_folded = name != "y" && self.fold != [1, 1];
        (from != to).then(|| Folding {
            element: element(original.dtype),
            original: four(&from.dims),
            channels_last: original.layout == Layout::Nhwc,
            folded: four(&to.dims),
            fold: if is_folded { self.fold } else { [1, 1] },
            shift: if is_folded && name == "x" {
                [original.pad[0], original.pad[1]]
            } else {
                [0, 0]
            },
        })
    }
}

/// Measures each form against the original's best time.
pub fn measure(
    worker: &Worker,
    original: &Problem,
    best_micros: f64,
    gpu: &Bench,
    harness: &Harness,
) -> Result<Vec<Advice>> {
    let mut advice = Vec::new();
    for form in forms(original).into_iter().filter(|_| original.layout.lanes() == 1) {
        let times = harness.compare_with(&form.name, form.problem.clone(), |other| {
            run(worker, &form, original, &gpu.for_section(other), other)
        })?;
        advice.extend(times.map(|[time_us, with_conversion_us]| Advice {
            flags: form.problem.to_string(),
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
    worker: &Worker,
    form: &Form,
    original: &Problem,
    gpu: &Bench,
    harness: &Harness,
) -> Result<[f64; 2]> {
    let (problem, names, nvrtc) = (&form.problem, original.op.tensors(), harness.nvrtc()?);
    let mut conversions = Vec::new();
    let mut tensors = names.map(|name| (name.to_owned(), problem.storage(name).spec()));
    for (name, (new_name, spec)) in names.iter().zip(&mut tensors) {
        if let Some(folding) = form.folding(original, name) {
            *new_name = format!("{name} with {}", form.name);
            let fold = Fold::compile(gpu.device(), &nvrtc, &folding)
                .map_err(|error| Stop::Skipped(error.to_string()))?;
            conversions.push((
                *name == names[2],
                fold,
                gpu.buffer(name)?,
                gpu.buffer_or_new(new_name, spec.bytes())?,
            ));
        }
    }
    let graph = Graph::function(&tensors[2].0, [&tensors[0], &tensors[1]], |graph, operands| {
        problem.convolve(graph, operands)
    })
    .build(harness.target())?;
    let plans =
        harness.record(&graph, harness.build_in_parallel(&graph.heuristics(&Heuristic::ALL)?))?;

    let whole = |pack: &cudnn::VariantPack| {
        conversions
            .iter()
            .filter(|(is_result, ..)| !is_result)
            .try_for_each(|(_, fold, from, to)| fold.fold(from, to))?;
        pack.execute(gpu.handle())?;
        Ok(conversions
            .iter()
            .filter(|(is_result, ..)| *is_result)
            .try_for_each(|(_, fold, from, to)| fold.unfold(from, to))?)
    };
    let is_right = |pack: &cudnn::VariantPack| {
        let (run, packs) = (|| whole(pack), std::slice::from_ref(pack));
        let job = Job { outputs: vec![names[2]], ..gpu.job(packs, &run)? };
        Ok(gpu.try_job(packs, &job)?.is_some_and(|verdict| verdict.passed()))
    };
    let mut right = Vec::new();
    for pack in gpu.bind_all(&plans)? {
        if worker.attempt(pack.plan(), || is_right(&pack))? == Some(true) {
            right.push(pack);
        }
    }
    anyhow::ensure!(!right.is_empty(), Stop::NoPlan("no plan could be executed".into()));
    let mut best = gpu.race(&right)?;
    // A tuned original would otherwise be compared with a form that had no such chance.
    if let Some(budget) = worker.args.tune {
        (best, _) = tune::search(worker, budget, best, is_right, gpu, harness)?;
    }
    harness.choose(best.plan());
    timing::rest();
    let times = timing::interleaved(
        gpu.device(),
        &[&|| best.execute(gpu.handle()), &|| whole(&best)],
        timing::CAREFUL,
    )?;
    Ok([times[0].micros, times[1].micros])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stem_is_padded_and_folded_and_a_tidy_layer_is_left_alone() {
        let of = |flags: &str| {
            forms(&flags.parse().unwrap())
                .iter()
                .map(|form| (form.problem.input.clone(), form.problem.filter.clone()))
                .collect_vec()
        };
        let stem = of("--input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2");
        assert_eq!(stem.iter().map(|(input, _)| input[1]).collect_vec(), [8, 4, 16]);
        assert_eq!(stem[2], (vec![32, 16, 115, 115], vec![64, 16, 4, 4]));
        assert_eq!(of("--input 8,64,9,9 --filter 64,64,3,3"), []);
        assert_eq!(of("--input 8,64,9,9 --filter 64,64,3,3 --layout nchw").len(), 1);
    }
}
