//! What every operation provides, and how one is tied to a graph's tensors.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use cudnn_sys::cudnnNanPropagation_t;
use itertools::Itertools;

use super::op::Op;
use super::tensor::{Stored, TensorInfo};
use crate::descriptor::{Attribute, Descriptor, Named};
use crate::{Cudnn, DataType, Result, TensorSpec};

pub(super) const PROPAGATE_NAN: Named<cudnnNanPropagation_t> =
    Named(cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN, "PROPAGATE_NAN");

/// Where a tensor joins an operation. It is named by cuDNN's attribute for it.
pub(super) type Port = Attribute;

pub(super) trait Operation: std::any::Any + Debug + Send + Sync + RefUnwindSafe {
    /// Its part of the graph's tag.
    fn tag(&self) -> &'static str;

    /// What it computes. `None` for an operation that only attention is spelled out in.
    fn described(&self) -> Option<Op>;

    /// All that decides what it computes, besides its tensors. Stored keys hold this text.
    fn settings(&self) -> String;

    /// The ports that it reads, optional ones included, and those that it writes.
    fn ports(&self) -> (Vec<Port>, Vec<Port>);

    /// One result for each port that it writes, given the tensors that it reads.
    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>>;

    /// The type that it computes in, unless the caller sets another.
    fn math(&self, inputs: &[&TensorInfo]) -> DataType {
        intermediate(inputs)
    }

    /// Whether it sums products, which is what tensor cores do.
    fn multiplies(&self) -> bool {
        false
    }

    /// Its descriptor, with everything set but the ports.
    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor>;
}

/// A result, while it is virtual.
pub(super) struct Inferred {
    pub spec: TensorSpec,
    pub stored: Stored,
}

impl Inferred {
    /// A result that takes the first source's layout, and is stored in the earliest one's type.
    pub fn from(sources: &[&TensorInfo], dims: &[u64]) -> Inferred {
        let earlier = |a: Stored, b: Stored| std::cmp::min_by_key(a, b, |stored| stored.set_by);
        Inferred {
            spec: TensorSpec::new(intermediate(sources), dims, sources[0].spec.layout()),
            stored: sources.iter().map(|source| source.stored).fold(sources[0].stored, earlier),
        }
    }

    /// The same with a type of its own, whatever it was computed from.
    pub fn typed(self, dtype: DataType) -> Inferred {
        Inferred { spec: self.spec.with_dtype(dtype), stored: Stored { dtype, ..self.stored } }
    }
}

fn intermediate(sources: &[&TensorInfo]) -> DataType {
    sources[0].spec.dtype().intermediate()
}

/// An operation with a tensor at each port that is in use. Tensors are indices into the graph's list.
#[derive(Debug, Clone)]
pub(super) struct Node {
    pub operation: Arc<dyn Operation>,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    /// The type to compute in, if the caller has set one.
    pub math: Option<DataType>,
}

impl Node {
    pub fn reads(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().flatten().copied()
    }

    /// Stored keys depend on this text staying as it is.
    pub fn key(&self) -> String {
        let inputs = self.inputs.iter().map(|input| input.map_or("-".into(), |at| at.to_string()));
        format!(
            "{} [{}]->{} {}{}",
            self.operation.tag(),
            inputs.format(", "),
            self.outputs.iter().format(","),
            self.operation.settings(),
            self.math.map_or(String::new(), |math| format!(" math={}", math.raw().1)),
        )
    }

    pub fn lower(
        &self,
        cudnn: Cudnn,
        tensors: &[TensorInfo],
        descriptors: &[Arc<Descriptor>],
    ) -> Result<Arc<Descriptor>> {
        let inputs = self.reads().map(|index| &tensors[index]).collect_vec();
        let math = self.math.unwrap_or_else(|| self.operation.math(&inputs));
        let (read, written) = self.operation.ports();
        let read = read.into_iter().zip(&self.inputs).filter_map(|(port, at)| Some((port, (*at)?)));
        read.chain(written.into_iter().zip(self.outputs.iter().copied()))
            .try_fold(self.operation.lower(cudnn, math)?, |operation, (port, index)| {
                operation.link(port, &[&descriptors[index]])
            })?
            .finalize()
    }
}

impl Descriptor {
    /// cuDNN reads a factor as a double in f64 operations, and as a float in all others.
    pub(super) fn set_factor(self, name: Attribute, factor: f64, math: DataType) -> Result<Self> {
        match math {
            DataType::F64 => self.set(name, &[factor]),
            _ => self.set(name, &[factor as f32]),
        }
    }
}
