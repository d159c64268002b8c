//! Convolution, and its two gradients.

use std::any::Any;

use cudnn_sys::cudnnConvolutionMode_t as RawMode;
use itertools::izip;

use super::builder::GraphBuilder;
use super::node::{Inferred, Node, Operation, Port};
use super::op::{ConvMode, ConvPass, Op};
use super::tensor::{Tensor, TensorInfo, TensorRole};
use crate::descriptor::{Attribute, Descriptor, Kind, Named, attr, kind, signed};
use crate::error::require;
use crate::{Cudnn, DataType, Result};

/// The geometry of a convolution. The group count is not here: it is x's channels over w's.
#[derive(Debug, Clone, PartialEq)]
pub struct Conv {
    axes: usize,
    pub(super) pre_pad: Vec<u64>,
    post_pad: Vec<u64>,
    pub(crate) stride: Vec<u64>,
    pub(super) dilation: Vec<u64>,
    pub(crate) mode: ConvMode,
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

impl GraphBuilder {
    /// y, from x and w.
    pub fn conv_fprop(&mut self, x: Tensor, w: Tensor, conv: Conv) -> Tensor {
        self.add::<1>(Convolution { pass: Pass::Fprop, conv }, [x, w])[0]
    }

    /// dx, from dy and w. With a stride, several sizes of x give the same y, so `x_dims` is needed.
    pub fn conv_dgrad(&mut self, dy: Tensor, w: Tensor, conv: Conv, x_dims: &[u64]) -> Tensor {
        self.add::<1>(Convolution { pass: Pass::Dgrad { x: x_dims.to_vec() }, conv }, [dy, w])[0]
    }

    /// dw, from x and dy.
    pub fn conv_wgrad(&mut self, x: Tensor, dy: Tensor, conv: Conv, w_dims: &[u64]) -> Tensor {
        self.add::<1>(Convolution { pass: Pass::Wgrad { w: w_dims.to_vec() }, conv }, [x, dy])[0]
    }

    /// The first convolution's padding, at the start and at the end of each axis.
    pub(crate) fn padding(&self) -> Option<[&[u64]; 2]> {
        self.geometry().map(|conv| [&conv.pre_pad[..], &conv.post_pad])
    }

    /// The first convolution's.
    pub(crate) fn geometry(&self) -> Option<&Conv> {
        let mut operations = self.nodes.iter().map(|node| &*node.operation as &dyn Any);
        operations.find_map(|any| any.downcast_ref()).map(|Convolution { conv, .. }| conv)
    }

    /// Whether its filter would not fit, were each axis padded at its end as at its start.
    pub(crate) fn needs_its_end_padding(&self) -> bool {
        self.geometry().zip(self.first_convolution()).is_some_and(|(conv, [x, w, _])| {
            izip!(&x.spec.dims()[2..], &w.spec.dims()[2..], &conv.pre_pad, &conv.dilation)
                .any(|(size, taps, pad, dilation)| size + 2 * pad <= (taps - 1) * dilation)
        })
    }

    /// The x, w and y of the first convolution, whichever of them it computes.
    pub(crate) fn first_convolution(&self) -> Option<[&TensorInfo; 3]> {
        let of = |node: &Node| {
            let Convolution { pass, .. } = (&*node.operation as &dyn Any).downcast_ref()?;
            let (first, second, result) = (node.inputs[0]?, node.inputs[1]?, node.outputs[0]);
            Some(match pass {
                Pass::Fprop => [first, second, result],
                Pass::Dgrad { .. } => [result, second, first],
                Pass::Wgrad { .. } => [first, result, second],
            })
        };
        Some(self.nodes.iter().find_map(of)?.map(|index| &self.tensors[index]))
    }
}

/// Which of x, w and y is computed from the other two. A gradient is told its sizes.
#[derive(Debug)]
enum Pass {
    Fprop,
    Dgrad { x: Vec<u64> },
    Wgrad { w: Vec<u64> },
}

#[derive(Debug)]
struct Convolution {
    pass: Pass,
    conv: Conv,
}

impl Convolution {
    /// The attributes are alpha, beta, the geometry, both operands and the result.
    fn names(&self) -> (Kind, [Attribute; 6]) {
        macro_rules! attributes {
            ($pass:ident: $($name:ident)*) => {
                pastey::paste!([$(attr!([<OPERATION_CONVOLUTION_ $pass _ $name>])),*])
            };
        }
        match self.pass {
            Pass::Fprop => (
                kind!(OPERATION_CONVOLUTION_FORWARD),
                attributes!(FORWARD: ALPHA BETA CONV_DESC X W Y),
            ),
            Pass::Dgrad { .. } => (
                kind!(OPERATION_CONVOLUTION_BACKWARD_DATA),
                attributes!(BWD_DATA: ALPHA BETA CONV_DESC DY W DX),
            ),
            Pass::Wgrad { .. } => (
                kind!(OPERATION_CONVOLUTION_BACKWARD_FILTER),
                attributes!(BWD_FILTER: ALPHA BETA CONV_DESC X DY DW),
            ),
        }
    }
}

impl Operation for Convolution {
    fn described(&self) -> Option<Op> {
        let Conv { pre_pad: pad, stride, dilation, mode, alpha, .. } = self.conv.clone();
        let pass = match self.pass {
            Pass::Fprop => ConvPass::Fprop,
            Pass::Dgrad { .. } => ConvPass::Dgrad,
            Pass::Wgrad { .. } => ConvPass::Wgrad,
        };
        Some(Op::Convolution { pass, pad, stride, dilation, mode, alpha })
    }

    fn tag(&self) -> &'static str {
        match self.pass {
            Pass::Fprop => "ConvFwd",
            Pass::Dgrad { .. } => "ConvBwdData",
            Pass::Wgrad { .. } => "ConvBwdFilter",
        }
    }

    fn settings(&self) -> String {
        let Conv { pre_pad, post_pad, stride, dilation, mode, alpha, .. } = &self.conv;
        let flip = *mode == ConvMode::Convolution;
        format!("{pre_pad:?} {post_pad:?} {stride:?} {dilation:?} flip={flip} alpha={alpha}")
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let (_, [.., first, second, result]) = self.names();
        (vec![first, second], vec![result])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (first, second) = (&inputs[0].spec, &inputs[1].spec);
        let gradient = |dims: &[u64], dy: &[u64], y: Vec<u64>| {
            require!(dy == y, "dy is {dy:?}, but this convolution's y is {y:?}");
            Ok(dims.to_vec())
        };
        let y = |x, w| self.conv.output_dims(x, w);
        let dims = match &self.pass {
            Pass::Fprop => y(first.dims(), second.dims())?,
            Pass::Dgrad { x } => gradient(x, first.dims(), y(x, second.dims())?)?,
            Pass::Wgrad { w } => gradient(w, second.dims(), y(first.dims(), w)?)?,
        };
        let (a, b) = (first.dtype(), second.dtype());
        let is_computed = inputs.iter().any(|input| input.role == TensorRole::Virtual);
        let may_mix = (a.is_fp8() && b.is_fp8()) || (a, b) == (DataType::U8, DataType::I8);
        require!(a == b || is_computed || may_mix, "a convolution cannot mix {a:?} and {b:?}");
        Ok(vec![Inferred::from(inputs, &dims)])
    }

    fn math(&self, inputs: &[&TensorInfo]) -> DataType {
        match inputs[0].spec.dtype() {
            DataType::I8 | DataType::U8 => DataType::I32,
            dtype => dtype.intermediate(),
        }
    }

    fn multiplies(&self) -> bool {
        true
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        let conv = &self.conv;
        let mode = match conv.mode {
            ConvMode::Correlation => Named(RawMode::CUDNN_CROSS_CORRELATION, "CROSS_CORRELATION"),
            ConvMode::Convolution => Named(RawMode::CUDNN_CONVOLUTION, "CONVOLUTION"),
        };
        let geometry = Descriptor::new(cudnn, kind!(CONVOLUTION), "")?
            .set_named(attr!(CONVOLUTION_COMP_TYPE), math.raw())?
            .set_named(attr!(CONVOLUTION_CONV_MODE), mode)?
            .set(attr!(CONVOLUTION_SPATIAL_DIMS), &[conv.axes as i64])?
            .set(attr!(CONVOLUTION_PRE_PADDINGS), &signed(&conv.pre_pad))?
            .set(attr!(CONVOLUTION_POST_PADDINGS), &signed(&conv.post_pad))?
            .set(attr!(CONVOLUTION_DILATIONS), &signed(&conv.dilation))?
            .set(attr!(CONVOLUTION_FILTER_STRIDES), &signed(&conv.stride))?
            .finalize()?;
        let (kind, [alpha, beta, conv_desc, ..]) = self.names();
        Descriptor::new(cudnn, kind, "")?
            .link(conv_desc, &[&geometry])?
            .set_factor(alpha, conv.alpha, math)?
            .set_factor(beta, 0.0, math)
    }
}
