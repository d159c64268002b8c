//! A convolution in cuDNN's terms.

use cudnn::{Conv, ConvMode, Graph, GraphBuilder, TensorSpec};

use super::problem::{Mode, Op, Problem};

impl Problem {
    pub fn x(&self) -> TensorSpec {
        self.storage("x").spec()
    }

    pub fn w(&self) -> TensorSpec {
        self.storage("w").spec()
    }

    pub fn y(&self) -> TensorSpec {
        self.storage("y").spec()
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
        let [first, second, result] =
            self.op.tensors().map(|name| (name, self.storage(name).spec()));
        Graph::function(result.0, [&first, &second], |graph, [a, b]| match self.op {
            Op::Fprop => graph.conv_fprop(a, b, self.conv()),
            Op::Dgrad => graph.conv_dgrad(a, b, self.conv(), self.x().dims()),
            Op::Wgrad => graph.conv_wgrad(a, b, self.conv(), self.w().dims()),
        })
    }
}
