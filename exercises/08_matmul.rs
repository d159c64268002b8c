//! A matmul multiplies matrices: (batch, M, K) by (batch, K, N) gives (batch, M, N). These letters
//! are not those of images: here K is the length of each sum. For a matrix, `ChannelsFirst` means
//! row after row.
//!
//! cuDNN has no flag that transposes an operand. The sizes always come in that order, and the
//! strides say how the matrix lies in memory.
//!
//! Task: a PyTorch linear layer with 32 inputs and 64 outputs stores its weight as 64 rows of 32
//! numbers. Describe that memory as the second operand.

use cudnn::{DataType, Graph, GraphBuilder, Layout, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsFirst);
    let mut graph = Graph::builder();
    let x = graph.tensor("x", spec(&[1, 16, 32]));
    // TODO: these strides are those of 32 rows of 64 numbers.
    let w = graph.tensor("w", spec(&[1, 32, 64]).with_strides(&[2048, 64, 1]));
    let y = graph.matmul(x, w);
    graph.output("y", y);
    graph
}

// Hint: K counts the inputs, and those lie side by side. One step along N skips a whole stored row.
