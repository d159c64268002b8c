use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 12, 12]));
    let w = graph.tensor("w", spec(&[16, 8, 5, 3]));
    let conv = Conv::new(2).pad(&[2, 1]);
    let y = graph.conv_fprop(x, w, conv);
    graph.output("y", y);
    graph
}
