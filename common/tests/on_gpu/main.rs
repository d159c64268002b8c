//! The checker and the checking kernels, against real device memory.

mod fold;

use std::rc::Rc;
use std::sync::Arc;

use check_kernels::{Element, Folding, Kernels};
use common::check::checker::{Checker, Source};
use common::check::inputs::Fill;
use common::check::rig::{Job, Rig};
use common::device::open::open;
use common::numbers::float::{F16, HALF};
use common::ops::conv::Problem;
use common::ops::family::Family;
use common::ops::registry::family;
use common::ops::workload::Precision;
use cudnn::{Heuristic, PlanFilter, Target, VariantPack};
use gpu::Nvrtc;

fn target(device: &str) -> Target {
    open(&device.parse().unwrap(), None).unwrap().target.unwrap()
}

fn nvrtc(target: &Target) -> Nvrtc {
    Nvrtc::open(target.cudnn().nvrtc().unwrap()).unwrap()
}

fn rig(target: &Target, flags: &str, fill: Fill) -> Rig {
    let source = Source { seed: 1, fill, load: None };
    let checker = Checker::new(Arc::new(Problem::parse(flags).unwrap()), source);
    Rig::new(target.handle().unwrap(), Rc::new(checker)).unwrap()
}

fn pack(target: &Target, rig: &Rig, flags: &str) -> VariantPack {
    let graph = Problem::parse(flags).unwrap().graph().build(target).unwrap();
    let configs = graph.heuristics(&[Heuristic::A]).unwrap();
    rig.bind(&PlanFilter::new().build_first(&configs).plans()[0], &[]).unwrap()
}

fn fault(rig: &Rig, pack: &VariantPack, run: &dyn Fn() -> cudnn::Result<()>) -> String {
    rig.check(&rig.job(std::slice::from_ref(pack), run).unwrap()).unwrap().fault.unwrap_or_default()
}

/// The right result for the inputs that are on the GPU now.
fn right_result(rig: &Rig, [a, b, result]: [&'static str; 3]) -> Vec<f64> {
    let inputs = rig.read_all(&[a, b]).unwrap();
    rig.checker.workload.compute(&inputs, Precision::Reference).remove(result).unwrap()
}

#[test]
#[ignore = "needs cuDNN"]
fn the_checking_kernels_compile_for_the_oldest_gpu() {
    let nvrtc = nvrtc(&target("h100"));
    let (original, folded) = ([1, 3, 8, 8], [1, 16, 4, 4]);
    let fold = Folding {
        element: Element::F16,
        original,
        channels_last: true,
        folded,
        fold: [2, 2],
        shift: [0, 0],
    };
    for source in [Kernels::source(), fold.source().unwrap()] {
        assert!(nvrtc.compile(&source, 75).unwrap().starts_with(b"\x7fELF"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_checker_catches_each_kind_of_fault() {
    let (target, flags) = (target("0"), "--input 16,32,32,32 --filter 64,32,3,3 --pad 1");
    for on_device in [false, true] {
        let rig = rig(&target, flags, Fill::Normal);
        if on_device {
            rig.use_device_reference(&nvrtc(&target)).unwrap();
        }
        let (right, y) = (pack(&target, &rig, flags), rig.buffer("y").unwrap());
        let after = |damage: &dyn Fn() -> gpu::Result<()>| {
            fault(&rig, &right, &|| right.execute(&rig.handle).and_then(|()| Ok(damage()?)))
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
        assert!(fault(&rig, &flipped, &|| flipped.execute(&rig.handle)).contains("are wrong"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_unwritten_int8_element_fails_even_where_poison_is_the_right_value() {
    let rig = rig(&target("0"), "--input 1,16,8,8 --filter 16,16,3,3 --dtype i8", Fill::Integers);
    let (y, storage) = (rig.buffer("y").unwrap(), &rig.checker.tensor("y").unwrap().storage);
    let right = storage.pack(&right_result(&rig, ["x", "w", "y"]));
    let skipped = right.iter().position(|&byte| byte == 0xff).unwrap();
    let write = |range: std::ops::Range<usize>| y.slice(range.clone())?.write(&right[range]);
    let run = || Ok(write(0..skipped).and_then(|()| write(skipped + 1..right.len()))?);
    assert!(rig.check(&Job::new(&["y"], &run)).unwrap().fault.unwrap().starts_with("1 of"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_device_reference_agrees_with_the_hosts() {
    let shapes = [
        "--input 3,6,11,9 --filter 4,3,3,2 --pad 2,1 --post-pad 0,2 --stride 2,3 --dilation 2,1 --mode convolution",
        "--input 2,5,40 --filter 7,5,4 --pad 1 --stride 2",
        "--input 2,4,5,6,7 --filter 4,1,2,3,2 --pad 1",
    ];
    let formats = ["f64 --layout nchw", "f32", "f16 --layout nchw", "bf16", "f8", "i8"];
    let target = target("0");
    for (shape, format, op) in itertools::iproduct!(shapes, formats, ["fprop", "dgrad", "wgrad"]) {
        let flags = format!("{shape} --dtype {format} --op {op}");
        let rig = rig(&target, &flags, if op == "dgrad" { Fill::Integers } else { Fill::Normal });
        let names = Problem::parse(&flags).unwrap().op.tensors();
        let run = || {
            rig.write(names[2], &right_result(&rig, names)).unwrap();
            Ok(())
        };
        let on_host = rig.check(&Job::new(&names[2..], &run)).unwrap();
        rig.use_device_reference(&nvrtc(&target)).unwrap();
        let on_device = rig.check(&Job::new(&names[2..], &run)).unwrap();
        assert!(on_device.passed(), "{flags}: {on_device}");
        assert!((on_device.rel_error - on_host.rel_error).abs() < 1e-14, "{flags}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_device_references_of_matmul_and_attention_agree_with_the_hosts() {
    let target = target("0");
    for (name, flags) in [
        ("matmul", "--batch 2 --m 33 --n 20 --k 47 --transpose a --dtype f32"),
        ("matmul", "--m 9 --n 24 --k 32 --dtype bf16 --weights i8 --epilogue bias-gelu"),
        (
            "attention",
            "--op backward --heads 4 --kv-heads 2 --seq-len 37 --kv-len 50 --head-dim 40 --mask bottom-right --window 9",
        ),
        (
            "attention",
            "--op backward --seq-len 40 --kv-len 9 --head-dim 256 --window 5 --layout bhsd --dtype f16",
        ),
    ] {
        let workload = (family(name).unwrap().parse)(flags).unwrap().0;
        let checker =
            Checker::new(workload.clone(), Source { seed: 1, fill: Fill::Normal, load: None });
        let rig = Rig::new(target.handle().unwrap(), Rc::new(checker)).unwrap();
        let (outputs, inputs): (Vec<_>, Vec<_>) =
            rig.checker.tensors.iter().partition(|tensor| tensor.output.is_some());
        let [outputs, inputs] =
            [outputs, inputs].map(|all| all.iter().map(|tensor| tensor.name).collect::<Vec<_>>());
        let run = || {
            let right = workload.compute(&rig.read_all(&inputs).unwrap(), Precision::Reference);
            outputs.iter().for_each(|name| rig.write(name, &right[name]).unwrap());
            Ok(())
        };
        let on_host = rig.check(&Job::new(&outputs, &run)).unwrap();
        rig.use_device_reference(&nvrtc(&target)).unwrap();
        let on_device = rig.check(&Job::new(&outputs, &run)).unwrap();
        assert!(
            on_device.passed() && (on_device.rel_error - on_host.rel_error).abs() < 1e-12,
            "{flags}: {on_device}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_float_to_half_agrees_with_the_emulation_bit_for_bit() {
    let target = target("0");
    let gpu = target.handle().unwrap().gpu();
    let around_ties = (0..=u16::MAX).flat_map(|bits| {
        let (value, next) = (HALF.decode(bits) as f32, HALF.decode(bits.wrapping_add(1)) as f32);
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
        assert_eq!(u16::from_le_bytes(*half), HALF.encode((*float).into()), "{float:e}");
    }
}
