//! A convolution's stride is how far the filter moves between two results. It has nothing to do
//! with a tensor's strides in memory.
//!
//! Each weight of the filter is a tap. The dilation is how far apart the taps lie on the image, so
//! it lets a small filter see a wide area.
//!
//! Task: compute a result at every second pixel, with the 3×3 taps spread over 7×7 pixels.

use cudnn::{Conv, DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[2, 8, 16, 16]));
    let w = graph.tensor("w", spec(&[16, 8, 3, 3]));
    // TODO: the padding is right. Add the stride and the dilation.
    let conv = Conv::new(2).pad(&[3, 3]);
    let y = graph.conv_fprop(x, w, conv);
    graph.output("y", y);
    graph
}

// Hint: `Conv` has the methods `stride` and `dilation`, which are called as `pad` is. Three taps at
// the pixels 0, d and 2d cover 2d + 1 pixels.
