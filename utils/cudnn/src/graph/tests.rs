use itertools::Itertools;

use crate::*;

fn half(dims: &[u64]) -> TensorSpec {
    TensorSpec::new(DataType::F16, dims, Layout::ChannelsLast)
}

fn fprop(x: &[u64], w: &[u64], conv: Conv) -> (GraphBuilder, Tensor) {
    let mut graph = Graph::builder();
    let (x, w) = (graph.tensor("x", half(x)), graph.tensor("w", half(w)));
    let y = graph.conv_fprop(x, w, conv);
    (graph, y)
}

fn fused(conv: Conv, last: Pointwise) -> GraphBuilder {
    let (mut graph, y) = fprop(&[2, 8, 9, 9], &[4, 8, 3, 3], conv);
    let y = graph.pointwise(last, &[y]);
    graph.output("y", y).clone()
}

#[test]
fn results_are_inferred() {
    let conv = Conv::new(2).pad_unevenly(&[1, 0], &[2, 0]).stride(&[2, 1]).dilation(&[1, 2]);
    let (mut graph, virtual_y) = fprop(&[2, 8, 9, 9], &[4, 4, 3, 3], conv);
    let y = graph.pointwise(Pointwise::Relu, &[virtual_y]);
    graph.output("y", y).validate().unwrap();
    assert_eq!(graph.spec(virtual_y).unwrap().dtype(), DataType::F32);
    assert_eq!(graph.spec(y).unwrap(), &half(&[2, 4, 5, 5]));
    assert_eq!(graph.spec(y).unwrap().strides(), [100, 1, 20, 4]);
}

#[test]
fn the_first_mistake_is_reported() {
    let mistake = |x: &[u64], w: &[u64], conv| {
        let (mut graph, y) = fprop(x, w, conv);
        let y = graph.pointwise(Pointwise::Relu, &[y]);
        graph.output("y", y).validate().unwrap_err().to_string()
    };
    let (x, w, big) = ([1, 8, 4, 4], [4, 8, 3, 3], i32::MAX as u64);
    assert!(mistake(&x, &[4, 3, 3, 3], Conv::new(2)).contains("do not divide into groups"));
    assert!(mistake(&x, &[4, 8, 5, 3], Conv::new(2)).contains("spans 5 of a padded image of 4"));
    assert!(mistake(&[1, 0, 4, 4], &w, Conv::new(2)).starts_with("x is [1, 0, 4, 4]"));
    assert!(mistake(&[big, 8, big, big], &w, Conv::new(2)).contains("overflows"));
    assert!(mistake(&x, &w, Conv::new(2).stride(&[0, 1])).contains("stride [0, 1]"));
    assert!(mistake(&x, &w, Conv::new(3)).contains("need 5 dimensions"));
    assert!(mistake(&x, &w, Conv::new(usize::MAX)).contains("1 to 3 spatial axes"));
}

#[test]
fn loose_ends_are_refused() {
    let message = |graph: &GraphBuilder| graph.validate().unwrap_err().to_string();
    let start = || fprop(&[1, 8, 4, 4], &[4, 8, 3, 3], Conv::new(2));
    let (mut graph, y) = start();
    assert!(message(&graph).contains("never read"));
    assert_eq!(message(graph.output("x", y)), "two tensors are named x");
    assert!(message(start().0.output("y", y)).contains("another graph"));

    let (mut graph, y) = start();
    let bias = graph.tensor("b", half(&[1, 3, 1, 1]));
    graph.pointwise(Pointwise::Add, &[y, bias]);
    assert!(message(&graph).contains("does not broadcast"));

    let (mut graph, _) = start();
    graph.pointwise(Pointwise::Relu, &[]);
    assert!(message(&graph).contains("takes 1 operand"));
}

#[test]
fn the_key_covers_every_operation_and_setting() {
    let graphs = [
        fused(Conv::new(2), Pointwise::Relu),
        fused(Conv::new(2), Pointwise::Gelu),
        fused(Conv::new(2), Pointwise::Clamp { low: 0.0, high: 6.0 }),
        fused(Conv::new(2), Pointwise::Clamp { low: 0.0, high: 1.0 }),
        fused(Conv::new(2), Pointwise::LeakyRelu { slope: 0.1 }),
        fused(Conv::new(2), Pointwise::LeakyRelu { slope: 0.2 }),
        fused(Conv::new(2), Pointwise::LeakyClamp { low: 0.0, high: 6.0, slope: 0.1 }),
        fused(Conv::new(2), Pointwise::Index { axis: 1 }),
        fused(Conv::new(2), Pointwise::Index { axis: 2 }),
        fused(Conv::new(2).mode(ConvMode::Convolution), Pointwise::Relu),
        fused(Conv::new(2).alpha(2.0), Pointwise::Relu),
        fused(Conv::new(2).pad_unevenly(&[1, 1], &[0, 0]), Pointwise::Relu),
        fused(Conv::new(2).pad_unevenly(&[0, 0], &[1, 1]), Pointwise::Relu),
    ];
    assert!(graphs.iter().map(GraphBuilder::key).all_unique());
}

#[test]
fn the_key_never_changes() {
    // Users' caches and saved plans hold these digests.
    assert_eq!(fused(Conv::new(2), Pointwise::Relu).key(), "d8e3cf753feda376c66453200a837516");
}

#[test]
fn an_output_takes_the_type_of_what_it_was_computed_from() {
    let mut graph = Graph::builder();
    let factor = graph.scalar("factor", 4);
    let bias =
        graph.tensor("b", TensorSpec::new(DataType::F32, &[1, 4, 1, 1], Layout::ChannelsFirst));
    let (x, w) = (graph.tensor("x", half(&[2, 8, 9, 9])), graph.tensor("w", half(&[4, 8, 3, 3])));
    let t = graph.conv_fprop(x, w, Conv::new(2));
    let t = graph.pointwise(Pointwise::Mul, &[factor, t]);
    let y = graph.pointwise(Pointwise::Add, &[bias, t]);
    let mask = graph.pointwise(Pointwise::Greater, &[y, factor]);
    let [sums, squares] = graph.channel_sums(y);
    graph.output("y", y).output("mask", mask).output("sums", sums).output("squares", squares);
    graph.validate().unwrap();
    assert_eq!(graph.spec(y).unwrap(), &half(&[2, 4, 7, 7]));
    let types = [mask, sums, squares].map(|tensor| graph.spec(tensor).unwrap().dtype());
    assert_eq!(types, [DataType::Bool, DataType::F32, DataType::F32]);
}

#[test]
fn a_results_type_strides_and_math_can_be_set_and_are_part_of_the_key() {
    let with = |change: fn(&mut GraphBuilder, Tensor) -> Tensor| {
        let (mut graph, y) = fprop(&[1, 8, 4, 4], &[4, 8, 3, 3], Conv::new(2));
        let y = change(&mut graph, y);
        graph.output("y", y).validate().map(|()| (graph.spec(y).unwrap().clone(), graph.key()))
    };
    let plain = with(|_, y| y).unwrap();
    let typed = with(|graph, y| graph.with_type(y, DataType::Bf16)).unwrap();
    let strided = with(|graph, y| graph.with_strides(y, &[64, 1, 32, 16])).unwrap();
    let summed = with(|graph, y| graph.with_math(y, DataType::F16)).unwrap();
    assert_eq!((typed.0.dtype(), strided.0.strides()), (DataType::Bf16, &[64, 1, 32, 16][..]));
    assert!([plain, typed, strided, summed].iter().map(|(_, key)| key).all_unique());
    assert!(with(|graph, y| graph.with_strides(y, &[1])).is_err());
}

#[test]
fn views_keep_the_elements() {
    let mut graph = Graph::builder();
    let x = graph.tensor("x", TensorSpec::new(DataType::F16, &[2, 3, 4], Layout::ChannelsFirst));
    let (flat, turned) = (graph.reshape(x, &[1, 6, 4]), graph.transpose(x, [1, 2]));
    let shape = |tensor| graph.spec(tensor).map(|spec| [spec.dims(), spec.strides()].concat());
    assert_eq!(shape(flat).unwrap(), [1, 6, 4, 24, 4, 1]);
    assert_eq!(shape(turned).unwrap(), [2, 4, 3, 12, 1, 4]);
    let mut wrong = graph.clone();
    wrong.reshape(x, &[5, 5]);
    graph.transpose(x, [0, 3]);
    assert!(wrong.validate().unwrap_err().to_string().contains("differ in size"));
    assert!(graph.validate().unwrap_err().to_string().contains("no axis 3"));
}

#[test]
fn splitting_a_graph_with_a_mistake_passes_the_mistake_on() {
    let (mut graph, y) = fprop(&[1, 8, 4, 4], &[4, 8, 3, 3], Conv::new(2));
    let (_, foreign) = fprop(&[1, 8, 4, 4], &[4, 8, 3, 3], Conv::new(2));
    graph.conv_fprop(y, foreign, Conv::new(2));
    graph.pointwise(Pointwise::Relu, &[]);
    let parts = graph.split(DataType::F16);
    assert_eq!(parts.len(), 3);
    assert!(
        parts.iter().all(|part| part.validate().unwrap_err().to_string().contains("another graph"))
    );
}
