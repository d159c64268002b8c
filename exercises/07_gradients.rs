//! Training lowers the loss, a measure of how wrong the model is. A gradient says how the loss
//! changes with each number of a tensor. dy is the gradient of y, and comes from the next layer.
//!
//! A convolution has three passes, and each computes one of its tensors from the other two. Fprop
//! gives y from x and w. Dgrad gives dx from dy and w. Wgrad gives dw from x and dy. All three take
//! the same padding and stride.
//!
//! Task: compute dw, for a layer whose filter has 3×3 taps. The call is `graph.conv_wgrad(x, dy,
//! conv, &sizes)`, with the filter's sizes.

use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 12, 12]));
    let dy = graph.tensor("dy", spec(&[2, 16, 6, 6]));
    let conv = Conv::new(2).pad(&[1, 1]).stride(&[2, 2]);
    // TODO: put the weight gradient in place of `todo!()`.
    let dw = todo!();
    graph.output("dw", dw);
    graph
}

// Hint: The filter's sizes are K, C, R and S. K is dy's number of channels, and C is x's.
