//! A language model cuts text into tokens, which are pieces of words, and holds some numbers for
//! each. A norm rescales each token's numbers to a standard size, and then multiplies them by a
//! learned scale.
//!
//! A layer norm first subtracts their mean. An RMS norm, which Llama uses, does not. Both add a
//! small number, eps, before they take a square root and divide by it.
//!
//! Task: make this an RMS norm. Then look at the scale: its sizes tell cuDNN which numbers are
//! normalised together, here a token's 64.

use cudnn::{DataType, Graph, GraphBuilder, Layout, Norm, NormInputs, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsLast);
    let mut graph = Graph::builder();
    // 8 tokens of 64 numbers each.
    let x = graph.tensor("x", spec(&[8, 64, 1, 1]));
    let scale = graph.tensor("scale", spec(&[1, 64, 1, 1]));
    // TODO: choose the kind.
    let y = graph.norm(Norm::Layer, NormInputs { x, scale, bias: None, eps: 1e-3 });
    graph.output("y", y);
    graph
}

// Hint: `Norm` has the kinds `Layer` and `Rms`.
