use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, Pointwise, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 8, 8]));
    let w = graph.tensor("w", spec(&[16, 8, 3, 3]));
    let sums = graph.conv_fprop(x, w, Conv::new(2).pad(&[1, 1]));
    let y = graph.pointwise(Pointwise::Swish, &[sums]);
    graph.output("y", y);
    graph
}
