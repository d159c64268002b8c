//! A grouped convolution cuts the channels into groups. Each output channel reads only the input
//! channels of its own group, which saves work.
//!
//! cuDNN has no setting for the groups. It divides x's channels by the filter's second size.
//!
//! Task: make this a convolution of 4 groups. y keeps its 16 channels.

use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 32, 8, 8]));
    // TODO: change the filter's sizes.
    let w = graph.tensor("w", spec(&[16, 32, 3, 3]));
    let y = graph.conv_fprop(x, w, Conv::new(2).pad(&[1, 1]));
    graph.output("y", y);
    graph
}

// Hint: The filter's second size is the number of input channels in one group.
