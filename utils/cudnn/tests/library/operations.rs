//! Every operation is accepted on a device profile, and computes its formula on a GPU.

use cudnn::Pointwise::*;
use cudnn::*;

use crate::support::{bundled, first_plan, floats, handle, library, upload};

const DIMS: [u64; 4] = [2, 16, 4, 8];
const COUNT: usize = 1024;

type Formula = fn(f64, f64) -> f64;

fn sigmoid(a: f64) -> f64 {
    1.0 / (1.0 + (-a).exp())
}

/// Each with the gradient that belongs to it.
type Function = fn(f64) -> f64;
type Relation<T> = fn(&T, &T) -> bool;

const ACTIVATIONS: [(Pointwise, Pointwise, Function); 11] =
    [
        (Relu, ReluBackward, |a| a.max(0.0)),
        (LeakyRelu { slope: 0.2 }, LeakyReluBackward { slope: 0.2 }, |a| a.max(0.2 * a)),
        (
            LeakyClamp { low: -1.0, high: 0.5, slope: 0.2 },
            LeakyClampBackward { low: -1.0, high: 0.5, slope: 0.2 },
            |a| a.max(0.2 * (a + 1.0) - 1.0).min(0.5),
        ),
        (Tanh, TanhBackward, f64::tanh),
        (Sigmoid, SigmoidBackward, sigmoid),
        (Swish, SwishBackward, |a| a * sigmoid(a)),
        (SwishWith { beta: 1.7 }, SwishWithBackward { beta: 1.7 }, |a| a * sigmoid(1.7 * a)),
        (Elu { alpha: 0.7 }, EluBackward { alpha: 0.7 }, |a| {
            if a > 0.0 { a } else { 0.7 * a.exp_m1() }
        }),
        (Softplus { beta: 2.0 }, SoftplusBackward { beta: 2.0 }, |a| (2.0 * a).exp().ln_1p() / 2.0),
        (Gelu, GeluBackward, |a| 0.5 * a * (1.0 + libm::erf(a / 2f64.sqrt()))),
        (GeluTanh, GeluTanhBackward, |a| {
            0.5 * a * (1.0 + (0.7978845608 * (a + 0.044715 * a.powi(3))).tanh())
        }),
    ];

/// b is positive, and the modes that need that take it as their only or first operand.
const ARITHMETIC: [(Pointwise, &str, Formula); 27] = [
    (Add, "ab", |a, b| a + b),
    (Sub, "ab", |a, b| a - b),
    (Mul, "ab", |a, b| a * b),
    (Div, "ab", |a, b| a / b),
    (Min, "ab", f64::min),
    (Max, "ab", f64::max),
    (AddSquare, "ab", |a, b| a + b * b),
    (Mod, "ab", |a, b| a % b),
    (Pow, "ba", |a, b| b.powf(a)),
    (Atan2, "ab", f64::atan2),
    (Identity, "a", |a, _| a),
    (Clamp { low: -1.0, high: 0.5 }, "a", |a, _| a.clamp(-1.0, 0.5)),
    (Abs, "a", |a, _| a.abs()),
    (Neg, "a", |a, _| -a),
    (Ceil, "a", |a, _| a.ceil()),
    (Floor, "a", |a, _| a.floor()),
    (Exp, "a", |a, _| a.exp()),
    (Sin, "a", |a, _| a.sin()),
    (Cos, "a", |a, _| a.cos()),
    (Erf, "a", |a, _| libm::erf(a)),
    (Tan, "b", |_, b| b.tan()),
    (Reciprocal, "b", |_, b| 1.0 / b),
    (Sqrt, "b", |_, b| b.sqrt()),
    (Rsqrt, "b", |_, b| 1.0 / b.sqrt()),
    (Log, "b", |_, b| b.ln()),
    (Sub, "ba", |a, b| b - a),
    (Div, "bb", |_, _| 1.0),
];

const COMPARISONS: [(Pointwise, Relation<f64>); 6] = [
    (Equal, f64::eq),
    (NotEqual, f64::ne),
    (Greater, f64::gt),
    (GreaterOrEqual, f64::ge),
    (Less, f64::lt),
    (LessOrEqual, f64::le),
];

/// A graph from a and b to y, and y's value at a position in memory.
struct Case {
    graph: GraphBuilder,
    expected: Box<dyn Fn(usize) -> f64 + Sync>,
}

fn a_at(index: usize) -> f64 {
    (index * 37 % 128) as f64 / 32.0 - 2.0 + 1.0 / 64.0
}

fn b_at(index: usize) -> f64 {
    (index * 11 % 33) as f64 / 32.0 + 0.25 + 1.0 / 64.0
}

fn spec() -> TensorSpec {
    TensorSpec::new(DataType::F32, &DIMS, Layout::ChannelsLast)
}

/// Each graph ends in a sum that reads both inputs, so that all bind alike.
fn case(
    build: impl FnOnce(&mut GraphBuilder, Tensor, Tensor) -> Tensor,
    expected: impl Fn(usize, f64, f64) -> f64 + Sync + 'static,
) -> Case {
    let graph = Graph::function("y", [&("a", spec()), &("b", spec())], |g, [a, b]| {
        let result = build(g, a, b);
        let with_a = g.pointwise(Add, &[result, a]);
        g.pointwise(Add, &[with_a, b])
    });
    let expected = move |at| expected(at, a_at(at), b_at(at)) + a_at(at) + b_at(at);
    Case { graph, expected: Box::new(expected) }
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (forward, backward, f) in ACTIVATIONS {
        let slope = move |a: f64| (f(a + 1e-6) - f(a - 1e-6)) / 2e-6;
        cases.push(case(|g, a, _| g.pointwise(forward, &[a]), move |_, a, _| f(a)));
        cases.push(case(|g, a, b| g.pointwise(backward, &[b, a]), move |_, a, b| b * slope(a)));
    }
    for (mode, operands, f) in ARITHMETIC {
        let build = |g: &mut GraphBuilder, a, b| {
            let operands: Vec<_> =
                operands.chars().map(|name| if name == 'a' { a } else { b }).collect();
            g.pointwise(mode, &operands)
        };
        cases.push(case(build, move |_, a, b| f(a, b)));
    }
    let pick = |holds: bool, a: f64, b: f64| if holds { a.exp() } else { b };
    let select = |g: &mut GraphBuilder, a, b, holds| {
        let exp = g.pointwise(Exp, &[a]);
        g.pointwise(Select, &[exp, b, holds])
    };
    for (mode, f) in COMPARISONS {
        let build = |g: &mut GraphBuilder, a, b| {
            let holds = g.pointwise(mode, &[a, b]);
            select(g, a, b, holds)
        };
        cases.push(case(build, move |_, a, b| pick(f(&a, &b), a, b)));
    }
    let logic: [(Pointwise, Relation<bool>); 3] =
        [(And, |p, q| p & q), (Or, |p, q| p | q), (Not, |p, _| !p)];
    for (mode, f) in logic {
        let build = |g: &mut GraphBuilder, a, b| {
            let mut truths = vec![g.pointwise(Less, &[a, b])];
            if mode != Not {
                let size = g.pointwise(Abs, &[a]);
                truths.push(g.pointwise(Greater, &[size, b]));
            }
            let holds = g.pointwise(mode, &truths);
            select(g, a, b, holds)
        };
        cases.push(case(build, move |_, a, b| pick(f(&(a < b), &(a.abs() > b)), a, b)));
    }
    let by_channel = |g: &mut GraphBuilder, a, b| {
        let sum = g.pointwise(Add, &[a, b]);
        let channel = g.pointwise(Index { axis: 1 }, &[sum]);
        g.pointwise(Mul, &[sum, channel])
    };
    cases.push(case(by_channel, |at, a, b| (a + b) * (at % 16) as f64));
    cases
}

/// What this cuDNN is too old for is left out, and says so.
fn built(target: &Target, graph: &GraphBuilder) -> Option<Graph> {
    match graph.build(target) {
        Err(Error::NotSupported(why)) if why.contains("needs cuDNN") => None,
        graph => Some(graph.unwrap()),
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn every_pointwise_mode_has_a_config() {
    let target = bundled("h100");
    let graphs = cases().into_iter().filter_map(|case| built(&target, &case.graph));
    let refused = graphs.filter(|graph| graph.heuristics(&Heuristic::ALL).unwrap().is_empty());
    let refused = refused.map(|graph| format!("{}: {}", graph.tag(), graph.refusals().unwrap()));
    assert_eq!(refused.collect::<Vec<_>>(), [""; 0]);
}

#[test]
#[ignore = "needs cuDNN"]
fn every_type_is_described_or_names_the_cudnn_that_has_it() {
    let target = bundled("b200");
    for &dtype in DataType::ALL.iter().filter(|&&dtype| dtype != DataType::FastF32ForF8) {
        let x = ("x", TensorSpec::new(dtype, &DIMS, Layout::ChannelsLast));
        let graph = Graph::function("y", [&x], |g, [x]| g.pointwise(Identity, &[x]));
        assert_eq!(
            built(&target, &graph).is_some(),
            dtype.since() <= library().version(),
            "{dtype:?}"
        );
    }
}

fn assert_close(what: &str, actual: &[f32], expected: impl Fn(usize) -> f64) -> Result<(), String> {
    let is_wrong = |&(at, &value): &(usize, &f32)| {
        value.is_nan()
            || (f64::from(value) - expected(at)).abs() > 3e-3 * (1.0 + expected(at).abs())
    };
    match actual.iter().enumerate().find(is_wrong) {
        Some((at, value)) => Err(format!("{what}: [{at}] is {value}, not {}", expected(at))),
        None => Ok(()),
    }
}

/// Binds a, b and these, and executes the first plan. Returns a as it is afterwards.
fn execute(graph: &Graph, more: Vec<(&str, Binding)>) -> Result<Vec<f32>, String> {
    let handle = graph.target().handle().unwrap();
    let no_plan = || format!("{}: {}", graph.tag(), graph.refusals().unwrap());
    let plan = first_plan(graph).ok_or_else(no_plan)?;
    let [a, b] = [a_at, b_at].map(|value| upload(handle, (0..COUNT).map(|at| value(at) as f32)));
    let inputs = [("a", &a), ("b", &b)].into_iter().filter(|(name, _)| graph.tensor(*name).is_ok());
    let values = inputs.map(|(name, buffer)| (name, buffer.into())).chain(more);
    let workspace = handle.gpu().alloc(plan.workspace_bytes() as usize).unwrap();
    plan.bind(values, &workspace)
        .and_then(|pack| pack.execute(handle))
        .map_err(|e| e.to_string())?;
    Ok(floats(&a))
}

fn poisoned(target: &Target, count: usize) -> gpu::Buffer {
    upload(target.handle().unwrap(), vec![f32::NAN; count])
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_every_pointwise_mode_computes_its_formula() {
    let run = |target: &Target, case: &Case| {
        let (graph, y) = (built(target, &case.graph)?, poisoned(target, COUNT));
        let ran = execute(&graph, vec![("y", (&y).into())]);
        ran.and_then(|_| assert_close(graph.tag(), &floats(&y), &case.expected)).err()
    };
    let faults = Target::from(handle()).on_threads(8, &cases(), run).unwrap();
    assert_eq!(faults.into_iter().flatten().collect::<Vec<_>>(), [""; 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_integer_scalar_and_an_update_in_place() {
    let mut graph = Graph::builder();
    let steps = graph.scalar("steps", 4);
    graph.with_type(steps, DataType::I32);
    let [a, b] = ["a", "b"].map(|name| graph.tensor(name, spec()));
    let change = graph.pointwise(Mul, &[b, steps]);
    let next = graph.pointwise(Sub, &[a, change]);
    let graph = graph.update(a, next).build(&handle().into()).unwrap();
    let a = execute(&graph, vec![("steps", 3.into())]).unwrap();
    assert_close("a", &a, |at| a_at(at) - 3.0 * b_at(at)).unwrap();
    assert!(execute(&graph, vec![("steps", 3f32.into())]).unwrap_err().contains("I32 can hold"));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_an_output_has_the_strides_that_were_set() {
    let target = handle().into();
    let (graph, w) = after_a_copy(&target, |g, t| {
        let y = g.pointwise(Neg, &[t]);
        let y = g.with_strides(y, &[1024, 1, 256, 32]);
        g.output("y", y);
    });
    let y = poisoned(&target, 2 * COUNT);
    execute(&graph, vec![("w", w), ("y", (&y).into())]).unwrap();
    let y = floats(&y);
    let (written, gaps): (Vec<_>, Vec<_>) = y.chunks(32).map(|pixel| pixel.split_at(16)).unzip();
    assert_close("y", &written.concat(), |at| -a_at(at)).unwrap();
    assert!(gaps.concat().iter().all(|value| value.is_nan()));
}

/// A graph in which t is a 1×1 convolution of a, by a filter that only copies.
fn after_a_copy(target: &Target, more: impl FnOnce(&mut GraphBuilder, Tensor)) -> (Graph, Binding) {
    let mut graph = Graph::builder();
    let a = graph.tensor("a", spec());
    let w =
        graph.tensor("w", TensorSpec::new(DataType::F32, &[16, 16, 1, 1], Layout::ChannelsLast));
    let t = graph.conv_fprop(a, w, Conv::new(2));
    more(&mut graph, t);
    let identity = (0..256).map(|at| f32::from(at % 17 == 0));
    (graph.build(target).unwrap(), upload(target.handle().unwrap(), identity).into())
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_reductions_and_an_operation_with_two_outputs() {
    let target = handle().into();
    let channel = |channel: usize| (channel..COUNT).step_by(16).map(a_at);
    let reductions: [(Reduction, Formula); 4] = [
        (Reduction::Sum, |all, a| all + a),
        (Reduction::Max, f64::max),
        (Reduction::Min, f64::min),
        (Reduction::MaxAbs, |all, a| all.abs().max(a.abs())),
    ];
    for (how, f) in reductions {
        let (graph, w) = after_a_copy(&target, |g, t| {
            let y = g.reduce(how, t, &[1, 16, 1, 1]);
            g.output("y", y);
        });
        let y = poisoned(&target, 16);
        execute(&graph, vec![("w", w), ("y", (&y).into())]).unwrap();
        assert_close(&format!("{how:?}"), &floats(&y), |at| channel(at).reduce(f).unwrap())
            .unwrap();
    }

    let (graph, w) = after_a_copy(&target, |g, t| {
        let [sums, squares] = g.channel_sums(t);
        g.output("y", t).output("sums", sums).output("squares", squares);
    });
    let [y, sums, squares] = [COUNT, 16, 16].map(|count| poisoned(&target, count));
    let outputs =
        [("y", &y), ("sums", &sums), ("squares", &squares)].map(|(name, to)| (name, to.into()));
    execute(&graph, [&[("w", w)][..], &outputs].concat()).unwrap();
    assert_close("sums", &floats(&sums), |at| channel(at).sum()).unwrap();
    assert_close("squares", &floats(&squares), |at| channel(at).map(|a| a * a).sum()).unwrap();
}

#[test]
#[ignore = "needs cuDNN"]
fn cudnn_takes_views_and_its_four_reductions() {
    use Reduction::*;
    let target = bundled("h100");
    let tag = |build: &dyn Fn(&mut GraphBuilder, Tensor) -> Tensor| {
        let graph = Graph::function("y", [&("a", spec())], |g, [a]| build(g, a));
        graph.build(&target).unwrap().tag().to_owned()
    };
    assert_eq!(tag(&|g, a| g.reshape(a, &[1, 16, 8, 8])), "Reshape");
    assert_eq!(tag(&|g, a| g.transpose(a, [2, 3])), "Reshape");
    for how in [Sum, Min, Max, MaxAbs] {
        assert_eq!(tag(&|g, a| g.reduce(how, a, &[1, 16, 1, 1])), "Reduction");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_clones_of_a_kernel_cache_build_on_several_threads() {
    let target = Target::from(handle());
    let graph = |target: &Target, batch| {
        let named =
            |name, dims: &[u64]| (name, TensorSpec::new(DataType::F16, dims, Layout::ChannelsLast));
        let (x, w) = (named("x", &[batch, 32, 8, 8]), named("w", &[32, 32, 1, 1]));
        let mut graph = Graph::function("y", [&x, &w], |g, [x, w]| {
            let t = g.conv_fprop(x, w, Conv::new(2));
            g.pointwise(Gelu, &[t])
        });
        graph.dynamic_shapes().build(target).unwrap()
    };
    let cache = KernelCache::new(&graph(&target, 8)).unwrap();
    let builds = target.on_threads(4, &[8, 9, 10, 11, 12, 13, 14, 15], |own, &batch| {
        let configs = graph(own, batch).heuristics(&[Heuristic::A, Heuristic::Fallback]).unwrap();
        configs.iter().any(|config| cache.clone().build(config).is_ok())
    });
    assert_eq!(builds.unwrap(), [true; 8]);
}
