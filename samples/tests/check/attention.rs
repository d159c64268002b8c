//! What cuDNN is told of attention, against the formula that shares nothing with it.

use std::sync::Arc;

use common::ops::attention::Attend;
use common::ops::family::Family;
use common::ops::problem::AnyProblem;
use cudnn::Pointwise::{Add, Div, Exp, Mul, Neg, Sigmoid, Sub, Tanh};
use cudnn::{Binding, Buffers, DataType, Graph, GraphBuilder, Heuristic, PlanFilter, Tensor};
use verify::{Computation, Hints, Tensors, Trial};

use crate::on_gpu::target;
use crate::{checker, rms};

type Closure = fn(&mut GraphBuilder, Tensor) -> Tensor;

const ON_THREE_PATHS: Closure = |graph, score| {
    let (two, negated) = (graph.constant(2.0, 4, DataType::F32), graph.pointwise(Neg, &[score]));
    let (gate, power) = (graph.pointwise(Sigmoid, &[score]), graph.pointwise(Exp, &[negated]));
    let (divisor, gated) =
        (graph.pointwise(Add, &[power, two]), graph.pointwise(Mul, &[gate, score]));
    let share = graph.pointwise(Div, &[two, divisor]);
    graph.pointwise(Sub, &[gated, share])
};

const IN_A_CHAIN: Closure = |graph, score| {
    let (factor, bent) = (graph.constant(3.0, 4, DataType::F32), graph.pointwise(Tanh, &[score]));
    let (scaled, key) = (graph.pointwise(Mul, &[bent, factor]), graph.position(score, 3));
    let distance = graph.constant(64.0, 4, DataType::F32);
    let penalty = graph.pointwise(Div, &[key, distance]);
    graph.pointwise(Sub, &[scaled, penalty])
};

/// The backward pass.
fn with_a_closure(problem: &Attend, closure: Closure) -> GraphBuilder {
    let mut graph = Graph::builder();
    let [q, o, d_o, k, v] = problem.inputs(&mut graph, ["q", "o", "do", "k", "v"]);
    let (statistics, mut options) =
        (graph.tensor("stats", problem.statistics()), problem.options(&mut graph));
    options.change = Some(graph.score_change(closure));
    let [dq, dk, dv] = graph.attention_backward([q, k, v], [o, statistics, d_o], &options).qkv;
    graph.output("dq", dq).output("dk", dk).output("dv", dv);
    graph
}

#[test]
fn its_plain_operations_compute_what_its_formula_does() {
    let problem = |options| {
        Attend::parse(&format!("--op backward --heads 2 --seq-len 12 --head-dim 8 {options}"))
            .unwrap()
    };
    let options = ["--softcap 0.5 --bias", "--sinks --value-dim 16", "--dtype f8"];
    let graphs = options.into_iter().flat_map(|options| problem(options).graphs());
    for graph in graphs.chain([with_a_closure(&problem("--softcap 3"), ON_THREE_PATHS)]) {
        let [whole, apart] = [vec![graph.clone()], graph.split(DataType::F64)]
            .map(|graphs| Arc::new(Computation::new(&graphs, Hints::default()).unwrap()));
        let given = checker(whole.clone()).given().unwrap().clone();
        // The operations read some of the same memory transposed.
        let reread = |name: &String, values| {
            let [from, to] = [&whole, &apart].map(|it| it.tensor(name).unwrap().storage.clone());
            (name.clone(), to.unpack(from.pack(values)))
        };
        let inputs: Tensors =
            given.inputs.iter().map(|(name, values)| reread(name, values)).collect();
        let (trial, roundoff) = (
            Trial::new(apart.clone(), inputs),
            whole.tensor("q").unwrap().storage.dtype().roundoff(),
        );
        for name in whole.outputs() {
            let sign = if name == "dsinks" { -1.0 } else { 1.0 };
            let values =
                Vec::from_iter(trial.expected(name).unwrap().iter().map(|value| sign * value));
            // Only they take o as it is stored.
            let error = given.error_of(name, &values).unwrap();
            assert!(
                error < 2.0 * roundoff && rms(&values) > 0.0,
                "{}: {name} is off by {error}",
                graph.tag()
            );
        }
    }
}

#[test]
fn a_change_of_the_scores_that_cannot_be_done_is_named() {
    let problem = Attend::parse("").unwrap();
    let mistake = |change: Closure, is_foreign: bool| {
        let mut graph = Graph::builder();
        let (qkv, mut options) =
            (problem.inputs(&mut graph, ["q", "k", "v"]), problem.options(&mut graph));
        options.change = Some(if is_foreign {
            Graph::builder().score_change(change)
        } else {
            graph.score_change(change)
        });
        let o = graph.attention(qkv, &options).o;
        graph.output("o", o).validate().unwrap_err().to_string()
    };
    assert!(mistake(|graph, score| graph.amax(score), false).contains("only pointwise operations"));
    assert!(mistake(|graph, score| graph.pointwise(Neg, &[score]), true).contains("another graph"));
}

#[test]
#[ignore = "needs cuDNN"]
fn cudnn_takes_the_gradient_of_a_closure_that_is_a_chain() {
    let is_offered = |closure| {
        let graph = with_a_closure(&Attend::parse("--op backward --mask causal").unwrap(), closure);
        !graph.build(&target("h100")).unwrap().heuristics(&[Heuristic::A]).unwrap().is_empty()
    };
    assert_eq!([IN_A_CHAIN, ON_THREE_PATHS].map(is_offered), [true, false]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_closure_has_the_right_gradients() {
    let graph = with_a_closure(&Attend::parse("--op backward --mask causal").unwrap(), IN_A_CHAIN);
    let verdict = verify::check(&[PlanFilter::new().plan(&graph, &target("0")).unwrap()]).unwrap();
    assert!(verdict.passed(), "{verdict}");
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_ragged_tensors_need_only_their_tokens() {
    let (problem, target) = (
        Attend::parse("--op backward --lengths 200,3,77 --ragged --kv-heads 2").unwrap(),
        target("0"),
    );
    let plans = Vec::from_iter(
        problem.graphs().iter().map(|graph| PlanFilter::new().plan(graph, &target).unwrap()),
    );
    let (handle, checker) = (target.handle().unwrap(), checker(problem.computation().unwrap()));
    let (given, mut bindings, mut tails) = (checker.given().unwrap(), Vec::new(), Vec::new());
    for tensor in &checker.computation.tensors {
        let (name, spec, values) =
            (&tensor.name, &tensor.storage.spec, given.inputs.get(&tensor.name));
        if spec.dtype() == DataType::I32 {
            bindings.push((
                name,
                Binding::from(Vec::from_iter(values.unwrap().iter().map(|&it| it as i32))),
            ));
        } else if name != "stats" {
            // Past the last token lies NaN, which no kernel may read or write.
            let (whole, used) = (
                handle.gpu().alloc(spec.bytes() as usize).unwrap(),
                280 * 2 * spec.strides()[2] as usize,
            );
            whole.fill(0xff).unwrap();
            values.inspect(|values| {
                whole.slice(0..used).unwrap().write(&tensor.storage.pack(values)[..used]).unwrap()
            });
            bindings.push((name, whole.slice(0..used).unwrap().into()));
            tails.push((tensor, whole, used));
        }
    }
    Buffers::new(bindings)
        .bind(&plans)
        .unwrap()
        .iter()
        .for_each(|pack| pack.execute(handle).unwrap());
    for (tensor, whole, used) in tails.into_iter().filter(|(tensor, ..)| tensor.output.is_some()) {
        let bytes = whole.read().unwrap();
        assert!(
            bytes[used..].iter().all(|&byte| byte == 0xff),
            "{} was written past its end",
            tensor.name
        );
        assert!(
            given.error_of(&tensor.name, &tensor.storage.unpack(bytes)).unwrap() < 1e-2,
            "{}",
            tensor.name
        );
    }
}

/// Few rows average no rounding out, and a head's sink has but one gradient.
#[test]
fn right_gradients_pass_however_their_terms_cancel() {
    let with_sinks = (2..130).map(|queries| {
        let (mask, dtype) = (["none", "causal"][queries / 2 % 2], ["bf16", "f16"][queries % 2]);
        format!("--heads 1 --seq-len {queries} --head-dim 16 --sinks --mask {mask} --dtype {dtype}")
    });
    let others = [
        "--heads 2 --seq-len 128 --head-dim 8 --value-dim 128 --dtype f16",
        "--heads 2 --seq-len 1 --kv-len 240 --head-dim 128 --mask bottom-right",
    ];
    for flags in with_sinks.chain(others.map(String::from)) {
        let problem = Attend::parse(&format!("--op backward --batch 1 {flags}")).unwrap();
        let run = |trial: &Trial| trial.compute(verify::Precision::Working);
        let verdict =
            checker(problem.computation().unwrap()).check_on_host(Default::default(), run);
        assert_eq!(verdict.unwrap().fault, None, "{flags}");
    }
}
