//! cuDNN has many engines, and each is a family of kernels that can run certain graphs. A plan is
//! one engine, set up for one graph. If every engine refuses a graph, it has no plan and cannot
//! run, though its arithmetic is right.
//!
//! This graph ends in a swish, which is a smooth kind of ReLU. cuDNN calls the steps after a
//! convolution its epilogue. It calls channels first NCHW, and channels last NHWC.
//!
//! Task: run `cudnn_learn` on this file as it is, and read why the engines refuse it. Each has its
//! own words, so look for what they have in common. Then mend the graph without changing what it
//! computes.

use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, Pointwise, TensorSpec};

pub fn answer() -> GraphBuilder {
    // TODO: one word in this line is the cause.
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsFirst);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 8, 8]));
    let w = graph.tensor("w", spec(&[16, 8, 3, 3]));
    let sums = graph.conv_fprop(x, w, Conv::new(2).pad(&[1, 1]));
    let y = graph.pointwise(Pointwise::Swish, &[sums]);
    graph.output("y", y);
    graph
}

// Hint: The engines that fuse a swish want `Layout::ChannelsLast`.
