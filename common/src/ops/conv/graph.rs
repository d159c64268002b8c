//! A convolution in cuDNN's terms.

use cudnn::{Conv, ConvMode, Graph, GraphBuilder, TensorSpec};

use super::problem::{Mode, Op, Problem};
use crate::numbers::dtype::DType;
use crate::{Invalid, require};

impl Problem {
    pub fn x(&self) -> TensorSpec {
        self.spec("x")
    }

    pub fn w(&self) -> TensorSpec {
        self.spec("w")
    }

    pub fn y(&self) -> TensorSpec {
        self.spec("y")
    }

    /// A tensor with one value for each channel of y, as a bias has. It is f32 beside 8-bit tensors.
    pub fn channels(&self) -> TensorSpec {
        let mut dims = vec![1; self.output.len()];
        dims[1] = self.y().dims()[1];
        self.layout.spec(if self.dtype.bytes() == 1 { DType::F32 } else { self.dtype }, &dims)
    }

    /// Refuses another operation than fprop, for a lesson that fuses onto that.
    pub fn require_fprop(&self) -> Result<(), Invalid> {
        require!(self.op == Op::Fprop, "--op {}: this lesson fuses onto fprop only", self.op);
        Ok(())
    }

    /// Its padding, stride, dilation, mode and alpha.
    pub fn conv(&self) -> Conv {
        let mode = if self.mode == Mode::Convolution {
            ConvMode::Convolution
        } else {
            ConvMode::Correlation
        };
        let conv = Conv::new(self.pad.len()).pad_unevenly(&self.pad, &self.post_pad);
        conv.stride(&self.stride).dilation(&self.dilation).mode(mode).alpha(self.alpha)
    }

    /// The one-operation graph that `run_from_heuristics` builds step by step.
    pub fn graph(&self) -> GraphBuilder {
        let [first, second, result] = self.op.tensors().map(|name| (name, self.spec(name)));
        Graph::function(result.0, [&first, &second], |graph, [a, b]| match self.op {
            Op::Fprop => graph.conv_fprop(a, b, self.conv()),
            Op::Dgrad => graph.conv_dgrad(a, b, self.conv(), self.x().dims()),
            Op::Wgrad => graph.conv_wgrad(a, b, self.conv(), self.w().dims()),
        })
    }
}
