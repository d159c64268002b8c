//! Attention's graphs. The lessons explain them.

use std::collections::HashMap;

use cudnn::{Attention, DataType, Dropout, Graph, GraphBuilder, Layout, Tensor, TensorSpec};
use itertools::Itertools;

use super::problem::{Attend, Mask};
use crate::ops::family::Pass;

impl Attend {
    /// Adds some of q, k, v, o and do, all ragged if the problem is.
    pub fn inputs<const N: usize>(
        &self,
        graph: &mut GraphBuilder,
        names: [&str; N],
    ) -> [Tensor; N] {
        let offsets =
            names.iter().filter(|_| self.ragged).map(|name| self.offsets_of(name)).unique();
        let offsets: HashMap<_, _> =
            offsets.map(|name| (name, graph.tensor(name, self.offsets()))).collect();
        names.map(|name| match offsets.get(self.offsets_of(name)) {
            Some(&offsets) => graph.ragged(name, self.spec(name), offsets),
            None => graph.tensor(name, self.spec(name)),
        })
    }

    pub fn offsets(&self) -> TensorSpec {
        column(DataType::I32, self.batch + 1)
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
        options.slopes = self.alibi.then(|| graph.tensor("slopes", slopes.clone()));
        (options.softcap, options.sinks) =
            (self.softcap, self.sinks.then(|| graph.tensor("sinks", slopes)));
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
        let ([q, k, v], mut options) =
            (self.inputs(&mut graph, ["q", "k", "v"]), self.options(&mut graph));
        let needs_own = self.ragged && self.value_dim.is_some();
        options.offsets_of_o = needs_own.then(|| graph.tensor("o_offsets", self.offsets()));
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
        let [q, o, d_o, k, v] = self.inputs(&mut graph, ["q", "o", "do", "k", "v"]);
        let (statistics, options) =
            (graph.tensor("stats", self.statistics()), self.options(&mut graph));
        let gradients = graph.attention_backward([q, k, v], [o, statistics, d_o], &options);
        let all = gradients.qkv.map(Some).into_iter().chain([gradients.bias, gradients.sinks]);
        for (name, gradient) in ["dq", "dk", "dv", "dbias", "dsinks"].into_iter().zip(all) {
            gradient.map(|gradient| graph.output(name, gradient));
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
