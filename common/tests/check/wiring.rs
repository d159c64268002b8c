//! A graph and a workload that disagree about their tensors, found with no GPU.

use common::ops::conv::{Fused, Problem};
use common::ops::family::Family;
use common::run::wiring::Wiring;
use cudnn::{Cudnn, DeviceProfile, Graph, Pointwise};

#[test]
#[ignore = "needs cuDNN"]
fn a_tensor_that_the_workload_lacks_is_an_error_on_a_profile() {
    let target = DeviceProfile::bundled(Cudnn::find().unwrap(), "h100").unwrap().into();
    let problem = Problem::parse(Problem::USUAL).unwrap();
    let fused = Fused::new(problem.clone()).unwrap().per_channel("b");
    let outcome = |bias: &str, result: &str| {
        let inputs = [("x", problem.x()), ("w", problem.w()), (bias, fused.channels())];
        let graph = Graph::function(result, inputs.each_ref(), |graph, [x, w, b]| {
            let t = graph.conv_fprop(x, w, problem.conv());
            graph.pointwise(Pointwise::Add, &[t, b])
        });
        let mut wiring = Wiring::default();
        let added = wiring.add(&graph.build(&target).unwrap(), &fused);
        added.and_then(|()| wiring.finish(&fused)).map_err(|error| error.to_string())
    };
    assert_eq!(outcome("b", "y"), Ok(()));
    assert!(outcome("bias", "y").unwrap_err().starts_with("the graph reads bias, which the"));
    assert!(outcome("b", "out").unwrap_err().starts_with("the graph writes out, which the"));
}

#[test]
#[ignore = "needs cuDNN"]
fn an_input_that_only_the_formula_reads_is_named() {
    let target = DeviceProfile::bundled(Cudnn::find().unwrap(), "h100").unwrap().into();
    let problem = Problem::parse(Problem::USUAL).unwrap();
    let (bare, mut wiring) = (Fused::new(problem.clone()).unwrap(), Wiring::default());
    wiring.add(&problem.graph().build(&target).unwrap(), &bare).unwrap();
    assert_eq!(wiring.unread_input(&bare), None);
    assert_eq!(wiring.unread_input(&bare.like_y("gate")), Some("gate"));
}
