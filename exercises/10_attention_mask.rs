//! Attention gives each query a weighted mean of the values v. The weights come from comparing the
//! query with each key. Several heads do this side by side, so all three tensors are (batch, heads,
//! tokens, head size).
//!
//! A mask hides keys from a query. In a language model, a token may see itself and the tokens
//! before it. With `Mask::Causal`, query i sees the keys 0 to i. `Mask::BottomRight` counts from
//! the end, so that the last query sees every key.
//!
//! Task: the model has read 32 tokens, and now takes 32 more. So there are 64 keys, and the 32
//! queries are the last 32 tokens. Let each query see all the keys up to its own.

use cudnn::{Attention, DataType, Graph, GraphBuilder, Layout, Mask, TensorSpec};

pub fn answer() -> GraphBuilder {
    let spec = |sizes: &[u64]| TensorSpec::new(DataType::F16, sizes, Layout::ChannelsFirst);
    let mut graph = Graph::builder();
    let q = graph.tensor("q", spec(&[1, 2, 32, 64]));
    let k = graph.tensor("k", spec(&[1, 2, 64, 64]));
    let v = graph.tensor("v", spec(&[1, 2, 64, 64]));
    let mut options = Attention::default();
    // TODO: choose the mask.
    options.mask = Mask::None;
    let o = graph.attention([q, k, v], &options).o;
    graph.output("o", o);
    graph
}

// Hint: The first query is token 32, so it must see 33 keys.
