//! The checker and the checking kernels, against real device memory.

use std::sync::Arc;

use check_kernels::{Element, Folding, Kernels};
use clap::{Args, Command, FromArgMatches};
use common::harness::bench::Job;
use common::harness::device::{self, Device};
use common::harness::flags::Flags;
use common::host::float::{F16, HALF};
use common::{Bench, Harness, Problem};
use cudnn::VariantPack;

fn harness(problem: &Problem, flags: &str) -> Harness {
    let words = format!("test {flags}");
    let matches =
        Flags::augment_args(Command::new("test")).get_matches_from(words.split_whitespace());
    let target = device::open(&Device::Gpu(0), None).unwrap().target;
    Harness::new(
        "test",
        Flags::from_arg_matches(&matches).unwrap(),
        target,
        Arc::new(problem.clone()),
    )
    .unwrap()
}

/// Plans `planned`, and lets `test` run it against the reference for `expected`.
fn with_pack(
    expected: &Problem,
    planned: &Problem,
    flags: &str,
    test: impl Fn(&Bench, &VariantPack),
) {
    let harness = harness(expected, flags);
    let plan = harness.first_plan(&planned.graph().build(harness.target()).unwrap()).unwrap();
    let run = |gpu: &Bench| gpu.bind(&plan).map(|pack| test(gpu, &pack));
    harness.on_gpu(run).unwrap().unwrap();
}

fn fault(gpu: &Bench, pack: &VariantPack, run: &dyn Fn() -> cudnn::Result<()>) -> String {
    gpu.check(&gpu.job(std::slice::from_ref(pack), run).unwrap()).unwrap().fault.unwrap_or_default()
}

#[test]
#[ignore = "needs cuDNN"]
fn the_checking_kernels_compile_for_the_oldest_gpu() {
    let target = device::open(&Device::Profile(0), None).unwrap().target.unwrap();
    let nvrtc = gpu::Nvrtc::open(target.cudnn().nvrtc().unwrap()).unwrap();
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
    let problem: Problem = "--input 16,32,32,32 --filter 64,32,3,3 --pad 1".parse().unwrap();
    for on_device in [false, true] {
        with_pack(&problem, &problem, "", |gpu, pack| {
            if on_device {
                gpu.check_on_device(&problem).unwrap();
            }
            let y = gpu.buffer("y").unwrap();
            let after = |damage: &dyn Fn() -> gpu::Result<()>| {
                fault(gpu, pack, &|| pack.execute(gpu.handle()).and_then(|()| Ok(damage()?)))
            };
            let set = |value: F16| y.slice(130..132)?.write(&value.0.to_le_bytes());
            assert_eq!(after(&|| Ok(())), "");
            assert!(
                after(&|| set(F16::from_f64(9.0)))
                    .starts_with("1 of 1048576 elements of y are wrong\n  y[0,1,0,1] is 9.0")
            );
            assert!(after(&|| set(F16::NAN)).contains("y[0,1,0,1] is NaN"));
            assert!(after(&|| y.margins(1)[1].fill(0)).contains("past the end of y"));
            assert!(
                after(&|| pack.workspace().margins(1)[1].fill(0))
                    .contains("past the end of the workspace")
            );
            assert!(fault(gpu, pack, &|| Ok(())).starts_with("1048576 of 1048576"));
        });
    }
    let flipped = problem.with(|problem| problem.mode = "convolution".parse().unwrap()).unwrap();
    with_pack(&flipped, &problem, "", |gpu, pack| {
        assert!(fault(gpu, pack, &|| pack.execute(gpu.handle())).contains("are wrong"))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_unwritten_int8_element_fails_even_where_poison_is_the_right_value() {
    let problem: Problem = "--input 1,16,8,8 --filter 16,16,3,3 --dtype i8".parse().unwrap();
    harness(&problem, "--fill integers")
        .on_gpu(|gpu| {
            let (y, right) =
                (gpu.buffer("y")?, problem.storage("y").pack(gpu.reference().expected("y")));
            let skipped = right.iter().position(|&byte| byte == 0xff).unwrap();
            let write =
                |range: std::ops::Range<usize>| y.slice(range.clone())?.write(&right[range]);
            let run = || Ok(write(0..skipped).and_then(|()| write(skipped + 1..right.len()))?);
            assert!(gpu.check(&Job::new(&["y"], &run))?.fault.unwrap().starts_with("1 of"));
            Ok(())
        })
        .unwrap();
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
    for (shape, format, op) in itertools::iproduct!(shapes, formats, ["fprop", "dgrad", "wgrad"]) {
        let problem: Problem = format!("{shape} --dtype {format} --op {op}").parse().unwrap();
        let result = problem.op.tensors()[2];
        let compare = |gpu: &Bench| {
            let run = || {
                gpu.write(result, gpu.reference().expected(result)).unwrap();
                Ok(())
            };
            let on_host = gpu.check(&Job::new(&[result], &run))?;
            gpu.check_on_device(&problem)?;
            let on_device = gpu.check(&Job::new(&[result], &run))?;
            assert!(on_device.passed(), "{problem}: {on_device}");
            assert!((on_device.rel_error - on_host.rel_error).abs() < 1e-14, "{problem}");
            Ok(())
        };
        harness(&problem, if op == "dgrad" { "--fill integers" } else { "" })
            .on_gpu(compare)
            .unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_float_to_half_agrees_with_the_emulation_bit_for_bit() {
    let harness = harness(&"--input 1,1,1 --filter 1,1,1".parse().unwrap(), "");
    let gpu = harness.target().handle().unwrap().gpu();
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
    let halves = Kernels::compile(gpu, &harness.nvrtc().unwrap())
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
