//! The operations that a graph is made of, and the shapes that they produce.

use cudnn_sys::cudnnPointwiseMode_t as RawMode;

use crate::Result;
use crate::descriptor::Named;
use crate::error::require;

/// Whether the filter is flipped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConvMode {
    /// Not flipped. This is what deep learning calls convolution.
    Correlation,
    /// Flipped, as in signal processing.
    Convolution,
}

/// The geometry of a convolution. The group count is not here: it is x's channels over w's.
#[derive(Debug, Clone, PartialEq)]
pub struct Conv {
    pub(super) axes: usize,
    pub(super) pre_pad: Vec<u64>,
    pub(super) post_pad: Vec<u64>,
    pub(super) stride: Vec<u64>,
    pub(super) dilation: Vec<u64>,
    pub(super) mode: ConvMode,
    pub(super) alpha: f64,
}

impl Conv {
    /// A correlation over one to three spatial axes, with no padding, stride or dilation.
    pub fn new(axes: usize) -> Self {
        let (zeros, ones) = (vec![0; axes.min(4)], vec![1; axes.min(4)]);
        Conv {
            axes,
            pre_pad: zeros.clone(),
            post_pad: zeros,
            stride: ones.clone(),
            dilation: ones,
            mode: ConvMode::Correlation,
            alpha: 1.0,
        }
    }

    /// Pads both ends of each axis alike.
    pub fn pad(self, pad: &[u64]) -> Self {
        self.pad_unevenly(pad, pad)
    }

    /// Pads the start and the end of each axis separately.
    pub fn pad_unevenly(self, before: &[u64], after: &[u64]) -> Self {
        Conv { pre_pad: before.to_vec(), post_pad: after.to_vec(), ..self }
    }

    /// Sets the step between outputs.
    pub fn stride(self, stride: &[u64]) -> Self {
        Conv { stride: stride.to_vec(), ..self }
    }

    /// Sets the step between filter taps. 1 is dense.
    pub fn dilation(self, dilation: &[u64]) -> Self {
        Conv { dilation: dilation.to_vec(), ..self }
    }

    /// Sets whether the filter is flipped.
    pub fn mode(self, mode: ConvMode) -> Self {
        Conv { mode, ..self }
    }

    /// Scales the result before it is rounded to its type.
    pub fn alpha(self, alpha: f64) -> Self {
        Conv { alpha, ..self }
    }

    /// The dimensions of y, given those of x and w.
    pub fn output_dims(&self, x: &[u64], w: &[u64]) -> Result<Vec<u64>> {
        let axes = self.axes;
        require!((1..=3).contains(&axes), "a convolution has 1 to 3 spatial axes, not {axes}");
        let rank = axes + 2;
        require!(x.len() == rank && w.len() == rank, "x {x:?} and w {w:?} need {rank} dimensions");
        for (name, values, count, least) in [
            ("x", x, rank, 1),
            ("w", w, rank, 1),
            ("padding", &self.pre_pad, axes, 0),
            ("padding", &self.post_pad, axes, 0),
            ("stride", &self.stride, axes, 1),
            ("dilation", &self.dilation, axes, 1),
        ] {
            let fits = values.iter().all(|value| (least..=i32::MAX as u64).contains(value));
            require!(
                values.len() == count && fits,
                "{name} {values:?} needs {count} values from {least} to {}",
                i32::MAX
            );
        }
        require!(self.alpha.is_finite(), "alpha is {}", self.alpha);
        require!(
            x[1].is_multiple_of(w[1]) && w[0].is_multiple_of(x[1] / w[1]),
            "the channels of x {x:?} and w {w:?} do not divide into groups"
        );
        let mut y = vec![x[0], w[0]];
        for axis in 0..axes {
            let padded = x[axis + 2] + self.pre_pad[axis] + self.post_pad[axis];
            let dilated = (w[axis + 2] - 1) * self.dilation[axis] + 1;
            require!(dilated <= padded, "the filter spans {dilated} of a padded image of {padded}");
            y.push((padded - dilated) / self.stride[axis] + 1);
        }
        Ok(y)
    }
}

/// An element-by-element operation. An operand's dimensions of size 1 are broadcast.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Pointwise {
    /// a + b
    Add,
    /// `alpha`·a + `alpha2`·b
    ScaledAdd {
        /// The factor of the first operand.
        alpha: f64,
        /// The factor of the second.
        alpha2: f64,
    },
    /// a − b
    Sub,
    /// a·b
    Mul,
    /// The smaller of a and b.
    Min,
    /// The larger of a and b.
    Max,
    /// a, which converts its type.
    Identity,
    /// max(a, 0)
    Relu,
    /// a, limited to a range. cuDNN calls this a ReLU with clips.
    Clamp {
        /// The least result.
        low: f64,
        /// The greatest.
        high: f64,
    },
    /// 1 / (1 + e⁻ᵃ)
    Sigmoid,
    /// a·sigmoid(a), also called SiLU.
    Swish,
    /// a·Φ(a), with the exact normal distribution.
    Gelu,
    /// Given dy and the input x of a ReLU, dx.
    ReluBackward,
    /// Given dy and the input x of a swish, dx.
    SwishBackward,
}

impl Pointwise {
    pub(super) fn raw(self) -> Named<RawMode> {
        macro_rules! mode {
            ($name:ident) => {
                pastey::paste!(Named(RawMode::[<CUDNN_POINTWISE_ $name>], stringify!($name)))
            };
        }
        match self {
            Pointwise::Add | Pointwise::ScaledAdd { .. } => mode!(ADD),
            Pointwise::Sub => mode!(SUB),
            Pointwise::Mul => mode!(MUL),
            Pointwise::Min => mode!(MIN),
            Pointwise::Max => mode!(MAX),
            Pointwise::Identity => mode!(IDENTITY),
            Pointwise::Relu | Pointwise::Clamp { .. } => mode!(RELU_FWD),
            Pointwise::Sigmoid => mode!(SIGMOID_FWD),
            Pointwise::Swish => mode!(SWISH_FWD),
            Pointwise::Gelu => mode!(GELU_FWD),
            Pointwise::ReluBackward => mode!(RELU_BWD),
            Pointwise::SwishBackward => mode!(SWISH_BWD),
        }
    }

    pub(super) fn operands(self) -> usize {
        use Pointwise::*;
        match self {
            Identity | Relu | Clamp { .. } | Sigmoid | Swish | Gelu => 1,
            _ => 2,
        }
    }

    pub(super) fn is_backward(self) -> bool {
        matches!(self, Pointwise::ReluBackward | Pointwise::SwishBackward)
    }

    /// The numbers that are part of the operation itself.
    pub(super) fn constants(self) -> Vec<f64> {
        match self {
            Pointwise::ScaledAdd { alpha, alpha2 } => vec![alpha, alpha2],
            Pointwise::Clamp { low, high } => vec![low, high],
            _ => Vec::new(),
        }
    }
}

/// Which of x, w and y a convolution computes from the other two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Fprop,
    Dgrad,
    Wgrad,
}

#[derive(Debug, Clone)]
pub(super) enum Kind {
    Conv(Pass, Conv),
    Pointwise(Pointwise),
    Sum,
    MaxAbs,
}

/// One operation. Tensors are indices into the graph's list.
#[derive(Debug, Clone)]
pub(super) struct Operation {
    pub kind: Kind,
    pub inputs: Vec<usize>,
    pub output: usize,
}

impl Operation {
    pub fn tag(&self) -> &'static str {
        match self.kind {
            Kind::Conv(Pass::Fprop, _) => "ConvFwd",
            Kind::Conv(Pass::Dgrad, _) => "ConvBwdData",
            Kind::Conv(Pass::Wgrad, _) => "ConvBwdFilter",
            Kind::Pointwise(mode) => mode.raw().1,
            Kind::Sum | Kind::MaxAbs => "Reduction",
        }
    }

    /// A convolution's x, w and y, whichever of them it computes.
    pub fn conv_tensors(&self) -> Option<[usize; 3]> {
        let (Kind::Conv(pass, _), &[first, second]) = (&self.kind, &self.inputs[..]) else {
            return None;
        };
        Some(match pass {
            Pass::Fprop => [first, second, self.output],
            Pass::Dgrad => [self.output, second, first],
            Pass::Wgrad => [first, self.output, second],
        })
    }

    /// Everything that decides what it computes. Stored keys depend on this text staying as it is.
    pub fn key(&self) -> String {
        let settings = match &self.kind {
            Kind::Conv(_, conv) => format!(
                "{:?} {:?} {:?} {:?} flip={} alpha={}",
                conv.pre_pad,
                conv.post_pad,
                conv.stride,
                conv.dilation,
                conv.mode == ConvMode::Convolution,
                conv.alpha
            ),
            Kind::Pointwise(mode) => format!("{:?}", mode.constants()),
            Kind::Sum => "sum".to_owned(),
            Kind::MaxAbs => "amax".to_owned(),
        };
        format!("{} {:?}->{} {settings}", self.tag(), self.inputs, self.output)
    }
}
