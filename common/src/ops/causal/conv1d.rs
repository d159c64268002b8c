//! One causal conv1d: its shape, and its formula as a graph.

use cudnn::causal::{self, Conv1d, WeightOrder};

use cudnn::{DataType, Graph, GraphBuilder, Pointwise};
use verify::{Draw, Draws, Hints};

use super::sequence::{self, Sequence, taps};
use crate::numbers::activation::Activation;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::Pass;
use crate::ops::problem::{AnyProblem, Work, by_name};
use crate::{Invalid, require};

/// On exact inputs the bias lifts every sum to where SiLU changes nothing, to within 1e-9.
const EXACT_BIAS: f64 = 40.0;
const EXACT_TAPS: u64 = 16;

/// y = activation(b + conv(x, w)), and the gradients for a given dy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Causal {
    pub sequence: Sequence,
    pub width: u64,
    /// `Nchw` is NCW, and `Nhwc` is NWH.
    pub layout: Layout,
    /// `Identity` or `Swish`.
    pub activation: Activation,
}

impl Causal {
    pub fn conv1d(&self) -> Conv1d {
        let layout =
            if self.layout == Layout::Nhwc { causal::Layout::Nwh } else { causal::Layout::Ncw };
        let activation = if self.activation == Activation::Swish {
            causal::Activation::Silu
        } else {
            causal::Activation::Identity
        };
        Conv1d { sizes: self.sequence.sizes(), width: self.width, layout, activation }
    }

    pub fn checked(self) -> Result<Self, Invalid> {
        require!(
            matches!(self.layout, Layout::Nchw | Layout::Nhwc),
            "--layout {}: the layouts are ncw and nwh",
            self.layout
        );
        require!(
            matches!(self.activation, Activation::Identity | Activation::Swish),
            "--activation {}: the activations are identity and silu",
            self.activation
        );
        // Only the FFT calls and graphs take more taps than our kernels.
        let is_for_fft = self.width.is_power_of_two() && self.width <= causal::MAX_FFT_WIDTH;
        let conv = Conv1d { width: if is_for_fft { 1 } else { self.width }, ..self.conv1d() };
        conv.validate().map(|()| self).map_err(|error| Invalid(error.to_string()))
    }

    pub fn layout_name(&self) -> &'static str {
        if self.layout == Layout::Nhwc { "nwh" } else { "ncw" }
    }

    /// The order in which our own kernels take the weights: (K, D) for NWH.
    pub fn weight_order(&self) -> WeightOrder {
        if self.layout == Layout::Nhwc {
            WeightOrder::TapsFirst
        } else {
            WeightOrder::ChannelsFirst
        }
    }

    pub(super) fn activation_name(&self) -> &'static str {
        if self.activation == Activation::Swish { "silu" } else { "identity" }
    }

    /// All that it computes, as one graph that no engine runs.
    pub(super) fn describe(&self, order: WeightOrder, pass: Pass) -> GraphBuilder {
        let (Sequence { dim, dtype, .. }, dims, mut graph) =
            (self.sequence, self.sequence.dims(), Graph::builder());
        let ([of_channel, of_tap], conv) =
            (self.weight_strides(order), || sequence::causal(self.width));
        let filters = Layout::Nchw
            .spec(dtype, &[dim, 1, self.width])
            .with_strides(&[of_channel, of_channel, of_tap]);
        let x = graph.tensor("x", self.layout.spec(dtype, &dims));
        let (w, b) = (
            graph.tensor("w", filters.clone()),
            graph.tensor("b", Layout::Nchw.spec(dtype, &[1, dim, 1])),
        );
        let sum = graph.conv_fprop(x, w, conv());
        let (t, is_silu) =
            (graph.pointwise(Pointwise::Add, &[sum, b]), self.activation == Activation::Swish);
        let y = if is_silu { graph.pointwise(Pointwise::Swish, &[t]) } else { t };
        graph.output("y", y);
        if pass == Pass::Backward {
            let dy = graph.tensor("dy", self.layout.spec(dtype, &dims));
            let dt = if is_silu { graph.pointwise(Pointwise::SwishBackward, &[dy, t]) } else { dy };
            let (dx, dw) = (
                graph.conv_dgrad(dt, w, conv(), &dims),
                graph.conv_wgrad(x, dt, conv(), filters.dims()),
            );
            let (dw, db) = (graph.with_strides(dw, filters.strides()), graph.sum(dt, &[1, dim, 1]));
            graph.output("dx", dx).output_as("dw", dw, DataType::F32).output_as(
                "db",
                db,
                DataType::F32,
            );
        }
        graph
    }

    /// Those of w as (D, K).
    pub fn weight_strides(&self, order: WeightOrder) -> [u64; 2] {
        if order == WeightOrder::TapsFirst { [1, self.sequence.dim] } else { [self.width, 1] }
    }

    pub(super) fn hints_for(&self, order: WeightOrder) -> Hints {
        let Sequence { dim, dtype, .. } = self.sequence;
        let filters = |dtype| {
            Layout::Nchw.spec(dtype, &[dim, self.width]).with_strides(&self.weight_strides(order))
        };
        let channels = |dtype| Layout::Nchw.spec(dtype, &[dim]);
        Hints {
            storages: by_name([
                ("w", filters(dtype)),
                ("dw", filters(DType::F32)),
                ("b", channels(dtype)),
                ("db", channels(DType::F32)),
            ]),
            draws: by_name([
                ("x", Draws::new(Draw::Normal(1.0), Draw::Signs)),
                ("w", taps(self.width, EXACT_TAPS)),
                ("b", Draws::new(Draw::Normal(1.0), Draw::Given(vec![EXACT_BIAS]))),
                ("dy", self.sequence.gradient_draws()),
            ]),
            constants: by_name([
                ("ones", 1.0),
                ("row_ones", 1.0),
                ("dw_before", 0.0),
                ("db_before", 0.0),
            ]),
            ..Hints::default()
        }
    }
}

impl AnyProblem for Causal {
    fn flags(&self) -> String {
        format!(
            "{} --width {} --layout {} --activation {}",
            self.sequence.flags(),
            self.width,
            self.layout_name(),
            self.activation_name()
        )
    }

    fn json(&self) -> serde_json::Value {
        let mut json = self.sequence.json();
        (json["width"], json["layout"], json["activation"]) =
            (self.width.into(), self.layout_name().into(), self.activation_name().into());
        json
    }

    fn work(&self) -> Work {
        Work::Bytes(2.0 * self.sequence.bytes())
    }

    fn graphs(&self) -> Vec<GraphBuilder> {
        self.in_running_order(self.convolutions())
    }

    fn formula(&self) -> Vec<GraphBuilder> {
        vec![self.describe(WeightOrder::ChannelsFirst, Pass::Backward)]
    }

    fn hints(&self) -> Hints {
        self.hints_for(WeightOrder::ChannelsFirst)
    }
}
