//! Fused convolutions with long strides, which the hunt does not draw.

use common::ops::conv::Problem;
use common::ops::family::Family;
use cudnn::{Graph, Heuristic, PlanFilter, Pointwise};
use itertools::Itertools;

use crate::on_gpu::target;

const SHAPES: [&str; 4] = [
    "--input 2,16,20,20 --filter 16,16,1,1 --stride 1,9",
    "--input 2,16,20,20 --filter 16,16,1,1 --stride 9,1",
    "--input 2,16,20,20 --filter 16,16,1,1 --stride 8",
    "--input 2,16,64,64 --filter 32,16,16,16 --stride 16",
];

/// Checks the first plan of each engine that is handed out, with a bias and this activation.
fn every_engine_is_right(dtype: &str, activation: Option<Pointwise>) {
    let (target, mut wrong) = (target("0"), Vec::new());
    for shape in SHAPES {
        let problem = Problem::parse(&format!("{shape} --dtype {dtype} --layout nhwc")).unwrap();
        let inputs = [("x", problem.x()), ("w", problem.w()), ("b", problem.channels())];
        let graph = Graph::function("y", inputs.each_ref(), |g, [x, w, b]| {
            let sum = g.conv_fprop(x, w, problem.conv());
            let biased = g.pointwise(Pointwise::Add, &[sum, b]);
            activation.map_or(biased, |mode| g.pointwise(mode, &[biased]))
        });
        let mut configs = graph.build(&target).unwrap().heuristics(&Heuristic::ALL).unwrap();
        configs = configs.into_iter().unique_by(|config| config.tag().engine).collect();
        let plans = PlanFilter::new().build_on_threads(&configs, 4).unwrap().plans();
        assert!(!plans.is_empty(), "{shape}");
        for plan in plans {
            let verdict = verify::check(std::slice::from_ref(&plan)).unwrap();
            println!("{shape} {dtype}: {} {}", plan.tag(), verdict.passed());
            wrong.extend(verdict.fault.map(|_| format!("{} with {shape}", plan.tag())));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_long_strides_are_right_with_gelu_in_bf16() {
    every_engine_is_right("bf16", Some(Pointwise::Gelu));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_long_strides_are_right_with_relu_in_f16() {
    every_engine_is_right("f16", Some(Pointwise::Relu));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_long_strides_are_right_with_a_bias_in_f32() {
    every_engine_is_right("f32", None);
}
