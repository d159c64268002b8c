//! The computations that the check is tested on: every operation in every type, and random problems.

use std::sync::{Arc, LazyLock};

use common::ops::attention::{Attend, Block, Paged};
use common::ops::causal::{BackToBack, Causal, Streamed};
use common::ops::conv::{Network, Problem};
use common::ops::family::Family;
use common::ops::matmul::{Epilogue, Matmul};
use common::ops::norm::Normalisation;
use common::ops::pooling::Pooled;
use common::ops::problem::AnyProblem;
use cudnn::Pointwise::{self, *};
use cudnn::{DataType, Graph, GraphBuilder, Layout, Reduction, Tensor, TensorSpec};
use itertools::{Itertools, iproduct};
use tools::problems::{Dice, FAMILIES};
use verify::{Computation, Hints, Precision, Shortcuts, Trial};

use crate::{checker, paged_attention, parsed, training_step, transformer_block};

const FLOATS: [&str; 3] = ["f32", "f16", "bf16"];
const RANDOM_PER_FAMILY: usize = 20;

pub fn all() -> Vec<Arc<Computation>> {
    static ALL: LazyLock<Vec<Arc<Computation>>> = LazyLock::new(|| {
        [convolutions(), families(), operations(), random()]
            .concat()
            .into_iter()
            .map(Arc::new)
            .collect()
    });
    ALL.clone()
}

/// A lesson's own graphs, with its problem's hints.
pub fn described(graphs: &[GraphBuilder], problem: &impl AnyProblem) -> Computation {
    let label = format!("{} of {}", graphs[0].tag(), problem.flags());
    Computation::new(graphs, Hints { label, ..problem.hints() }).unwrap()
}

pub fn training(flags: &str) -> Option<Computation> {
    let network = Network::new(Problem::parse(flags).ok()?).ok()?;
    Some(described(&training_step::describe(&network), &network))
}

/// A convolution's y, after more steps.
pub fn fused(
    problem: &Problem,
    steps: impl Fn(&mut GraphBuilder, Tensor) -> Tensor,
) -> Computation {
    let graph = Graph::function("y", [&("x", problem.x()), &("w", problem.w())], |g, [x, w]| {
        let sum = g.conv_fprop(x, w, problem.conv());
        steps(g, sum)
    });
    described(&[graph], problem)
}

fn convolutions() -> Vec<Computation> {
    let mut all = Vec::new();
    let types = ["f64", "f32", "f16", "bf16", "f8", "i8"];
    for (dtype, op) in iproduct!(types, ["fprop", "dgrad", "wgrad"]) {
        let flags =
            format!("--input 4,8,16,16 --filter 16,8,3,3 --pad 1 --dtype {dtype} --op {op}");
        let Ok(problem) = Problem::parse(&flags) else { continue };
        all.push(problem.computation().unwrap());
        all.extend(training(&flags));
        if op != "fprop" || problem.dtype.bytes() == 1 {
            continue;
        }
        all.push(fused(&problem, |g, sum| {
            let (z, b) = (g.tensor("z", problem.y()), g.tensor("b", problem.channels()));
            let t = g.pointwise(ScaledAdd { alpha: 0.3, alpha2: 0.5 }, &[sum, z]);
            let t = g.pointwise(Add, &[t, b]);
            g.pointwise(Relu, &[t])
        }));
        for activation in [Swish, Gelu, Elu { alpha: 1.0 }] {
            all.push(fused(&problem, |g, sum| {
                let [scale, b] = ["scale", "b"].map(|name| g.tensor(name, problem.channels()));
                let t = g.pointwise(Mul, &[sum, scale]);
                let t = g.pointwise(Add, &[t, b]);
                let y = g.pointwise(activation, &[t]);
                let amax = g.reduce(Reduction::MaxAbs, y, &[1; 4]);
                g.output_as("amax", amax, DataType::F32);
                y
            }));
        }
    }
    all
}

fn families() -> Vec<Computation> {
    let mut all = Vec::new();
    let types = ["f32", "f16", "bf16", "i8", "f8", "bf16 --weights i8"];
    for (dtype, epilogue) in iproduct!(types, Epilogue::ALL) {
        let flags = format!("--batch 2 --m 32 --n 48 --k 64 --dtype {dtype} --epilogue {epilogue}");
        all.extend(Matmul::parse(&flags).map(|product| product.computation().unwrap()));
    }
    for dtype in FLOATS {
        for (kind, more) in iproduct!(["layer", "rms", "batch", "instance"], ["", "--inference"]) {
            let flags = format!("--kind {kind} --input 4,8,24 --dtype {dtype} {more}");
            all.push(parsed::<Normalisation>(&flags));
        }
        let window = format!("--input 2,8,9,9 --window 2 --stride 1 --pad 1 --dtype {dtype}");
        all.extend(["max", "avg"].map(|kind| parsed::<Pooled>(&format!("--kind {kind} {window}"))));
        let sequence = format!("--batch 2 --dim 8 --seq-len 300 --dtype {dtype}");
        let widths = ["--width 4", "--width 40 --activation identity"];
        all.extend(widths.map(|width| parsed::<Causal>(&format!("{sequence} {width}"))));
        all.push(parsed::<BackToBack>(&sequence));
        for steps in ["--steps 3", "--steps 0 --op backward"] {
            all.push(parsed::<Streamed>(&format!(
                "--lengths 40,40 --dim 16 --dtype {dtype} {steps}"
            )));
        }
    }
    for dtype in &FLOATS[1..] {
        let heads = format!("--heads 4 --kv-heads 2 --head-dim 16 --dtype {dtype}");
        let options = [
            "--seq-len 12",
            "--seq-len 12 --kv-len 16 --mask bottom-right --window 6",
            "--lengths 12,12 --ragged --bias --alibi --dropout 0.25",
        ];
        all.extend(options.map(|more| parsed::<Attend>(&format!("--op backward {heads} {more}"))));
        let paged =
            Paged::parse(&format!("{heads} --heads 32 --lengths 2,2 --page-size 1")).unwrap();
        all.push(described(&[paged_attention::describe(&paged)], &paged));
        let block = Block::parse(&format!("{heads} --seq-len 8")).unwrap();
        all.push(described(&transformer_block::describe(&block), &block));
    }
    all
}

/// The operations that no family has, each alone.
fn operations() -> Vec<Computation> {
    let mut graphs = Vec::new();
    for dtype in [DataType::F32, DataType::F16, DataType::Bf16] {
        let named = |name| (name, TensorSpec::new(dtype, &[2, 8, 4, 4], Layout::ChannelsLast));
        let modes: [Pointwise; 14] = [
            Sub,
            Max,
            Div,
            Pow,
            Atan2,
            Abs,
            Rsqrt,
            Exp,
            Log,
            Sin,
            Erf,
            GeluBackward,
            LeakyRelu { slope: 0.125 },
            Softplus { beta: 2.0 },
        ];
        graphs.extend(modes.map(|mode| match mode.operands() {
            1 => Graph::function("y", [&named("a")], |g, a| g.pointwise(mode, &a)),
            _ => {
                Graph::function("y", [&named("a"), &named("b")], |g, both| g.pointwise(mode, &both))
            }
        }));
        let reductions = [Reduction::Sum, Reduction::Mean, Reduction::Max];
        graphs.extend(reductions.map(|how| {
            Graph::function("y", [&named("a")], |g, [a]| g.reduce(how, a, &[2, 8, 4, 1]))
        }));
    }
    let alone = |graph: GraphBuilder| {
        let label = format!("{} in {}", graph.tag(), graph.tensors()[0].spec.dtype());
        Computation::new(&[graph], Hints { label, ..Hints::default() }).unwrap()
    };
    graphs.into_iter().map(alone).collect()
}

/// The hunt's own problems, where they are small enough to compute many times.
fn random() -> Vec<Computation> {
    let of_family = |family: &tools::problems::Entry| {
        let flags = (0..).map(|number| (family.random)(&mut Dice::new(7, number)));
        let problems = flags.filter_map(|flags| Some((family.parse)(&flags).ok()?.0));
        let problems = problems.filter(|problem| !has_few_keys(&problem.json()));
        let is_usable = |computation: &Computation| {
            let run = |trial: &Trial| trial.compute(Precision::Reference);
            let largest = computation
                .outputs()
                .map(|name| computation.tensor(name).unwrap().storage.elements())
                .max();
            computation.elements() < 8000
                && largest >= Some(16)
                && checker(computation.clone()).check_on_host(Shortcuts::default(), run).is_ok()
        };
        let computations = problems.map(|problem| problem.computation().unwrap());
        computations.filter(is_usable).take(RANDOM_PER_FAMILY).collect_vec()
    };
    FAMILIES.iter().flat_map(of_family).collect()
}

/// With so few keys, attention's gradients cancel to less than the rounding of their terms.
fn has_few_keys(problem: &serde_json::Value) -> bool {
    let shortest =
        problem["lengths"].as_array().into_iter().flatten().filter_map(|one| one.as_u64()).min();
    let sizes = ["seq_len", "kv_len", "window"].map(|size| problem[size].as_u64());
    problem["family"] == "attention"
        && sizes.into_iter().chain([shortest]).flatten().any(|size| size < 8)
}
