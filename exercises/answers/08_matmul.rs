use cudnn::{DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsFirst);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[1, 16, 32]));
    let w = graph.tensor("w", spec(&[1, 32, 64]).with_strides(&[2048, 1, 32]));
    let y = graph.matmul(x, w);
    graph.output("y", y);
    graph
}
