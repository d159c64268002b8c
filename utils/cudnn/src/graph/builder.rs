use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::attention::{ANY_VERSION, Call};
use super::node::{Inferred, Node, Operation};
use super::tensor::{Stored, Tensor, TensorInfo, TensorRole};
use crate::error::require;
use crate::{DataType, Error, Layout, Result, TensorSpec};

/// Collects tensors and operations, and infers each result's shape and strides.
///
/// No step fails on its own: the first mistake is kept, and [`Self::build`] returns it.
#[derive(Debug, Clone)]
pub struct GraphBuilder {
    pub(super) id: u64,
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) nodes: Vec<Node>,
    pub(crate) attentions: Vec<Call>,
    /// Changes of attention's scores, and the graph whose tokens name them.
    pub(super) changes: Vec<GraphBuilder>,
    pub(super) described_in: u64,
    pub(crate) dynamic_shapes: bool,
    pub(super) allows_zero_bias: bool,
    pub(crate) mistake: Option<Error>,
}

impl GraphBuilder {
    pub(crate) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        GraphBuilder {
            id,
            changes: Vec::new(),
            described_in: id,
            tensors: Vec::new(),
            nodes: Vec::new(),
            attentions: Vec::new(),
            dynamic_shapes: false,
            allows_zero_bias: false,
            mistake: None,
        }
    }

    /// Adds an input that lives in device memory.
    pub fn tensor(&mut self, name: &str, spec: TensorSpec) -> Tensor {
        self.input(name, spec, TensorRole::Input)
    }

    /// Adds an input that is passed by value, for operations on tensors of `rank` dimensions.
    ///
    /// It is f32, unless [`Self::with_type`] makes it f64, i32 or i64 before it is used.
    pub fn scalar(&mut self, name: &str, rank: usize) -> Tensor {
        let spec = TensorSpec::new(DataType::F32, &vec![1; rank.min(9)], Layout::ChannelsFirst);
        self.input(name, spec.with_alignment(4), TensorRole::Scalar)
    }

    /// A scalar with a value that never changes, and so is never bound.
    pub fn constant(&mut self, value: f64, rank: usize, dtype: DataType) -> Tensor {
        let tensor = self.scalar(&format!("constant#{}", self.tensors.len()), rank);
        self.tensors[tensor.place()].constant = Some(value);
        self.with_type(tensor, dtype)
    }

    pub(super) fn constant_like(&mut self, other: Tensor, value: f64, dtype: DataType) -> Tensor {
        self.constant(value, self.spec(other).map_or(1, |spec| spec.dims().len()), dtype)
    }

    /// Gives a result memory and a name. Other results stay virtual: they exist only inside a
    /// kernel, in f32.
    ///
    /// It gets the type of the input that it was computed from, not counting scalars and tensors
    /// that were broadcast, such as a bias. Of several such inputs, the one added first counts.
    pub fn output(&mut self, name: &str, result: Tensor) -> &mut Self {
        let stored = self.index(result).map(|index| self.tensors[index].stored.dtype);
        self.output_as(name, result, stored.unwrap_or(DataType::F32))
    }

    /// Like [`Self::output`], in another type.
    pub fn output_as(&mut self, name: &str, result: Tensor, dtype: DataType) -> &mut Self {
        self.change_result(result, |tensor| {
            (tensor.role, tensor.name) = (TensorRole::Output, name.to_owned());
            tensor.spec = tensor.spec.clone().with_dtype(dtype);
            Ok(())
        });
        self
    }

    /// Makes `result` an output that is written over `input`, and so needs no buffer of its own.
    ///
    /// That is right only where each element is read before it is written, as in `w − rate·dw`.
    pub fn update(&mut self, input: Tensor, result: Tensor) -> &mut Self {
        let is_taken = self.tensors.iter().any(|tensor| tensor.overwrites == Some(input.uid));
        let old = self.index(input).map(|index| self.tensors[index].clone());
        self.change_result(result, |tensor| {
            let TensorInfo { name, spec, role, uid, .. } = old?;
            require!(role == TensorRole::Input, "{name} is no input, and cannot be updated");
            require!(!is_taken, "{name} is updated twice");
            let dims = tensor.spec.dims();
            require!(dims == spec.dims(), "{name} is {:?}, and its update {dims:?}", spec.dims());
            (tensor.role, tensor.overwrites) = (TensorRole::Output, Some(uid));
            (tensor.name, tensor.spec) = (format!("{name}'"), spec);
            Ok(())
        });
        self
    }

    /// Sets the type of a scalar, or of a result whether it stays virtual or becomes an output.
    pub fn with_type(&mut self, tensor: Tensor, dtype: DataType) -> Tensor {
        let changed = self.index(tensor).and_then(|index| {
            let TensorInfo { name, spec, role, stored, .. } = &mut self.tensors[index];
            if *role == TensorRole::Scalar {
                use DataType::{F32, F64, I32, I64};
                let is_number = matches!(dtype, F32 | F64 | I32 | I64);
                require!(is_number, "{name} is {dtype:?}, and a scalar is F32, F64, I32 or I64");
                *spec = spec.clone().with_alignment(dtype.bytes());
            } else {
                require!(*role == TensorRole::Virtual, "{name} already has memory");
            }
            (*spec, stored.dtype) = (spec.clone().with_dtype(dtype), dtype);
            Ok(())
        });
        self.keep_mistake(changed);
        tensor
    }

    /// Sets a result's strides, in place of the packed ones that were inferred.
    pub fn with_strides(&mut self, result: Tensor, strides: &[u64]) -> Tensor {
        self.change_result(result, |tensor| {
            tensor.spec = tensor.spec.clone().with_strides(strides);
            tensor.spec.validate(&tensor.name)
        })
    }

    /// Sets the type that the operation behind `result` computes in. The default is f32, with f64
    /// for f64 operands and i32 for an int8 convolution.
    pub fn with_math(&mut self, result: Tensor, math: DataType) -> Tensor {
        let found = self.index(result).and_then(|index| {
            let node = self.nodes.iter_mut().find(|node| node.outputs.contains(&index));
            let name = &self.tensors[index].name;
            node.ok_or_else(|| {
                Error::Invalid(format!("{name} has no operation with a choice of type"))
            })?
            .math = Some(math);
            Ok(())
        });
        self.keep_mistake(found);
        result
    }

    /// Lets plans of graphs that differ only in shape share kernels: see [`crate::KernelCache`].
    pub fn dynamic_shapes(&mut self) -> &mut Self {
        self.dynamic_shapes = true;
        self
    }

    /// What has been inferred for a tensor so far.
    pub fn spec(&self, tensor: Tensor) -> Result<&TensorSpec> {
        Ok(&self.tensors[self.index(tensor)?].spec)
    }

    /// A tensor that is known to be this graph's.
    pub(crate) fn info(&self, tensor: Tensor) -> &TensorInfo {
        &self.tensors[tensor.place()]
    }

    /// Every tensor so far, in the order of creation.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The token of one of [`Self::tensors`].
    pub fn token(&self, tensor: &TensorInfo) -> Tensor {
        Tensor { graph: self.id, uid: tensor.uid }
    }

    /// The first mistake so far.
    pub fn mistake(&self) -> Option<&Error> {
        self.mistake.as_ref()
    }

    /// Checks the graph without cuDNN.
    pub fn validate(&self) -> Result<()> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        require!(self.nodes.len() + self.attentions.len() > 0, "the graph has no operation");
        if let Some(name) = self.tensors.iter().map(|tensor| &tensor.name).duplicates().next() {
            return Err(Error::Invalid(format!("two tensors are named {name}")));
        }
        for (index, TensorInfo { name, spec, role, .. }) in self.tensors.iter().enumerate() {
            spec.validate(name)?;
            let is_operand = |call: &Call| call.operands().iter().any(|t| t.place() == index);
            let is_read = self.is_read(index)
                || self.attentions.iter().any(is_operand)
                || self.tensors.iter().any(|tensor| tensor.offsets == Some(index));
            require!(
                is_read || *role == TensorRole::Output,
                "{name} is never read and is no output"
            );
        }
        // Attention tells cuDNN of k, and in the backward pass of v, with their axes exchanged.
        for call in &self.attentions {
            for &tensor in &call.qkv[1..if call.saved.is_some() { 3 } else { 2 }] {
                let name = &self.info(tensor).name;
                require!(!self.is_read(tensor.place()), "{name} must be an input of its own");
            }
        }
        Ok(())
    }

    /// A digest of every tensor and operation. It ignores names, and is the same in every process.
    pub fn key(&self) -> String {
        self.lower(ANY_VERSION).graph.digest()
    }

    pub(crate) fn is_read(&self, index: usize) -> bool {
        self.nodes.iter().any(|node| node.reads().contains(&index))
    }

    pub(crate) fn digest(&self) -> String {
        let tensors = self.tensors.iter().map(TensorInfo::key);
        let text = tensors.chain(self.nodes.iter().map(Node::key)).join("\n");
        hex::encode(&Sha256::digest(format!("{text}\ndynamic={}", self.dynamic_shapes))[..16])
    }

    /// Like [`Self::add_all`], for an operation with `N` results.
    pub(super) fn add<const N: usize>(
        &mut self,
        operation: impl Operation,
        operands: impl IntoIterator<Item = impl Into<Option<Tensor>>>,
    ) -> [Tensor; N] {
        let results = self.add_all(operation, operands);
        std::array::from_fn(|index| results[index])
    }

    /// Adds an operation. `operands` follow its ports, with `None` at an unused one.
    pub(super) fn add_all(
        &mut self,
        operation: impl Operation,
        operands: impl IntoIterator<Item = impl Into<Option<Tensor>>>,
    ) -> Vec<Tensor> {
        let (tag, first, count) = (operation.tag(), self.tensors.len(), operation.ports().1.len());
        let mut node = Node {
            operation: Arc::new(operation),
            inputs: Vec::new(),
            outputs: (first..first + count).collect(),
            math: None,
        };
        let indices = operands.into_iter().map(|operand| operand.into().map(|t| self.index(t)));
        let inferred = indices.map(Option::transpose).try_collect().and_then(|inputs| {
            node.inputs = inputs;
            node.operation.infer(&node.reads().map(|index| &self.tensors[index]).collect_vec())
        });
        let inferred = inferred.map_err(|error| Error::Invalid(format!("{tag}#{first}: {error}")));
        let mut results = self.keep_mistake(inferred).unwrap_or_default().into_iter();
        self.nodes.push(node);
        let add_result = |offset: usize| {
            let Inferred { spec, stored } = results.next().unwrap_or_else(placeholder);
            self.push(format!("{tag}#{}", first + offset), spec, TensorRole::Virtual, stored)
        };
        (0..count).map(add_result).collect()
    }

    pub(super) fn input(&mut self, name: &str, spec: TensorSpec, role: TensorRole) -> Tensor {
        // A scalar's type holds only where there is no other.
        let set_by = if role == TensorRole::Scalar { i64::MAX } else { self.next_uid() };
        let stored = Stored { dtype: spec.dtype(), set_by };
        self.push(name.to_owned(), spec, role, stored)
    }

    pub(super) fn push(
        &mut self,
        name: String,
        spec: TensorSpec,
        role: TensorRole,
        stored: Stored,
    ) -> Tensor {
        let uid = self.next_uid();
        self.keep_mistake(spec.validate(&name));
        self.tensors.push(TensorInfo {
            name,
            uid,
            spec,
            role,
            overwrites: None,
            stored,
            offsets: None,
            constant: None,
        });
        Tensor { graph: self.id, uid }
    }

    pub(super) fn index(&self, tensor: Tensor) -> Result<usize> {
        let index = tensor.place();
        let is_ours = tensor.graph == self.id && index < self.tensors.len();
        require!(is_ours, "tensor {} belongs to another graph", tensor.uid);
        Ok(index)
    }

    fn next_uid(&self) -> i64 {
        self.tensors.len() as i64 + 1
    }

    pub(super) fn change_result(
        &mut self,
        result: Tensor,
        change: impl FnOnce(&mut TensorInfo) -> Result<()>,
    ) -> Tensor {
        let changed = self.index(result).and_then(|index| {
            let tensor = &mut self.tensors[index];
            require!(tensor.role == TensorRole::Virtual, "{} already has memory", tensor.name);
            change(tensor)
        });
        self.keep_mistake(changed);
        result
    }

    pub(super) fn keep_mistake<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|mistake| self.mistake.get_or_insert(mistake)).ok()
    }
}

/// Stands for the result of an operation with a mistake, so that building can go on.
fn placeholder() -> Inferred {
    let spec = TensorSpec::new(DataType::F32, &[1], Layout::ChannelsFirst);
    Inferred { spec, stored: Stored { dtype: DataType::F32, set_by: i64::MAX } }
}
