//! A convolution slides a small filter over an image. At each place it multiplies the pixels by the
//! filter's weights, and adds the products.
//!
//! The filter's sizes are K (output channels), C (input channels), R (rows) and S (columns). It
//! must fit inside the image, so the result is smaller than the image. Padding adds zeros around
//! the image to make up for that.
//!
//! Task: pad the image so that y is 12×12, as x is.

use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 12, 12]));
    let w = graph.tensor("w", spec(&[16, 8, 5, 3]));
    // The 2 is the number of axes that the filter slides along: H and W.
    // TODO: choose the padding.
    let conv = Conv::new(2).pad(&[0, 0]);
    // Fprop is cuDNN's name for the forward convolution.
    let y = graph.conv_fprop(x, w, conv);
    graph.output("y", y);
    graph
}

// Hint: A filter of 5 rows reaches 2 rows to each side of its centre. `pad` takes the zeros at each
// end of H, and those at each end of W.
