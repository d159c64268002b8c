//! A tensor is a block of numbers. Here each is an f16, a float of 16 bits. For images its four
//! sizes are N (images), C (channels), H (rows) and W (columns). cuDNN always lists them in that
//! order.
//!
//! Its strides say how it lies in memory. An axis's stride is the number of elements to skip for
//! one step along that axis.
//!
//! Task: x lies channels last, as a photograph does. One pixel's 8 channels lie side by side, then
//! comes the next pixel of the row, then the next row, and then the next image. Give x those
//! strides. `cargo run --bin cudnn_learn` then grades this file.

use cudnn::{DataType, Graph, GraphBuilder, Layout, Pointwise, TensorSpec};

pub fn answer() -> GraphBuilder {
    // N, C, H, W
    let sizes = [2, 8, 5, 6];
    // TODO: these are the strides of channels first, where each channel is a plane of its own.
    let strides = [240, 30, 6, 1];

    // A graph says what to compute. This one is a ReLU, which turns negative numbers into zeros.
    let mut graph = Graph::builder();
    // A layout is a shorthand for strides, and later exercises use it. Here yours replace it.
    let spec = TensorSpec::new(DataType::F16, &sizes, Layout::ChannelsFirst);
    let x = graph.tensor("x", spec.with_strides(&strides));
    let y = graph.pointwise(Pointwise::Relu, &[x]);
    let y = graph.with_strides(y, &strides);
    graph.output("y", y);
    graph
}

// Hint: One step along C skips 1 element. One step along W skips a whole pixel. How many elements
// has a row, and how many an image?
