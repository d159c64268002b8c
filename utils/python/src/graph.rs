//! A graph and its tensors. Its other methods are with their subjects.

use cudnn::{GraphBuilder, Layout, TensorInfo, TensorSpec};
use pyo3::prelude::*;

use crate::dlpack::{Array, dtype_named, strided};
use crate::errors::{Raise, invalid};

/// What to compute: tensors, and the operations between them. It holds no memory.
#[pyclass(module = "cudnn_samples")]
pub struct Graph(pub GraphBuilder);

/// A token for one tensor of one graph.
#[pyclass(module = "cudnn_samples", frozen, eq, hash, from_py_object)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tensor(pub cudnn::Tensor);

/// A tensor's token, or its name.
#[derive(FromPyObject)]
pub enum Key {
    Token(Tensor),
    Name(String),
}

impl Key {
    pub fn find<'graph>(&self, graph: &'graph GraphBuilder) -> PyResult<&'graph TensorInfo> {
        match self {
            Key::Token(Tensor(token)) => {
                graph.spec(*token).map(|_| &graph.tensors()[token.uid() as usize - 1]).raise()
            }
            Key::Name(name) => {
                let found = graph.tensors().iter().find(|tensor| tensor.name == *name);
                found.ok_or_else(|| invalid(format!("the graph has no tensor named {name}")))
            }
        }
    }
}

impl Graph {
    /// Makes a change, or raises its mistake and leaves the graph as it was.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut GraphBuilder) -> T) -> PyResult<T> {
        let mut changed = self.0.clone();
        let result = change(&mut changed);
        changed.mistake().cloned().map_or(Ok(()), Err).raise()?;
        self.0 = changed;
        Ok(result)
    }

    pub fn append(
        &mut self,
        add: impl FnOnce(&mut GraphBuilder) -> cudnn::Tensor,
    ) -> PyResult<Tensor> {
        self.change(add).map(Tensor)
    }

    pub fn dims(&self, tensor: Tensor) -> PyResult<Vec<u64>> {
        Ok(self.0.spec(tensor.0).raise()?.dims().into())
    }

    fn input(
        &mut self,
        name: Option<String>,
        spec: TensorSpec,
        offsets: Option<Tensor>,
    ) -> PyResult<Tensor> {
        let name = self.name_or_number(name);
        self.append(|graph| match offsets {
            Some(offsets) => graph.ragged(&name, spec, offsets.0),
            None => graph.tensor(&name, spec),
        })
    }

    fn name_or_number(&self, name: Option<String>) -> String {
        name.unwrap_or_else(|| format!("tensor{}", self.0.tensors().len() + 1))
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Graph {
        Graph(cudnn::Graph::builder().allow_zero_bias().clone())
    }

    /// Adds an input. It is packed unless it has `strides`, and ragged if it has `offsets`.
    #[pyo3(signature = (shape, dtype, *, name=None, strides=None, channels_last=false, offsets=None))]
    fn tensor(
        &mut self,
        shape: Vec<u64>,
        dtype: &Bound<PyAny>,
        name: Option<String>,
        strides: Option<Vec<u64>>,
        channels_last: bool,
        offsets: Option<Tensor>,
    ) -> PyResult<Tensor> {
        let (dtype, layout) = (
            dtype_named(dtype)?,
            if channels_last { Layout::ChannelsLast } else { Layout::ChannelsFirst },
        );
        let spec = strides.map_or_else(
            || TensorSpec::new(dtype, &shape, layout),
            |strides| strided(dtype, &shape, &strides),
        );
        self.input(name, spec, offsets)
    }

    /// Adds an input with the type, shape and strides of anything that speaks DLPack.
    #[pyo3(signature = (array, name=None))]
    fn tensor_like(&mut self, array: &Bound<PyAny>, name: Option<String>) -> PyResult<Tensor> {
        let name = self.name_or_number(name);
        self.input(Some(name.clone()), Array::of(&name, array, None)?.spec(&name)?, None)
    }

    /// Adds an input that is given as a number when the plan runs, for tensors of `rank` axes.
    #[pyo3(signature = (name, rank=4))]
    fn scalar(&mut self, name: &str, rank: usize) -> PyResult<Tensor> {
        self.append(|graph| graph.scalar(name, rank))
    }

    /// Adds a number that never changes, for tensors of `rank` axes.
    #[pyo3(signature = (value, rank=4))]
    fn constant(&mut self, value: f64, rank: usize) -> PyResult<Tensor> {
        self.append(|graph| graph.constant(value, rank, cudnn::DataType::F32))
    }

    /// Gives a result memory. By default it has the type of the input that it was computed from.
    #[pyo3(signature = (result, name=None, *, dtype=None, strides=None))]
    fn output(
        &mut self,
        result: Tensor,
        name: Option<String>,
        dtype: Option<&Bound<PyAny>>,
        strides: Option<Vec<u64>>,
    ) -> PyResult<Tensor> {
        let (name, dtype) = (
            name.unwrap_or(format!("output{}", result.0.uid())),
            dtype.map(dtype_named).transpose()?,
        );
        self.append(|graph| {
            strides.map(|strides| graph.with_strides(result.0, &strides));
            match dtype {
                Some(dtype) => graph.output_as(&name, result.0, dtype),
                None => graph.output(&name, result.0),
            };
            result.0
        })
    }

    /// Writes `result` over `input`. That is right only where each element is read before it is written.
    fn update(&mut self, input: Tensor, result: Tensor) -> PyResult<()> {
        self.change(|graph| _ = graph.update(input.0, result.0))
    }

    /// Sets the type of a scalar or of a result, and the type that the result is computed in.
    #[pyo3(signature = (tensor, dtype, *, math=None))]
    fn with_type(
        &mut self,
        tensor: Tensor,
        dtype: &Bound<PyAny>,
        math: Option<&Bound<PyAny>>,
    ) -> PyResult<Tensor> {
        let (dtype, math) = (dtype_named(dtype)?, math.map(dtype_named).transpose()?);
        self.append(|graph| {
            math.map(|math| graph.with_math(tensor.0, math));
            graph.with_type(tensor.0, dtype)
        })
    }

    /// A tensor's sizes, as they were given or inferred.
    fn shape(&self, tensor: Key) -> PyResult<Vec<u64>> {
        Ok(tensor.find(&self.0)?.spec.dims().into())
    }

    /// A tensor's strides, in elements.
    fn strides(&self, tensor: Key) -> PyResult<Vec<u64>> {
        Ok(tensor.find(&self.0)?.spec.strides().into())
    }

    /// A tensor's type, such as "f16".
    fn dtype(&self, tensor: Key) -> PyResult<String> {
        Ok(tensor.find(&self.0)?.spec.dtype().to_string())
    }

    /// The graph as an SVG picture, which a notebook shows by itself.
    fn _repr_svg_(&self) -> Option<String> {
        verify::svg(std::slice::from_ref(&self.0)).ok()
    }

    fn __repr__(&self) -> String {
        format!("<Graph {}>", self.0.tag())
    }
}
