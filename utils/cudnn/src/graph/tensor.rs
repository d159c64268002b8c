//! A graph's tensors, and the ways to name one.

use std::sync::Arc;

use cudnn_sys::cudnnBackendTensorReordering_t as Reordering;

use crate::descriptor::{Descriptor, Named, attr, kind, signed};
use crate::{Cudnn, DataType, Result, TensorSpec};

/// A token for one tensor of one graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub(super) graph: u64,
    pub(super) uid: i64,
}

impl Tensor {
    /// Its number in its graph. Uids count from 1 in the order of creation.
    pub fn uid(self) -> i64 {
        self.uid
    }

    /// Its place in its graph's list.
    pub(crate) fn place(self) -> usize {
        self.uid as usize - 1
    }
}

/// One of the three ways to name a tensor of a graph.
#[derive(Debug, Clone, Copy)]
pub enum TensorId<'name> {
    /// The token that the builder returned.
    Tensor(Tensor),
    /// Its number in its graph.
    Uid(i64),
    /// The name that it was given.
    Name(&'name str),
}

impl From<Tensor> for TensorId<'_> {
    fn from(tensor: Tensor) -> Self {
        TensorId::Tensor(tensor)
    }
}

impl From<i64> for TensorId<'_> {
    fn from(uid: i64) -> Self {
        TensorId::Uid(uid)
    }
}

impl<'name> From<&'name str> for TensorId<'name> {
    fn from(name: &'name str) -> Self {
        TensorId::Name(name)
    }
}

/// Where a tensor's values live.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TensorRole {
    /// In a buffer that the plan reads.
    Input,
    /// In a host number that is passed by value.
    Scalar,
    /// Only inside the plan's kernels.
    Virtual,
    /// In a buffer that the plan writes.
    Output,
}

/// What a graph knows about one tensor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The caller's name for it, or a generated one.
    pub name: String,
    /// Its number in its graph.
    pub uid: i64,
    /// Its type, shape and strides, as given or inferred.
    pub spec: TensorSpec,
    /// Where its values live.
    pub role: TensorRole,
    /// The uid of the input whose buffer it is written to: see [`crate::GraphBuilder::update`].
    pub overwrites: Option<i64>,
    pub(crate) stored: Stored,
    /// The index of the tensor that says where each batch entry starts, if it is ragged.
    pub(super) offsets: Option<usize>,
    /// The value of every element, if the graph itself holds it.
    pub(crate) constant: Option<f64>,
}

/// The type that a tensor has, or would have, in memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stored {
    pub dtype: DataType,
    /// The uid of the tensor that set this type. Where two types meet, the earlier one holds.
    pub set_by: i64,
}

impl TensorInfo {
    /// If it is ragged, the uid of the tensor that says where each batch entry starts.
    pub fn offsets(&self) -> Option<i64> {
        self.offsets.map(|index| index as i64 + 1)
    }

    /// The value of every element, if the graph itself holds it.
    pub fn constant(&self) -> Option<f64> {
        self.constant
    }

    pub(crate) fn is_ragged(&self) -> bool {
        self.offsets.is_some()
    }

    /// `earlier` has the descriptors of the tensors before it.
    pub(super) fn lower(
        &self,
        cudnn: Cudnn,
        earlier: &[Arc<Descriptor>],
    ) -> Result<Arc<Descriptor>> {
        let spec = &self.spec;
        cudnn.require_version(spec.dtype().since(), format_args!("{:?}", spec.dtype()))?;
        let mut descriptor = Descriptor::new(cudnn, kind!(TENSOR), &self.name)?
            .set_named(attr!(TENSOR_DATA_TYPE), spec.dtype().raw())?
            .set(attr!(TENSOR_DIMENSIONS), &signed(&spec.described_dims()))?
            .set(attr!(TENSOR_STRIDES), &signed(spec.strides()))?
            .set(attr!(TENSOR_UNIQUE_ID), &[self.uid])?
            .set(attr!(TENSOR_BYTE_ALIGNMENT), &[spec.alignment() as i64])?;
        descriptor = match self.role {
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
            let reordering = match spec.dtype() {
                DataType::I8 => Named(Reordering::CUDNN_TENSOR_REORDERING_INT8x32, "INT8x32"),
                _ => Named(Reordering::CUDNN_TENSOR_REORDERING_F8_128x4, "F8_128x4"),
            };
            descriptor = descriptor.set_named(attr!(TENSOR_REORDERING_MODE), reordering)?;
        }
        if let Some(index) = self.offsets {
            descriptor = descriptor.link(attr!(TENSOR_RAGGED_OFFSET_DESC), &[&earlier[index]])?;
        }
        descriptor.finalize()
    }

    /// Stored keys depend on this text staying as it is.
    pub(super) fn key(&self) -> String {
        let TensorInfo { spec, role, .. } = self;
        let (dtype, dims, strides) = (spec.dtype().raw().1, spec.dims(), spec.strides());
        let (lanes, alignment, reordered) = (spec.lanes(), spec.alignment(), spec.is_reordered());
        format!("{role:?} {dtype} {dims:?} {strides:?} {lanes} {alignment} {reordered}")
            + &self.offsets.map_or(String::new(), |index| format!(" ragged {index}"))
            + &self.constant.map_or(String::new(), |value| format!(" = {value}"))
    }
}
