use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::operation::{Kind, Operation, Pass};
use super::{Conv, Graph, Pointwise, Tensor, TensorInfo, TensorRole};
use crate::error::require;
use crate::{DataType, Error, Layout, Result, Target, TensorSpec};

/// Collects tensors and operations, and infers each result's shape and strides.
///
/// No step fails on its own: the first mistake is kept, and [`Self::build`] returns it.
#[derive(Debug, Clone)]
pub struct GraphBuilder {
    pub(super) id: u64,
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) operations: Vec<Operation>,
    pub(super) dynamic_shapes: bool,
    mistake: Option<Error>,
}

impl GraphBuilder {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        GraphBuilder {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            tensors: Vec::new(),
            operations: Vec::new(),
            dynamic_shapes: false,
            mistake: None,
        }
    }

    /// Adds an input that lives in device memory.
    pub fn tensor(&mut self, name: &str, spec: TensorSpec) -> Tensor {
        self.push(name.to_owned(), spec, TensorRole::Input)
    }

    /// Adds an f32 input that is passed by value, for operations on tensors of `rank` dimensions.
    pub fn scalar(&mut self, name: &str, rank: usize) -> Tensor {
        let spec = TensorSpec::new(DataType::F32, &vec![1; rank.min(9)], Layout::ChannelsFirst);
        self.push(name.to_owned(), spec.with_alignment(4), TensorRole::Scalar)
    }

    /// y, from x and w.
    pub fn conv_fprop(&mut self, x: Tensor, w: Tensor, conv: Conv) -> Tensor {
        self.operation(Kind::Conv(Pass::Fprop, conv.clone()), &[x, w], |specs| {
            conv.output_dims(specs[0].dims(), specs[1].dims())
        })
    }

    /// dx, from dy and w. With a stride, several sizes of x give the same y, so `x_dims` is needed.
    pub fn conv_dgrad(&mut self, dy: Tensor, w: Tensor, conv: Conv, x_dims: &[u64]) -> Tensor {
        self.operation(Kind::Conv(Pass::Dgrad, conv.clone()), &[dy, w], |specs| {
            require_gradient_of(specs[0], &conv.output_dims(x_dims, specs[1].dims())?)?;
            Ok(x_dims.to_vec())
        })
    }

    /// dw, from x and dy.
    pub fn conv_wgrad(&mut self, x: Tensor, dy: Tensor, conv: Conv, w_dims: &[u64]) -> Tensor {
        self.operation(Kind::Conv(Pass::Wgrad, conv.clone()), &[x, dy], |specs| {
            require_gradient_of(specs[1], &conv.output_dims(specs[0].dims(), w_dims)?)?;
            Ok(w_dims.to_vec())
        })
    }

    /// An element-by-element operation. The result has the first operand's shape.
    pub fn pointwise(&mut self, mode: Pointwise, operands: &[Tensor]) -> Tensor {
        self.operation(Kind::Pointwise(mode), operands, |specs| {
            require!(specs.len() == mode.operands(), "{mode:?} takes {} operands", mode.operands());
            require!(mode.constants().iter().all(|c| c.is_finite()), "{mode:?} is not finite");
            specs.iter().try_for_each(|other| require_broadcast(other.dims(), specs[0].dims()))?;
            Ok(specs[0].dims().to_vec())
        })
    }

    /// Sums `x` over each axis where `dims` has size 1.
    pub fn sum(&mut self, x: Tensor, dims: &[u64]) -> Tensor {
        self.operation(Kind::Sum, &[x], |specs| {
            require_broadcast(dims, specs[0].dims()).map(|()| dims.to_vec())
        })
    }

    /// The largest magnitude in `x`, which FP8 training uses to choose the next scale.
    pub fn amax(&mut self, x: Tensor) -> Tensor {
        self.operation(Kind::MaxAbs, &[x], |specs| Ok(vec![1; specs[0].dims().len()]))
    }

    /// Gives a result memory and a name, in the type of the graph's first input. Other results stay
    /// virtual: they exist only inside a kernel, in f32.
    pub fn output(&mut self, name: &str, result: Tensor) -> &mut Self {
        let dtype = self.tensors.first().map_or(DataType::F32, |first| first.spec.dtype());
        self.output_as(name, result, dtype)
    }

    /// Like [`Self::output`], in another type.
    pub fn output_as(&mut self, name: &str, result: Tensor, dtype: DataType) -> &mut Self {
        let marked = self.index(result).and_then(|index| {
            let tensor = &mut self.tensors[index];
            require!(tensor.role == TensorRole::Virtual, "{} already has memory", tensor.name);
            tensor.role = TensorRole::Output;
            tensor.name = name.to_owned();
            tensor.spec = tensor.spec.clone().with_dtype(dtype);
            Ok(())
        });
        self.keep_mistake(marked);
        self
    }

    /// Lets plans of graphs that differ only in shape share kernels: see [`crate::KernelCache`].
    pub fn dynamic_shapes(&mut self) -> &mut Self {
        self.dynamic_shapes = true;
        self
    }

    /// One graph for each operation, in order: the same computation with nothing fused.
    ///
    /// Virtual tensors keep their names, and get memory of type `intermediate`. Only fused engines
    /// know [`Pointwise::ScaledAdd`], so here its factors become the scalars `alpha` and `alpha2`.
    pub fn split(&self, intermediate: DataType) -> Vec<GraphBuilder> {
        let alone = |operation: &Operation| {
            let mut graph = GraphBuilder { mistake: self.mistake.clone(), ..GraphBuilder::new() };
            let stored = |TensorInfo { spec, role, .. }: &TensorInfo| match role {
                TensorRole::Virtual => spec.clone().with_dtype(intermediate),
                _ => spec.clone(),
            };
            let mut inputs = HashMap::new();
            let operands = operation.inputs.iter().map(|&index| {
                let tensor = &self.tensors[index];
                let role =
                    if tensor.role == TensorRole::Scalar { tensor.role } else { TensorRole::Input };
                *inputs
                    .entry(index)
                    .or_insert_with(|| graph.push(tensor.name.clone(), stored(tensor), role))
            });
            let mut operands = operands.collect_vec();
            let (output, mut kind) = (&self.tensors[operation.output], operation.kind.clone());
            if let Kind::Pointwise(Pointwise::ScaledAdd { .. }) = kind {
                for (operand, name) in operands.iter_mut().zip(["alpha", "alpha2"]) {
                    let factor = graph.scalar(name, output.spec.dims().len());
                    *operand = graph.pointwise(Pointwise::Mul, &[*operand, factor]);
                }
                kind = Kind::Pointwise(Pointwise::Add);
            }
            let result = graph.operation(kind, &operands, |_| Ok(output.spec.dims().to_vec()));
            graph.output_as(&output.name, result, stored(output).dtype());
            graph
        };
        self.operations.iter().map(alone).collect()
    }

    /// What has been inferred for a tensor so far.
    pub fn spec(&self, tensor: Tensor) -> Result<&TensorSpec> {
        Ok(&self.tensors[self.index(tensor)?].spec)
    }

    /// Checks the graph without cuDNN.
    pub fn validate(&self) -> Result<()> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        require!(!self.operations.is_empty(), "the graph has no operation");
        if let Some(name) = self.tensors.iter().map(|tensor| &tensor.name).duplicates().next() {
            return Err(Error::Invalid(format!("two tensors are named {name}")));
        }
        for (index, TensorInfo { name, spec, role, .. }) in self.tensors.iter().enumerate() {
            spec.validate(name)?;
            let is_read = self.operations.iter().any(|op| op.inputs.contains(&index));
            require!(
                is_read || *role == TensorRole::Output,
                "{name} is never read and is no output"
            );
        }
        Ok(())
    }

    /// A digest of every tensor and operation. It ignores names, and is the same in every process.
    pub fn key(&self) -> String {
        let tensors = self.tensors.iter().map(|TensorInfo { spec, role, .. }| {
            let (dtype, dims, strides) = (spec.dtype().raw().1, spec.dims(), spec.strides());
            let (lanes, alignment, reordered) =
                (spec.lanes(), spec.alignment(), spec.is_reordered());
            format!("{role:?} {dtype} {dims:?} {strides:?} {lanes} {alignment} {reordered}")
        });
        let text = tensors.chain(self.operations.iter().map(Operation::key)).join("\n");
        hex::encode(&Sha256::digest(format!("{text}\ndynamic={}", self.dynamic_shapes))[..16])
    }

    /// Validates the graph and hands it to cuDNN.
    pub fn build(&self, target: &Target) -> Result<Graph> {
        self.validate()?;
        Graph::lower(self, target)
    }

    fn operation(
        &mut self,
        kind: Kind,
        operands: &[Tensor],
        result_dims: impl FnOnce(&[&TensorSpec]) -> Result<Vec<u64>>,
    ) -> Tensor {
        let output = self.tensors.len();
        let mut operation = Operation { kind, inputs: Vec::new(), output };
        let spec =
            operands.iter().map(|&operand| self.index(operand)).try_collect().and_then(|inputs| {
                operation.inputs = inputs;
                let specs: Vec<_> =
                    operation.inputs.iter().map(|&i| &self.tensors[i].spec).collect();
                let dims = result_dims(&specs)?;
                if matches!(operation.kind, Kind::Conv(..)) {
                    let (a, b) = (specs[0].dtype(), specs[1].dtype());
                    let is_virtual = |&i: &usize| self.tensors[i].role == TensorRole::Virtual;
                    let computed = operation.inputs.iter().any(is_virtual);
                    require!(a == b || computed, "a convolution cannot mix {a:?} and {b:?}");
                }
                Ok(TensorSpec::new(specs[0].dtype().intermediate(), &dims, specs[0].layout()))
            });
        let name = format!("{}#{output}", operation.tag());
        let spec = spec.map_err(|error| Error::Invalid(format!("{name}: {error}")));
        let placeholder = || TensorSpec::new(DataType::F32, &[1], Layout::ChannelsFirst);
        let spec = self.keep_mistake(spec).unwrap_or_else(placeholder);
        self.operations.push(operation);
        self.push(name, spec, TensorRole::Virtual)
    }

    fn push(&mut self, name: String, spec: TensorSpec, role: TensorRole) -> Tensor {
        let uid = self.tensors.len() as i64 + 1;
        self.keep_mistake(spec.validate(&name));
        self.tensors.push(TensorInfo { name, uid, spec, role });
        Tensor { graph: self.id, uid }
    }

    pub(super) fn index(&self, tensor: Tensor) -> Result<usize> {
        let index = tensor.uid as usize - 1;
        let is_ours = tensor.graph == self.id && index < self.tensors.len();
        require!(is_ours, "tensor {} belongs to another graph", tensor.uid);
        Ok(index)
    }

    fn keep_mistake<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|mistake| self.mistake.get_or_insert(mistake)).ok()
    }
}

fn require_gradient_of(dy: &TensorSpec, y: &[u64]) -> Result<()> {
    require!(dy.dims() == y, "dy is {:?}, but this convolution's y is {y:?}", dy.dims());
    Ok(())
}

fn require_broadcast(small: &[u64], full: &[u64]) -> Result<()> {
    let axes_fit = small.iter().zip(full).all(|(small, full)| small == full || *small == 1);
    require!(small.len() == full.len() && axes_fit, "{small:?} does not broadcast to {full:?}");
    Ok(())
}
