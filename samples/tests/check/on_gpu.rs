//! The check and its kernels, against real device memory.

use std::rc::Rc;
use std::sync::Arc;

use check_kernels::{Folding, Kernels};
use common::device::open::open;
use common::numbers::float::F16;
use common::ops::conv::Problem;
use common::ops::family::Family;
use common::run::execute;
use cudnn::{Heuristic, Plan, PlanFilter, Target, VariantPack};
use gpu::Nvrtc;
use itertools::Itertools;
use rayon::prelude::*;
use verify::{Checker, Computation, Fill, Job, Rig, Source, Tensors};

use crate::{checker, examples, parsed, right};

pub fn target(device: &str) -> Target {
    open(&device.parse().unwrap(), None).unwrap().target.unwrap()
}

pub fn nvrtc(target: &Target) -> Nvrtc {
    Nvrtc::open(target.cudnn().nvrtc().unwrap()).unwrap()
}

fn rig(target: &Target, flags: &str, fill: Fill) -> Rig {
    let checker = Checker::new(parsed::<Problem>(flags), Source { seed: 1, fill, load: None });
    Rig::new(target.handle().unwrap(), Rc::new(checker)).unwrap()
}

fn plan(target: &Target, flags: &str) -> Plan {
    let graph = Problem::parse(flags).unwrap().graph().build(target).unwrap();
    PlanFilter::new().build_first(&graph.heuristics(&[Heuristic::A]).unwrap()).plans().remove(0)
}

fn pack(target: &Target, rig: &Rig, flags: &str) -> VariantPack {
    rig.memory.bind(&plan(target, flags), &[]).unwrap()
}

fn fault(rig: &Rig, pack: &VariantPack, run: &dyn Fn() -> cudnn::Result<()>) -> String {
    rig.check(&rig.job(std::slice::from_ref(pack), run).unwrap()).unwrap().fault.unwrap_or_default()
}

/// The right results for the inputs that are on the GPU now.
fn right_results(rig: &Rig) -> Tensors {
    let computation = &rig.checker.computation;
    let inputs = computation.tensors.iter().filter(|tensor| tensor.input.is_some());
    let inputs = inputs.map(|tensor| (tensor.name.clone(), rig.memory.read(&tensor.name).unwrap()));
    right(computation, &inputs.collect())
}

#[test]
#[ignore = "needs cuDNN"]
fn the_checking_kernels_compile_for_the_oldest_gpu() {
    let nvrtc = nvrtc(&target("h100"));
    let (original, folded, fold, shift) = ([1, 3, 8, 8], [1, 16, 4, 4], [2, 2], [0, 0]);
    let fold = Folding { element_bytes: 2, original, channels_last: true, folded, fold, shift };
    let of_reference = verify::kernel_sources().map(|(_, source)| source);
    for source in of_reference.chain([Kernels::source(), fold.source().unwrap()]) {
        assert!(nvrtc.compile(&source, 75).unwrap().starts_with(b"\x7fELF"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_one_call_checks_a_plan_of_any_size() {
    let target = target("0");
    for flags in
        ["--input 2,8,9,9 --filter 8,8,3,3", "--input 64,256,28,28 --filter 256,256,3,3 --pad 1"]
    {
        let verdict = verify::check(&[plan(&target, flags)]).unwrap();
        assert!(verdict.passed() && (1e-4..4e-4).contains(&verdict.rel_error), "{verdict:?}");
    }
    let wrong = "--op wgrad --input 1,8,32,32 --filter 8,8,1,1 --stride 9 --dtype f16";
    let filter = PlanFilter::new().allow_defects();
    let graph = filter.build_graph(&Problem::parse(wrong).unwrap().graph(), &target).unwrap();
    let mut configs = graph.heuristics(&Heuristic::ALL).unwrap();
    configs.retain(|config| {
        cudnn::defects::matching(&graph, config.tag()).is_some_and(|found| found.is_seen)
    });
    for plan in filter.build_first(&configs).plans() {
        assert!(!verify::check(&[plan]).unwrap().passed());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_checker_catches_each_kind_of_fault() {
    let (target, flags) = (target("0"), "--input 16,32,32,32 --filter 64,32,3,3 --pad 1");
    for on_device in [false, true] {
        let rig = rig(&target, flags, Fill::Normal);
        if on_device {
            assert!(rig.evaluate_on_gpu(&nvrtc(&target)).unwrap());
        }
        let (right, y) = (pack(&target, &rig, flags), rig.memory.buffer("y").unwrap());
        let after = |damage: &dyn Fn() -> gpu::Result<()>| {
            fault(&rig, &right, &|| {
                execute(std::slice::from_ref(&right)).and_then(|()| Ok(damage()?))
            })
        };
        let set = |value: F16| y.slice(130..132)?.write(&value.0.to_le_bytes());
        assert_eq!(after(&|| Ok(())), "");
        let located = after(&|| set(F16::from_f64(9.0)));
        assert!(located.starts_with("1 of 1048576 elements of y are wrong\n  y[0,1,0,1] is 9.0"));
        assert!(after(&|| set(F16::NAN)).contains("y[0,1,0,1] is NaN"));
        assert!(after(&|| y.margins(1)[1].fill(0)).contains("past the end of y"));
        let overrun = after(&|| right.workspace().margins(1)[1].fill(0));
        assert!(overrun.contains("past the end of the workspace"));
        assert!(fault(&rig, &right, &|| Ok(())).starts_with("1048576 of 1048576"));

        let flipped = pack(&target, &rig, &format!("{flags} --mode convolution"));
        assert!(
            fault(&rig, &flipped, &|| execute(std::slice::from_ref(&flipped)))
                .contains("are wrong")
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_unwritten_int8_element_fails_even_where_poison_is_the_right_value() {
    let rig = rig(&target("0"), "--input 1,16,8,8 --filter 16,16,3,3 --dtype i8", Fill::Integers);
    let (y, storage) = (rig.memory.buffer("y").unwrap(), rig.memory.storage("y").unwrap());
    let right = storage.pack(&right_results(&rig)["y"]);
    let skipped = right.iter().position(|&byte| byte == 0xff).unwrap();
    let write = |range: std::ops::Range<usize>| y.slice(range.clone())?.write(&right[range]);
    let run = || Ok(write(0..skipped).and_then(|()| write(skipped + 1..right.len()))?);
    assert!(rig.check(&Job::new(&["y"], &run)).unwrap().fault.unwrap().starts_with("1 of"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_gpu_evaluates_each_example_as_the_host_does() {
    let shapes = [
        "--input 3,6,11,9 --filter 4,3,3,2 --pad 2,1 --post-pad 0,2 --stride 2,3 --dilation 2,1 --mode convolution",
        "--input 2,4,5,6,7 --filter 4,1,2,3,2 --pad 1",
    ];
    let odd = itertools::iproduct!(shapes, ["fprop", "dgrad", "wgrad"])
        .map(|(shape, op)| Arc::new(parsed::<Problem>(&format!("{shape} --op {op}"))));
    let all =
        examples::all().into_iter().chain(odd).filter(|example| example.suits_gpu()).collect_vec();
    let folder = tempfile::tempdir().unwrap();
    let disagreements = |share: &[Arc<Computation>]| {
        let target = target("0");
        let nvrtc = nvrtc(&target).with_cache(folder.path());
        let disagreement = |computation: &Arc<Computation>| {
            let rig =
                Rig::new(target.handle().unwrap(), checker(computation.clone()).into()).unwrap();
            let run = || {
                right_results(&rig)
                    .iter()
                    .try_for_each(|(name, values)| rig.memory.write(name, values))
            };
            let job = Job::new(&computation.outputs().collect_vec(), &run);
            let on_host = rig.check(&job).unwrap();
            assert!(rig.evaluate_on_gpu(&nvrtc).unwrap());
            let on_gpu = rig.check(&job);
            let agrees = on_gpu.as_ref().is_ok_and(|on_gpu| {
                on_gpu.passed()
                    && (on_gpu.rel_error - on_host.rel_error).abs()
                        < 1e-9 + 1e-6 * on_host.rel_error
            });
            (!agrees)
                .then(|| format!("{}: {on_gpu:?} against {on_host:?}", computation.hints.label))
        };
        share.iter().filter_map(disagreement).collect_vec()
    };
    let found: Vec<_> = all.par_chunks(32).flat_map_iter(disagreements).collect();
    assert!(all.len() > 100 && found.is_empty(), "of {}:\n{}", all.len(), found.join("\n"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_float_to_half_agrees_with_the_emulation_bit_for_bit() {
    let target = target("0");
    let gpu = target.handle().unwrap().gpu();
    let around_ties = (0..=u16::MAX).flat_map(|bits| {
        let (value, next) = (F16(bits).to_f64() as f32, F16(bits.wrapping_add(1)).to_f64() as f32);
        let tie = if next.is_infinite() { 65520f32.copysign(next) } else { (value + next) / 2.0 };
        [value, tie.next_down(), tie, tie.next_up()]
    });
    let floats: Vec<f32> =
        around_ties.chain((0..=u32::MAX).step_by(1021).map(f32::from_bits)).collect();
    let uploaded = gpu
        .upload(&floats.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
        .unwrap();
    let halves = Kernels::compile(gpu, &nvrtc(&target))
        .unwrap()
        .float_to_half(&uploaded)
        .unwrap()
        .read()
        .unwrap();
    assert_eq!(halves.len(), 2 * floats.len());
    for (float, half) in floats.iter().zip(halves.as_chunks().0) {
        assert_eq!(u16::from_le_bytes(*half), F16::from_f64((*float).into()).0, "{float:e}");
    }
}
