//! A pooling: its flags, shapes and graphs.

use clap::Args;
use cudnn::{Graph, GraphBuilder, Pool, Pooling, TensorSpec};
use serde::Serialize;

use crate::numbers::dims::{Layout, Sizes, element_count};
use crate::numbers::dtype::DType;
use crate::ops::family::{Pass, require_float, require_sizes};
use crate::{Invalid, require};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Max,
    Average,
}

crate::spelled!(Kind { Max: "max", Average: "avg" "average" "mean" });

/// y has the greatest or the mean of each window of x, and dx is the gradient for a given dy.
#[derive(Debug, Clone, PartialEq, Serialize, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct Pooled {
    /// max, or avg, which counts padding as zeros
    #[arg(long, default_value = "max")]
    pub kind: Kind,
    /// N, C and two or three spatial sizes
    #[arg(long, value_name = "SIZES", default_value = "8,64,56,56")]
    pub input: Sizes,
    /// One size, or one for each spatial axis
    #[arg(long, value_name = "SIZES", default_value = "2")]
    pub window: Sizes,
    /// The step between windows [default: the window]
    #[arg(long, value_name = "SIZES")]
    pub stride: Option<Sizes>,
    /// Padding on both sides
    #[arg(long, value_name = "SIZES", default_value = "0")]
    pub pad: Sizes,
    /// f32, f16 or bf16
    #[arg(long, default_value = "f16")]
    pub dtype: DType,
    /// nchw or nhwc
    #[arg(long, default_value = "nhwc")]
    pub layout: Layout,
    /// forward, or backward, which runs both passes
    #[arg(long, default_value = "backward")]
    pub op: Pass,
}

impl Pooled {
    /// Tests it, and gives each list a value for every axis.
    pub(super) fn checked(mut self) -> Result<Self, Invalid> {
        let (input, axes) = (&self.input, self.input.0.len().saturating_sub(2));
        require!(
            (2..=3).contains(&axes),
            "--input {input}: expected N, C and two or three spatial sizes"
        );
        require!(element_count(&input.0).is_some(), "--input {input}: its size overflows 64 bits");
        input.0.iter().try_for_each(|&size| require_sizes(&[("input", size)], i32::MAX as u64))?;
        let stride = self.stride.get_or_insert(self.window.clone());
        for (flag, sizes) in
            [("window", &mut self.window), ("stride", stride), ("pad", &mut self.pad)]
        {
            require!(
                [1, axes].contains(&sizes.0.len()),
                "--{flag} {sizes}: expected 1 or {axes} values"
            );
            require!(
                sizes.0.iter().all(|&size| size <= 1 << 20),
                "--{flag} {sizes}: the most is 2²⁰"
            );
            sizes.0.resize(axes, sizes.0[0]);
        }
        require_float(self.dtype, self.layout)?;
        self.pooling().output_dims(&self.input.0).map_err(|error| Invalid(error.to_string()))?;
        require!(
            self.indices().is_none() || self.pooling().can_be_indexed(),
            "--window {}: the backward pass needs indices of one signed byte, which name at most {} places. --op forward has no such limit",
            self.window,
            Pooling::MOST_INDEXED
        );
        Ok(self)
    }

    pub fn pooling(&self) -> Pooling {
        Pooling {
            pool: if self.kind == Kind::Max { Pool::Max } else { Pool::Average },
            window: self.window.0.clone(),
            stride: self.stride.as_ref().unwrap_or(&self.window).0.clone(),
            pad: self.pad.0.clone(),
        }
    }

    pub fn x(&self) -> TensorSpec {
        self.layout.spec(self.dtype, &self.input.0)
    }

    pub fn y(&self) -> TensorSpec {
        let dims = self.pooling().output_dims(&self.input.0).unwrap_or_default();
        self.layout.spec(self.dtype, &dims)
    }

    /// Where in its window each maximum was. Only a backward pass of max pooling needs that.
    pub fn indices(&self) -> Option<TensorSpec> {
        let is_needed = self.kind == Kind::Max && self.op == Pass::Backward;
        is_needed.then(|| self.layout.spec(DType::I8, self.y().dims()))
    }

    /// `run_pooling` explains them.
    pub(super) fn passes(&self) -> Vec<GraphBuilder> {
        let (mut forward, mut backward, pooling) =
            (Graph::builder(), Graph::builder(), self.pooling());
        let x = forward.tensor("x", self.x());
        if self.indices().is_some() {
            let [y, indices] = forward.pool_with_indices(x, &pooling);
            forward.output("y", y).output("indices", indices);
        } else {
            let y = forward.pool(x, &pooling);
            forward.output("y", y);
        }
        let dy = backward.tensor("dy", self.y());
        let indices = self.indices().map(|spec| backward.tensor("indices", spec));
        let dx = backward.pool_backward(dy, indices, &pooling, &self.input.0);
        backward.output("dx", dx);
        [forward].into_iter().chain((self.op == Pass::Backward).then_some(backward)).collect()
    }
}
