//! The bias, SiLU and sums around the `graph` provider's three convolutions, and the order of all.
//!
//! Graphs pass tensors to each other by name.

use cudnn::Layout::{ChannelsFirst, ChannelsLast};
use cudnn::{Conv, DataType, Graph, GraphBuilder, Plan, Pointwise, TensorInfo, TensorSpec};

use super::conv1d::Causal;
use crate::numbers::activation::Activation;
use crate::numbers::dims::Layout;

type Named = (&'static str, TensorSpec);

/// Each step is known by the tensor that it writes. Only channels-first has `row_b`.
const FORWARD: &[&str] = &["row_b", "sum", "y"];
const BACK_THROUGH_SILU: &[&str] = &["row_b", "sum", "dsum"];
const BACKWARD: &[&str] = &["dx", "dw_now", "db_now", "dw", "db"];

/// The plans of each pass, in the order that they run.
pub struct Chains {
    pub forward: Vec<Plan>,
    pub backward: Vec<Plan>,
}

impl Chains {
    /// The convolutions among `plans` write `sum`, `dx` and `dw_now`.
    pub fn in_order(causal: &Causal, plans: &[Plan]) -> Chains {
        let writer =
            |name: &&str| plans.iter().find(|plan| result(plan.graph().tensors()) == *name);
        let chain = |steps: &[&str]| steps.iter().filter_map(writer).cloned().collect();
        let first_steps = if causal.is_silu() { BACK_THROUGH_SILU } else { &[] };
        Chains { forward: chain(FORWARD), backward: chain(&[first_steps, BACKWARD].concat()) }
    }
}

fn result(tensors: &[TensorInfo]) -> &str {
    tensors.last().map_or("", |tensor| &tensor.name)
}

impl Causal {
    /// These convolutions among the graphs that do the rest, in the order that they first run.
    pub fn in_running_order<const N: usize>(
        &self,
        convolutions: [GraphBuilder; N],
    ) -> Vec<GraphBuilder> {
        let mut graphs =
            [&convolutions[..], &self.bias_and_activation(), &self.weight_gradients()].concat();
        let order = [FORWARD, BACK_THROUGH_SILU, BACKWARD].concat();
        graphs.sort_by_key(|graph| order.iter().position(|name| *name == result(graph.tensors())));
        graphs
    }

    /// The graphs that write `sum`, `dx` and `dw_now`. `run_causal_conv1d` explains them.
    pub(super) fn convolutions(&self) -> [GraphBuilder; 3] {
        let [x, w, dsum] = self.graph_operands();
        let conv = || Conv::new(2).pad_unevenly(&[0, self.width - 1], &[0, 0]);
        [
            Graph::function("sum", [&x, &w], |g, [x, w]| g.conv_fprop(x, w, conv())),
            Graph::function("dx", [&dsum, &w], |g, [dy, w]| {
                g.conv_dgrad(dy, w, conv(), x.1.dims())
            }),
            Graph::function("dw_now", [&x, &dsum], |g, [x, dy]| {
                g.conv_wgrad(x, dy, conv(), w.1.dims())
            }),
        ]
    }

    /// x, w, and the gradient before the activation, as images of height 1.
    pub fn graph_operands(&self) -> [Named; 3] {
        let dsum = if self.is_silu() { "dsum" } else { "dy" };
        let w = self.named("w", &[self.sequence.dim, 1, 1, self.width]);
        [self.rows("x"), w, self.rows(dsum)]
    }

    fn is_silu(&self) -> bool {
        self.activation == Activation::Swish
    }

    /// With one channel both layouts are the same memory, and only channels-first always plans.
    fn is_channels_last(&self) -> bool {
        self.layout == Layout::Nhwc && self.sequence.dim > 1
    }

    fn named(&self, name: &'static str, dims: &[u64]) -> Named {
        let layout = if self.is_channels_last() { ChannelsLast } else { ChannelsFirst };
        (name, TensorSpec::new(self.sequence.dtype.into(), dims, layout))
    }

    fn rows(&self, name: &'static str) -> Named {
        let [batch, dim, len] = self.sequence.dims();
        self.named(name, &[batch, dim, 1, len])
    }

    /// The graphs that write `y`, and `dsum` and `row_b` where they are needed.
    fn bias_and_activation(&self) -> Vec<GraphBuilder> {
        let ([batch, dim, len], mut graphs) = (self.sequence.dims(), Vec::new());
        let [sum, dy, b] = if self.is_channels_last() {
            [self.rows("sum"), self.rows("dy"), self.named("b", &[1, dim, 1, 1])]
        } else {
            // Channels first, pointwise engines take only a matrix, so each row gets its own bias.
            let ones = self.named("row_ones", &[batch, dim, 1, 1]);
            let b = self.named("b", &[dim, 1, 1, 1]);
            graphs.push(Graph::function("row_b", [&ones, &b], |g, [ones, b]| {
                g.conv_fprop(ones, b, Conv::new(2))
            }));
            let matrix = |name, columns| self.named(name, &[1, batch * dim, columns]);
            [matrix("sum", len), matrix("dy", len), matrix("row_b", 1)]
        };
        graphs.push(Graph::function("y", [&sum, &b], |g, operands| {
            let t = g.pointwise(Pointwise::Add, &operands);
            if self.is_silu() { g.pointwise(Pointwise::Swish, &[t]) } else { t }
        }));
        if self.is_silu() {
            graphs.push(Graph::function("dsum", [&sum, &b, &dy], |g, [sum, b, dy]| {
                let t = g.pointwise(Pointwise::Add, &[sum, b]);
                g.pointwise(Pointwise::SwishBackward, &[dy, t])
            }));
        }
        graphs
    }

    /// The graphs that write `db_now`, `dw` and `db`.
    fn weight_gradients(&self) -> [GraphBuilder; 3] {
        let ([.., dsum], dim) = (self.graph_operands(), self.sequence.dim);
        // A bias is a filter of one tap, on an input of ones.
        let db_now = Graph::function("db_now", [&self.rows("ones"), &dsum], |g, [ones, dsum]| {
            g.conv_wgrad(ones, dsum, Conv::new(2), &[dim, 1, 1, 1])
        });
        [db_now, self.accumulation("dw", dim * self.width), self.accumulation("db", dim)]
    }

    /// wgrad overwrites, so adding its result to an f32 total is a graph too.
    fn accumulation(&self, total: &str, count: u64) -> GraphBuilder {
        // A lone element plans only as a matrix.
        let dims: &[u64] = if count > 1 { &[1, count, 1, 1] } else { &[1, 1, 1] };
        let operands = [("before", DataType::F32), ("now", self.sequence.dtype.into())];
        let [before, now] = operands.map(|(when, dtype)| {
            (format!("{total}_{when}"), TensorSpec::new(dtype, dims, ChannelsLast))
        });
        Graph::function(total, [&before, &now], |g, both| g.pointwise(Pointwise::Add, &both))
    }
}
