use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 12, 12]));
    let dy = graph.tensor("dy", spec(&[2, 16, 6, 6]));
    let conv = Conv::new(2).pad(&[1, 1]).stride(&[2, 2]);
    let dw = graph.conv_wgrad(x, dy, conv, &[16, 8, 3, 3]);
    graph.output("dw", dw);
    graph
}
