use cudnn::{DataType, Graph, GraphBuilder, Layout, Norm, NormInputs, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[8, 64, 1, 1]));
    let scale = graph.tensor("scale", spec(&[1, 64, 1, 1]));
    let y = graph.norm(Norm::Rms, NormInputs { x, scale, bias: None, eps: 1e-3 });
    graph.output("y", y);
    graph
}
