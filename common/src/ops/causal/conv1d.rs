//! The shape of one causal conv1d.

use cudnn::causal::{self, Conv1d, WeightOrder};

use super::sequence::Sequence;
use crate::numbers::activation::Activation;
use crate::numbers::dims::Layout;
use crate::{Invalid, require};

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
        self.conv1d().validate().map(|()| self).map_err(|error| Invalid(error.to_string()))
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
}
