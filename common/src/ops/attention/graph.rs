//! Attention's graphs. The lessons explain them.

use cudnn::{Attention, DataType, Dropout, Graph, GraphBuilder, Layout, Tensor, TensorSpec};

use super::problem::{Attend, Mask};
use crate::ops::family::Pass;

impl Attend {
    /// Adds tensors like q, and tensors like k, all ragged if the problem is.
    pub fn inputs<const Q: usize, const K: usize>(
        &self,
        graph: &mut GraphBuilder,
        queries: [&str; Q],
        keys: [&str; K],
    ) -> ([Tensor; Q], [Tensor; K]) {
        let [q_offsets, kv_offsets] = ["q_offsets", "kv_offsets"].map(|name| {
            self.ragged.then(|| graph.tensor(name, column(DataType::I32, self.batch + 1)))
        });
        let mut add = |name, spec, offsets| match offsets {
            Some(offsets) => graph.ragged(name, spec, offsets),
            None => graph.tensor(name, spec),
        };
        (
            queries.map(|name| add(name, self.queries(), q_offsets)),
            keys.map(|name| add(name, self.keys(), kv_offsets)),
        )
    }

    /// The problem's options, with the tensors that they need. `run_attention` spells them out.
    pub fn options(&self, graph: &mut GraphBuilder) -> Attention {
        let mut options = Attention::default();
        (options.mask, options.window) =
            (self.mask.into(), self.window.map(|window| window as u32));
        options.lengths = self.lengths.as_ref().map(|_| {
            ["q_lengths", "kv_lengths"]
                .map(|name| graph.tensor(name, column(DataType::I32, self.batch)))
        });
        options.bias = self.bias.then(|| graph.tensor("bias", self.bias_spec()));
        options.bias_is_fixed = self.fixed_bias;
        let slopes = TensorSpec::new(DataType::F32, &[1, self.heads, 1, 1], Layout::ChannelsFirst);
        options.slopes = self.alibi.then(|| graph.tensor("slopes", slopes));
        options.dropout = (self.dropout > 0.0).then(|| {
            let state = ["dropout_seed", "dropout_offset"]
                .map(|name| graph.tensor(name, column(DataType::I64, 1)));
            Dropout { probability: self.dropout, state, shows_mask: true }
        });
        options.saves_statistics = self.op == Pass::Backward;
        options
    }

    pub fn forward_graph(&self) -> GraphBuilder {
        let mut graph = Graph::builder();
        let (([q], [k, v]), options) =
            (self.inputs(&mut graph, ["q"], ["k", "v"]), self.options(&mut graph));
        let results = graph.attention([q, k, v], &options);
        for (name, result) in
            [("o", Some(results.o)), ("stats", results.statistics), ("kept", results.kept)]
        {
            result.map(|result| graph.output(name, result));
        }
        graph
    }

    pub(super) fn backward_graph(&self) -> GraphBuilder {
        let mut graph = Graph::builder();
        let ([q, o, d_o], [k, v]) = self.inputs(&mut graph, ["q", "o", "do"], ["k", "v"]);
        let (statistics, options) =
            (graph.tensor("stats", self.statistics()), self.options(&mut graph));
        let gradients = graph.attention_backward([q, k, v], [o, statistics, d_o], &options);
        for (name, gradient) in ["dq", "dk", "dv", "dbias"]
            .into_iter()
            .zip(gradients.qkv.into_iter().chain(gradients.bias))
        {
            graph.output(name, gradient);
        }
        graph
    }
}

fn column(dtype: DataType, count: u64) -> TensorSpec {
    TensorSpec::new(dtype, &[count, 1, 1, 1], Layout::ChannelsFirst)
}

impl From<Mask> for cudnn::Mask {
    fn from(mask: Mask) -> cudnn::Mask {
        match mask {
            Mask::None => cudnn::Mask::None,
            Mask::Causal => cudnn::Mask::Causal,
            Mask::BottomRight => cudnn::Mask::BottomRight,
        }
    }
}
