//! Turning a validated graph into backend descriptors.

use std::sync::Arc;

use cudnn_sys::{
    cudnnBackendTensorReordering_t as Reordering, cudnnConvolutionMode_t as RawConvMode,
    cudnnReduceTensorOp_t as RawReduce,
};

use super::operation::{Kind, Operation, Pass};
use super::{Conv, ConvMode, GraphBuilder, Pointwise, TensorInfo, TensorRole};
use crate::descriptor::{Attribute, Descriptor, Named, attr, kind};
use crate::{Cudnn, DataType, Result, Target};

pub(super) fn lower(graph: &GraphBuilder, target: &Target, tag: &str) -> Result<Arc<Descriptor>> {
    let cudnn = target.cudnn();
    let tensors = graph.tensors.iter().map(|tensor| lower_tensor(cudnn, tensor));
    let lowering = Lowering { cudnn, graph, tensors: tensors.collect::<Result<_>>()? };
    let operations = graph.operations.iter().map(|operation| lowering.operation(operation));
    let operations = operations.collect::<Result<Vec<_>>>()?;

    let mut descriptor = Descriptor::new(cudnn, kind!(OPERATIONGRAPH), tag)?
        .link(attr!(OPERATIONGRAPH_OPS), &operations.iter().collect::<Vec<_>>())?;
    if graph.dynamic_shapes {
        descriptor = descriptor.set(attr!(OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED), &[true])?;
    }
    target
        .in_turn(|| target.attach(descriptor, Some(attr!(OPERATIONGRAPH_HANDLE)), None)?.finalize())
}

/// Validation has bounded every size by `i64::MAX`.
fn signed(sizes: &[u64]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

fn lower_tensor(cudnn: Cudnn, tensor: &TensorInfo) -> Result<Arc<Descriptor>> {
    let spec = &tensor.spec;
    let mut descriptor = Descriptor::new(cudnn, kind!(TENSOR), &tensor.name)?
        .set_named(attr!(TENSOR_DATA_TYPE), spec.dtype().raw())?
        .set(attr!(TENSOR_DIMENSIONS), &signed(&spec.described_dims()))?
        .set(attr!(TENSOR_STRIDES), &signed(spec.strides()))?
        .set(attr!(TENSOR_UNIQUE_ID), &[tensor.uid])?
        .set(attr!(TENSOR_BYTE_ALIGNMENT), &[spec.alignment() as i64])?;
    descriptor = match tensor.role {
        TensorRole::Virtual => descriptor.set(attr!(TENSOR_IS_VIRTUAL), &[true])?,
        TensorRole::Scalar => descriptor.set(attr!(TENSOR_IS_BY_VALUE), &[true])?,
        TensorRole::Input | TensorRole::Output => descriptor,
    };
    if spec.lanes() > 1 {
        descriptor = descriptor
            .set(attr!(TENSOR_VECTOR_COUNT), &[spec.lanes() as i64])?
            .set(attr!(TENSOR_VECTORIZED_DIMENSION), &[1i64])?;
    }
    if spec.is_reordered() {
        let reordering = Named(Reordering::CUDNN_TENSOR_REORDERING_INT8x32, "INT8x32");
        descriptor = descriptor.set_named(attr!(TENSOR_REORDERING_MODE), reordering)?;
    }
    descriptor.finalize()
}

/// cuDNN reads a factor as a double in f64 operations, and as a float in all others.
fn set_factor(
    to: Descriptor,
    attribute: Attribute,
    factor: f64,
    math: DataType,
) -> Result<Descriptor> {
    match math {
        DataType::F64 => to.set(attribute, &[factor]),
        _ => to.set(attribute, &[factor as f32]),
    }
}

struct Lowering<'graph> {
    cudnn: Cudnn,
    graph: &'graph GraphBuilder,
    tensors: Vec<Arc<Descriptor>>,
}

impl Lowering<'_> {
    fn operation(&self, operation: &Operation) -> Result<Arc<Descriptor>> {
        let dtype = self.graph.tensors[operation.inputs[0]].spec.dtype();
        let reduce = |how| self.reduction(operation, how, dtype.intermediate());
        match &operation.kind {
            Kind::Conv(pass, conv) => self.conv(operation, *pass, conv, dtype.accumulator()),
            Kind::Pointwise(mode) => self.pointwise(operation, *mode, dtype.intermediate()),
            Kind::Sum => reduce(Named(RawReduce::CUDNN_REDUCE_TENSOR_ADD, "ADD")),
            Kind::MaxAbs => reduce(Named(RawReduce::CUDNN_REDUCE_TENSOR_AMAX, "AMAX")),
        }?
        .finalize()
    }

    /// Links the operation's inputs, then its output, to one attribute each.
    fn connect(
        &self,
        to: Descriptor,
        operation: &Operation,
        ports: &[Attribute],
    ) -> Result<Descriptor> {
        let tensors = operation.inputs.iter().chain([&operation.output]);
        tensors
            .zip(ports)
            .try_fold(to, |to, (&tensor, &port)| to.link(port, &[&self.tensors[tensor]]))
    }

    fn conv(
        &self,
        operation: &Operation,
        pass: Pass,
        conv: &Conv,
        math: DataType,
    ) -> Result<Descriptor> {
        let mode = match conv.mode {
            ConvMode::Correlation => {
                Named(RawConvMode::CUDNN_CROSS_CORRELATION, "CROSS_CORRELATION")
            }
            ConvMode::Convolution => Named(RawConvMode::CUDNN_CONVOLUTION, "CONVOLUTION"),
        };
        let geometry = Descriptor::new(self.cudnn, kind!(CONVOLUTION), "")?
            .set_named(attr!(CONVOLUTION_COMP_TYPE), math.raw())?
            .set_named(attr!(CONVOLUTION_CONV_MODE), mode)?
            .set(attr!(CONVOLUTION_SPATIAL_DIMS), &[conv.axes as i64])?
            .set(attr!(CONVOLUTION_PRE_PADDINGS), &signed(&conv.pre_pad))?
            .set(attr!(CONVOLUTION_POST_PADDINGS), &signed(&conv.post_pad))?
            .set(attr!(CONVOLUTION_DILATIONS), &signed(&conv.dilation))?
            .set(attr!(CONVOLUTION_FILTER_STRIDES), &signed(&conv.stride))?
            .finalize()?;

        macro_rules! attributes {
            ($pass:ident: $($name:ident)*) => {
                pastey::paste!([$(attr!([<OPERATION_CONVOLUTION_ $pass _ $name>])),*])
            };
        }
        let (kind, [alpha, beta, conv_desc, ports @ ..]) = match pass {
            Pass::Fprop => (
                kind!(OPERATION_CONVOLUTION_FORWARD),
                attributes!(FORWARD: ALPHA BETA CONV_DESC X W Y),
            ),
            Pass::Dgrad => (
                kind!(OPERATION_CONVOLUTION_BACKWARD_DATA),
                attributes!(BWD_DATA: ALPHA BETA CONV_DESC DY W DX),
            ),
            Pass::Wgrad => (
                kind!(OPERATION_CONVOLUTION_BACKWARD_FILTER),
                attributes!(BWD_FILTER: ALPHA BETA CONV_DESC X DY DW),
            ),
        };
        let descriptor = Descriptor::new(self.cudnn, kind, "")?.link(conv_desc, &[&geometry])?;
        let descriptor = self.connect(descriptor, operation, &ports)?;
        set_factor(set_factor(descriptor, alpha, conv.alpha, math)?, beta, 0.0, math)
    }

    fn pointwise(
        &self,
        operation: &Operation,
        mode: Pointwise,
        math: DataType,
    ) -> Result<Descriptor> {
        let mut function = Descriptor::new(self.cudnn, kind!(POINTWISE), operation.tag())?
            .set_named(attr!(POINTWISE_MODE), mode.raw())?
            .set_named(attr!(POINTWISE_MATH_PREC), math.raw())?;
        if let Pointwise::Clamp { low, high } = mode {
            function = set_factor(function, attr!(POINTWISE_RELU_LOWER_CLIP), low, math)?;
            function = set_factor(function, attr!(POINTWISE_RELU_UPPER_CLIP), high, math)?;
        }
        let mut descriptor =
            Descriptor::new(self.cudnn, kind!(OPERATION_POINTWISE), operation.tag())?
                .link(attr!(OPERATION_POINTWISE_PW_DESCRIPTOR), &[&function.finalize()?])?;
        if let Pointwise::ScaledAdd { alpha, alpha2 } = mode {
            descriptor = set_factor(descriptor, attr!(OPERATION_POINTWISE_ALPHA1), alpha, math)?;
            descriptor = set_factor(descriptor, attr!(OPERATION_POINTWISE_ALPHA2), alpha2, math)?;
        }
        let (x, y) = (attr!(OPERATION_POINTWISE_XDESC), attr!(OPERATION_POINTWISE_YDESC));
        let ports: &[Attribute] = match mode.operands() {
            _ if mode.is_backward() => {
                &[attr!(OPERATION_POINTWISE_DYDESC), x, attr!(OPERATION_POINTWISE_DXDESC)]
            }
            1 => &[x, y],
            _ => &[x, attr!(OPERATION_POINTWISE_BDESC), y],
        };
        self.connect(descriptor, operation, ports)
    }

    fn reduction(
        &self,
        operation: &Operation,
        how: Named<RawReduce>,
        math: DataType,
    ) -> Result<Descriptor> {
        let function = Descriptor::new(self.cudnn, kind!(REDUCTION), how.1)?
            .set_named(attr!(REDUCTION_OPERATOR), how)?
            .set_named(attr!(REDUCTION_COMP_TYPE), math.raw())?
            .finalize()?;
        let descriptor = Descriptor::new(self.cudnn, kind!(OPERATION_REDUCTION), how.1)?
            .link(attr!(OPERATION_REDUCTION_DESC), &[&function])?;
        let ports = [attr!(OPERATION_REDUCTION_XDESC), attr!(OPERATION_REDUCTION_YDESC)];
        self.connect(descriptor, operation, &ports)
    }
}
