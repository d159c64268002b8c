//! Several operations in one graph can run as one kernel, which is one program on the GPU. That is
//! fusion.
//!
//! A result that is no output is virtual. It stays inside the kernel and is never written to
//! memory, and that is where the time is saved.
//!
//! Task: add the bias to the convolution's result, and then apply a ReLU. Both are pointwise, which
//! means that they work element by element: `graph.pointwise(Pointwise::Add, &[a, b])` returns a
//! sum. The bias has one value for each channel. Its axes of size 1 are repeated to fit.

use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, Pointwise, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 8, 8]));
    let w = graph.tensor("w", spec(&[16, 8, 3, 3]));
    let bias = graph.tensor("bias", spec(&[1, 16, 1, 1]));
    let sums = graph.conv_fprop(x, w, Conv::new(2).pad(&[1, 1]));
    // TODO: compute y from the sums and the bias.
    let y = sums;
    graph.output("y", y);
    graph
}

// Hint: Give the sum a name, and pass it to a ReLU like that of the first exercise.
