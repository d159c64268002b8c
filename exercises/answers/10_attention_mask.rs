use cudnn::{Attention, DataType, Graph, GraphBuilder, Layout, Mask, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsFirst);
    let mut graph = Graph::builder();
    let q = graph.tensor("q", spec(&[1, 2, 32, 64]));
    let k = graph.tensor("k", spec(&[1, 2, 64, 64]));
    let v = graph.tensor("v", spec(&[1, 2, 64, 64]));
    let mut options = Attention::default();
    options.mask = Mask::BottomRight;
    let o = graph.attention([q, k, v], &options).o;
    graph.output("o", o);
    graph
}
