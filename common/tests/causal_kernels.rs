//! Our causal kernels against the f64 references.

use std::collections::BTreeMap;

use causal_kernels::{
    B2bGradients, B2bInputs, Decoding, Direction, Foreign, Gradients, InputGradients, Inputs,
    Kernels, Machine, Schedule,
};
use common::lesson::{Activation, AnyProblem, DType, Layout};
use common::ops::causal::{BackToBack, Causal, Sequence};
use gpu::{Buffer, Gpu, Nvrtc};
use itertools::iproduct;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use verify::{Checker, Source, TensorDef, memory};

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];
const LAYOUTS: [Layout; 2] = [Layout::Nchw, Layout::Nhwc];

fn nvrtc() -> Nvrtc {
    let cudnn = cudnn::Cudnn::find().unwrap();
    Nvrtc::open(cudnn.nvrtc().unwrap()).unwrap()
}

fn open_gpu() -> Gpu {
    gpu::Driver::load().unwrap().open(0).unwrap()
}

#[derive(Debug, Clone, Copy)]
enum Problem {
    Plain(Causal),
    Block(BackToBack),
}

#[derive(Debug, Clone, Copy)]
struct Case {
    problem: Problem,
    deterministic: bool,
    as_on_sm75: bool,
    has_fast_memory: bool,
    /// The GPU gets so many copies of the batch, one after another.
    copies: u64,
}

type Buffers = BTreeMap<String, Buffer>;

impl Case {
    fn of(problem: Problem) -> Case {
        Case { problem, deterministic: false, as_on_sm75: false, has_fast_memory: false, copies: 1 }
    }

    fn random(seed: u64) -> Case {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut size = |most: u64| {
            let size = (most as f64 + 1.0).powf(random.random()) as u64;
            if random.random() { size } else { size.next_multiple_of(8) }
        };
        let (dim, seq_len, proj_width, wide) = (size(150), size(6000), size(32), size(256));
        let sequence = Sequence {
            batch: random.random_range(1..=3),
            dim,
            seq_len,
            dtype: *TYPES.choose(random).unwrap(),
        };
        let width = *[random.random_range(1..=8), random.random_range(9..=256), wide]
            .choose(random)
            .unwrap();
        let problem = match LAYOUTS.get(seed as usize % 3) {
            Some(&layout) => {
                let activation =
                    if random.random_bool(0.7) { Activation::Swish } else { Activation::Identity };
                Problem::Plain(Causal { sequence, width, layout, activation })
            }
            None => Problem::Block(BackToBack { sequence, proj_width, mixer_width: width }),
        };
        Case {
            deterministic: random.random(),
            as_on_sm75: random.random_bool(0.2),
            has_fast_memory: random.random(),
            ..Case::of(problem)
        }
    }

    fn kernels<P>(&self, gpu: &Gpu, nvrtc: &Nvrtc, problem: P) -> Kernels<P> {
        let mut machine = Machine { has_fast_memory: self.has_fast_memory, ..Machine::of(gpu) };
        if self.as_on_sm75 {
            (machine.arch, machine.shared_bytes) = (75, 64 << 10);
        }
        Kernels::new(gpu, nvrtc, problem).deterministic(self.deterministic).as_on(machine)
    }

    /// Both directions, as one call.
    fn passes(
        &self,
        gpu: &Gpu,
        nvrtc: &Nvrtc,
        buffers: &Buffers,
    ) -> Box<dyn Fn(Gradients) -> gpu::Result<()>> {
        let [x, y, dy, dx] = ["x", "y", "dy", "dx"].map(|name| buffers[name].clone());
        match self.problem {
            Problem::Plain(mut causal) => {
                causal.sequence.batch *= self.copies;
                let kernels = self.kernels(gpu, nvrtc, causal.conv1d());
                let [w, b, dw, db] = ["w", "b", "dw", "db"].map(|name| buffers[name].clone());
                let (inputs, to) = (Inputs { x, w, b }, InputGradients { dx, dw, db });
                Box::new(move |gradients| {
                    kernels.forward(&inputs, &y)?;
                    kernels.backward(&inputs, &dy, &to, gradients)
                })
            }
            Problem::Block(mut block) => {
                block.sequence.batch *= self.copies;
                let kernels = self.kernels(gpu, nvrtc, block.b2b());
                let [w_proj, w_mixer, skip, y_gated, dw_proj, dw_mixer, dskip] =
                    ["w_proj", "w_mixer", "skip", "y_gated", "dw_proj", "dw_mixer", "dskip"]
                        .map(|name| buffers[name].clone());
                let inputs = B2bInputs { x, w_proj, w_mixer, skip };
                let to = B2bGradients { dx, dw_proj, dw_mixer, dskip };
                Box::new(move |gradients| {
                    kernels.forward(&inputs, &y, &y_gated)?;
                    kernels.backward(&inputs, [&y, &dy], &to, gradients)
                })
            }
        }
    }

    fn checker(&self) -> Checker {
        let computation = match self.problem {
            Problem::Plain(causal) => causal.computation(),
            Problem::Block(block) => block.computation(),
        };
        Checker::new(computation.unwrap(), Source { seed: 3, ..Source::default() })
    }

    /// The sequences that result from each change of one input's element to a value.
    fn results_with(
        &self,
        nvrtc: &Nvrtc,
        changes: &[(&str, usize, f64)],
    ) -> Vec<BTreeMap<String, Vec<f64>>> {
        let (checker, gpu) = (self.checker(), open_gpu());
        let tensors = &checker.computation.tensors;
        let alloc = |it: &TensorDef| {
            (it.name.clone(), gpu.alloc(it.storage.spec.bytes() as usize).unwrap())
        };
        let buffers: Buffers = tensors.iter().map(alloc).collect();
        let passes = self.passes(&gpu, nvrtc, &buffers);
        let run = |&(changed, at, value): &(&str, usize, f64)| {
            for TensorDef { name, storage, .. } in tensors {
                let Some(values) = checker.given().unwrap().inputs.get(name) else { continue };
                let mut values = values.to_vec();
                if name == changed {
                    values[at] = value;
                }
                buffers[name].write(&storage.pack(&values.into())).unwrap();
            }
            passes(Gradients::Overwrite).unwrap();
            let read = |it: &TensorDef| {
                (it.name.clone(), it.storage.unpack(buffers[&it.name].read().unwrap()).to_vec())
            };
            tensors
                .iter()
                .filter(|it| ["y", "y_gated", "dx"].contains(&&*it.name))
                .map(read)
                .collect()
        };
        changes.iter().map(run).collect()
    }

    fn check(&self, nvrtc: &Nvrtc) {
        let checker = self.checker();
        let mut tensors = checker.computation.tensors.clone();
        if let Problem::Plain(causal) = self.problem {
            let strides = causal.weight_strides(causal.weight_order());
            for tensor in tensors.iter_mut().filter(|tensor| ["w", "dw"].contains(&&*tensor.name)) {
                tensor.storage.spec = tensor.storage.spec.clone().with_strides(&strides);
            }
        }
        let is_sequence =
            |tensor: &TensorDef| ["x", "y", "y_gated", "dy", "dx"].contains(&&*tensor.name);
        let copies_in = |tensor: &TensorDef, buffer: &Buffer| {
            let bytes = tensor.storage.spec.bytes() as usize;
            (0..buffer.len())
                .step_by(bytes)
                .map(|at| buffer.slice(at..at + bytes).unwrap())
                .collect::<Vec<_>>()
        };

        let (gpu, mut buffers) = (open_gpu(), Buffers::new());
        for tensor in &tensors {
            let bytes =
                tensor.storage.spec.bytes() * if is_sequence(tensor) { self.copies } else { 1 };
            // An input has no guard bands, so that compute-sanitizer sees a read past its end.
            let buffer = if tensor.output.is_some() {
                memory::guarded(&gpu, bytes)
            } else {
                gpu.alloc(bytes as usize)
            }
            .unwrap();
            memory::poison(&buffer, memory::POISON).unwrap();
            if let Some(values) = checker.given().unwrap().inputs.get(&tensor.name) {
                let copies = copies_in(tensor, &buffer);
                copies[0].write(&tensor.storage.pack(values)).unwrap();
                copies[1..].iter().for_each(|copy| copy.copy_from(&copies[0]).unwrap());
            }
            buffers.insert(tensor.name.clone(), buffer);
        }
        let passes = self.passes(&gpu, nvrtc, &buffers);
        let outputs = || tensors.iter().filter(|tensor| tensor.output.is_some());
        let run = |gradients, runs_summed: u64| {
            passes(gradients)
                .and_then(|()| gpu.synchronize())
                .unwrap_or_else(|error| panic!("{self:?}: {error}"));
            let judge = |tensor: &TensorDef| {
                let (name, buffer) = (&*tensor.name, &buffers[&tensor.name]);
                // Reading gigabytes is slow. The last copies are those past 2³¹.
                let copies = copies_in(tensor, buffer).into_iter().rev().enumerate();
                let mut copies = copies
                    .filter(|(index, _)| index % 32 < 3)
                    .map(|(_, copy)| copy.read().unwrap());
                let bytes = copies.next().unwrap();
                assert!(copies.all(|copy| copy == bytes), "{self:?}: the copies of {name} differ");
                let count = if is_sequence(tensor) { 1 } else { self.copies * runs_summed };
                let values: Vec<f64> = tensor
                    .storage
                    .unpack(bytes.clone())
                    .iter()
                    .map(|sum| sum / count as f64)
                    .collect();
                let verdict = checker.judge_values(name, values).unwrap();
                assert!(verdict.passed() && verdict.imprecision.is_none(), "{self:?}: {verdict}");
                assert_eq!(memory::damage_around(name, buffer).unwrap(), None, "{self:?}");
                bytes
            };
            outputs().map(judge).collect::<Vec<_>>()
        };
        let first = run(Gradients::Overwrite, 1);
        if self.deterministic {
            assert!(
                run(Gradients::Overwrite, 1) == first,
                "{self:?}: the bits differ between runs"
            );
        }
        if self.copies == 1 {
            run(Gradients::Accumulate, 2);
        }
    }
}

fn check_all(cases: impl IntoIterator<Item = Case>) {
    let nvrtc = nvrtc();
    // The global pool's threads would send a failure's message to whichever test started them.
    let (cases, pool): (Vec<_>, _) =
        (cases.into_iter().collect(), rayon::ThreadPoolBuilder::new().build().unwrap());
    pool.install(|| cases.par_iter().with_max_len(1).for_each(|case| case.check(&nvrtc)));
}

/// A problem for each family of kernels, in each of its layouts.
fn families(sequence: Sequence) -> impl Iterator<Item = Problem> {
    let plain = iproduct!([4, 33], LAYOUTS).map(move |(width, layout)| {
        Problem::Plain(Causal { sequence, width, layout, activation: Activation::Swish })
    });
    plain.chain([Problem::Block(BackToBack { sequence, proj_width: 3, mixer_width: 33 })])
}

#[test]
#[ignore = "needs cuDNN"]
fn every_family_compiles_for_every_generation() {
    let nvrtc = nvrtc();
    let sequences = [(DType::F32, 64), (DType::F16, 63), (DType::Bf16, 64)]
        .map(|(dtype, size)| Sequence { batch: 2, dim: size, seq_len: 1000 + size, dtype });
    let problems = sequences.into_iter().flat_map(families);
    let all: Vec<_> = iproduct!(
        [75, 80, 90],
        [Direction::Forward, Direction::Backward],
        problems.collect::<Vec<_>>()
    )
    .collect();
    all.par_iter().for_each(|&(arch, direction, problem)| {
        let machine = Machine {
            arch,
            sm_count: 40,
            has_fast_memory: arch == 80,
            shared_bytes: if arch == 90 { 227 << 10 } else { 64 << 10 },
        };
        let schedule = match problem {
            Problem::Plain(causal) => Schedule::conv1d(&causal.conv1d(), direction, machine),
            Problem::Block(block) => Schedule::b2b(&block.b2b(), direction, machine),
        };
        let cubin = nvrtc
            .compile(schedule.unwrap().source(), arch)
            .unwrap_or_else(|error| panic!("{problem:?}: {error}"));
        assert!(cubin.starts_with(b"\x7fELF"));
        if let (Problem::Plain(causal @ Causal { width: 4, .. }), 75) = (problem, arch) {
            let (mut conv, is_nwh) = (causal.conv1d(), causal.layout == Layout::Nhwc);
            let slice = is_nwh.then_some([1 << 20, 2 * conv.sizes.dim, 8]);
            let foreign = Foreign { f32_weights: true, slice, is_numbered: is_nwh };
            nvrtc
                .compile(
                    Schedule::foreign(&conv, foreign, direction, machine).unwrap().source(),
                    arch,
                )
                .unwrap();
            conv.sizes.seq_len = 1;
            let decoding = Decoding {
                conv,
                x_strides: [64, 1, 1],
                states: [2, 3],
                state_strides: if is_nwh { [192, 1, 64] } else { [192, 3, 1] },
                f32_weights: direction == Direction::Forward,
                has_rings: false,
                is_aligned: true,
            };
            nvrtc.compile(&decoding.source(machine).unwrap(), arch).unwrap();
        }
    });
}

#[test]
#[ignore = "needs cuDNN"]
fn a_cubin_is_cached_by_options_and_architecture_and_a_cut_one_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let nvrtc = nvrtc().with_cache(folder.path());
    let compile = |value: u32, arch| {
        let text = "extern \"C\" __global__ void set(int* to) { *to = VALUE; }".to_owned();
        nvrtc
            .compile(&gpu::Source { text, options: vec![format!("-DVALUE={value}")] }, arch)
            .unwrap()
    };
    let entries = || std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let first = compile(1, 90);
    assert!(compile(2, 90) != first && compile(1, 80) != first && compile(1, 90) == first);
    assert_eq!(entries().count(), 3);
    entries()
        .for_each(|entry| std::fs::write(&entry, &std::fs::read(&entry).unwrap()[..100]).unwrap());
    assert_eq!(compile(1, 90), first);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_300_random_cases_agree_with_f64() {
    check_all((0..300).map(Case::random));
}

/// Small enough to run under compute-sanitizer.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_every_family_passes_on_even_and_odd_sizes() {
    let sequences = [
        (DType::Bf16, 40, 2000),
        (DType::F16, 35, 1701),
        (DType::F32, 5, 1699),
        (DType::Bf16, 3, 3),
    ]
    .map(|(dtype, dim, seq_len)| Sequence { batch: 2, dim, seq_len, dtype });
    let problems = sequences.into_iter().flat_map(families).zip([true, false].into_iter().cycle());
    check_all(problems.map(|(problem, deterministic)| Case { deterministic, ..Case::of(problem) }));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_nan_or_an_infinity_changes_only_what_its_window_holds() {
    const LEN: usize = 1301;
    let sequences = iproduct!(TYPES, [5, 8]).map(|(dtype, dim)| Sequence {
        batch: 2,
        dim,
        seq_len: LEN as u64,
        dtype,
    });
    let (nvrtc, problems) = (nvrtc(), Vec::from_iter(sequences.flat_map(families)));
    problems.par_iter().for_each(|&problem| {
        let (reach, rows_of_x) = match problem {
            Problem::Plain(causal) => (causal.width as usize - 1, 1),
            Problem::Block(block) => ((block.proj_width + block.mixer_width) as usize - 2, 3),
        };
        let plants = iproduct!(["x", "dy"], [0, 509, 640, LEN - 1], [f64::NAN, f64::INFINITY]);
        let row = |name| if name == "x" { 5 * rows_of_x - 1 } else { 4 };
        let planted = plants.map(|(name, time, value)| (name, row(name) * LEN + time, value));
        let changes = Vec::from_iter([("", 0, 0.0)].into_iter().chain(planted));
        let results = Case::of(problem).results_with(&nvrtc, &changes);
        for (&(changed, at, _), outputs) in changes.iter().zip(&results).skip(1) {
            for (name, values) in outputs {
                let (time, clean) = (at % LEN, &results[0][name]);
                let window = match (changed, name == "dx") {
                    ("x", false) => time..time + reach + 1,
                    ("x", true) => time.saturating_sub(reach)..time + reach + 1,
                    (_, true) => time.saturating_sub(reach)..time + 1,
                    (_, false) => 0..0,
                };
                let rows = if name == "dx" { rows_of_x } else { 1 };
                let is_inside =
                    |index: usize| index / LEN / rows == 4 && window.contains(&(index % LEN));
                // A tile that is summed again adds in another order.
                let peak = clean.iter().fold(0.0, |peak, value| value.abs().max(peak));
                let is_kept = |index: usize| (values[index] - clean[index]).abs() <= peak / 64.0;
                let stray = (0..values.len()).find(|&index| !is_kept(index) && !is_inside(index));
                assert_eq!(stray, None, "{name} of {problem:?}, with {changed}[{at}]");
                assert_eq!(
                    values.iter().all(|value| value.is_finite()),
                    window.is_empty(),
                    "{name} of {problem:?}"
                );
            }
        }
    });
}

/// With many short rows one block walks through several, and must carry nothing from one to the next.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_rows_that_one_block_walks_stay_apart() {
    let sequences = [(DType::Bf16, 32, 520), (DType::F16, 9, 1101), (DType::F32, 8, 30)]
        .map(|(dtype, dim, seq_len)| Sequence { batch: 150, dim, seq_len, dtype });
    let wide = Sequence { batch: 5, dim: 1056, seq_len: 1500, dtype: DType::Bf16 };
    check_all(sequences.into_iter().chain([wide]).flat_map(families).map(Case::of));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_widest_filters_and_70_001_channels_pass() {
    let many = families(Sequence { batch: 1, dim: 70_001, seq_len: 19, dtype: DType::Bf16 });
    let widest = TYPES
        .into_iter()
        .flat_map(|dtype| families(Sequence { batch: 1, dim: 48, seq_len: 2400, dtype }).skip(2));
    let widest = widest.map(|problem| match problem {
        Problem::Plain(causal) => Problem::Plain(Causal { width: 256, ..causal }),
        Problem::Block(block) => {
            Problem::Block(BackToBack { proj_width: 32, mixer_width: 256, ..block })
        }
    });
    let between = iproduct!([9, 16, 64, 65, 128, 129, 200], LAYOUTS).map(|(width, layout)| {
        let sequence = Sequence { batch: 3, dim: 72, seq_len: 2100 + width, dtype: DType::Bf16 };
        Problem::Plain(Causal { sequence, width, layout, activation: Activation::Swish })
    });
    check_all(many.chain(widest).chain(between).map(Case::of));
}

#[test]
#[ignore = "needs a GPU with 24 GiB"]
fn on_gpu_large_tensors_past_2_to_the_31_elements_pass() {
    let (nvrtc, sequence) =
        (nvrtc(), Sequence { batch: 1, dim: 520, seq_len: 8191, dtype: DType::Bf16 });
    for problem in families(sequence) {
        let in_x = 520 * 8191 * if matches!(problem, Problem::Block(_)) { 3 } else { 1 };
        Case { copies: (1 << 31) / in_x + 2, ..Case::of(problem) }.check(&nvrtc);
    }
}
