//! The convolutions that the smoke test and the hunt run.

use std::sync::Arc;

use common::catalogue::Least;
use common::ops::conv::Problem;
use common::ops::family::Family;
use common::ops::problem::AnyProblem;
use itertools::iproduct;

use super::conv_forms;
use super::dice::Dice;
use super::drawn::{Case, Drawn, Form, Purpose};

/// Each of an H100's SMs gets a dozen tiles. With three each, two cards differed by 21%.
const LOAD: &str = "--input 128,64,28,28 --filter 256,64,3,3 --pad 1";
const SOAK: &str = "--input 32,1024,28,28 --filter 512,1024,3,3 --pad 1";

/// Shapes that once gave a wrong result, a crash or a very slow plan, by their public bug report.
const REPORTED: [(&str, &str); 7] = [
    ("xla-49123", "--input 1,4,3,3 --filter 4,2,1,1 --dtype i8 --layout nhwc"),
    (
        "dreamerv3-19",
        "--op wgrad --input 1280,3,64,64 --filter 48,3,4,4 --pad 1 --stride 2 --dtype f16 --layout nhwc",
    ),
    (
        "pytorch-40275",
        "--input 1,8,5,7,13 --filter 8,8,3,1,1 --pad 1,0,0 --dtype f16 --layout nchw",
    ),
    (
        "onnxruntime-26274",
        "--input 1,32,416,416 --filter 64,32,3,3 --pad 1 --post-pad 0 --stride 2 --dtype f32 --layout nchw",
    ),
    ("equinox-1166", "--op wgrad --input 512,2,502 --filter 1,2,10 --dtype f32 --layout nchw"),
    (
        "pytorch-41382",
        "--op dgrad --input 1,32,80000 --filter 64,32,4 --pad 1 --stride 2 --dtype f32 --layout nchw",
    ),
    (
        "pytorch-34977",
        "--op wgrad --input 100,2048,14,14 --filter 2048,64,3,3 --pad 1 --stride 2 --dtype f16 --layout nhwc",
    ),
];

impl Drawn for Problem {
    fn cases() -> Vec<Case> {
        let any = Least::ANY;
        let types = [("f64", any), ("f32", any), ("f16", any), ("bf16", any.on_arch(80))];
        let floats = iproduct!(["fprop", "dgrad", "wgrad"], types, ["nchw", "nhwc"]);
        let int8 = ["nhwc", "nchw4", "nchw32"].map(|layout| ("fprop", ("i8", any), layout));
        let fp8 = ("fprop", ("f8", Least::COMPILING.on_arch(89)), "nhwc");
        let sweeps = floats.chain(int8).chain([fp8]).map(|(op, (dtype, least), layout)| {
            let flags = format!("--op {op} --dtype {dtype} --layout {layout}");
            Case::new(&format!("sweep-{op}-{dtype}-{layout}"), &flags, Purpose::Sweep, least)
        });
        // cuDNN may refuse these outright, which is how it fixed some of them.
        let reported = REPORTED.map(|(report, flags)| {
            Case::new(&format!("reported-{report}"), flags, Purpose::Sweep, None)
        });
        let (load, soak) = (
            Case::new("load", LOAD, Purpose::Load, any),
            Case::new("soak", SOAK, Purpose::Soak, any),
        );
        [load].into_iter().chain(sweeps).chain(reported).chain([soak]).collect()
    }

    fn random(dice: &mut Dice) -> String {
        let (axes, groups) =
            (dice.pick(&[1, 2, 2, 2, 2, 3]), dice.pick(&[1, 1, 1, 1, 1, 2, 3, 4, 16, 33]));
        let is_depthwise = groups > 1 && dice.one_in(2);
        let [c, k] = [(); 2].map(|()| if is_depthwise { 1 } else { dice.size(160 / groups) });
        let (batch, image) =
            (dice.size(17), dice.list(axes, |dice| dice.size([300, 40, 12][axes as usize - 1])));
        let taps = match dice.one_in(2) {
            true => dice.list(axes, |dice| dice.pick(&[1, 1, 2, 3, 3, 4, 5, 7, 10])),
            false => vec![dice.pick(&["1", "3", "3", "5"]); axes as usize].join(","),
        };
        let each = |dice: &mut Dice, flag: &str, values: &[u64]| {
            let count = dice.pick(&[1, axes]);
            format!("{flag} {}", dice.list(count, |dice| dice.pick(values)))
        };
        let formats = ["f64 --layout nchw", "f8", "i8", "i8 --layout nchw4", "i8 --layout nchw32"];
        let format = match dice.one_in(10) {
            true => dice.pick(&formats).to_owned(),
            false => format!(
                "{} --layout {} --op {}",
                dice.pick(&["f32", "f16", "bf16"]),
                dice.pick(&["nchw", "nhwc"]),
                dice.pick(&["fprop", "dgrad", "wgrad"])
            ),
        };
        [
            format!(
                "--input {batch},{},{image} --filter {},{c},{taps} --dtype {format}",
                c * groups,
                k * groups
            ),
            each(dice, "--pad", &[0, 0, 1, 1, 2, 3, 6]),
            dice.maybe(4, |dice| each(dice, "--post-pad", &[0, 1, 2])),
            dice.maybe(3, |dice| each(dice, "--stride", &[1, 2, 2, 2, 3, 4, 9])),
            dice.maybe(6, |dice| each(dice, "--dilation", &[1, 2, 2, 3, 8])),
            dice.maybe(10, |_| "--mode convolution".into()),
        ]
        .join(" ")
    }

    fn forms(&self) -> Vec<Form> {
        conv_forms::forms(self)
    }

    fn yardstick(&self) -> Option<Arc<dyn AnyProblem>> {
        let flags =
            format!("--input 33,512,16,16 --filter 1024,512,3,3 --pad 1 --dtype {}", self.dtype);
        Some(Arc::new(Problem::parse(&flags).ok()?))
    }
}
