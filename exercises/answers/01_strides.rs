use cudnn::{DataType, Graph, GraphBuilder, Layout, Pointwise, TensorSpec};

pub fn answer() -> GraphBuilder {
    let sizes = [2, 8, 5, 6];
    let strides = [240, 1, 48, 8];

    let mut graph = Graph::builder();
    let spec = TensorSpec::new(DataType::F16, &sizes, Layout::ChannelsFirst);
    let x = graph.tensor("x", spec.with_strides(&strides));
    let y = graph.pointwise(Pointwise::Relu, &[x]);
    let y = graph.with_strides(y, &strides);
    graph.output("y", y);
    graph
}
