//! A graph's results in f64, from the caller's own arrays.

use cudnn::{TensorInfo, TensorRole};
use gpu::Buffer;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};
use verify::{Computation, Draws, Hints, Tensors, Trial};

use crate::devices::{self, KeepCurrent};
use crate::dlpack::{self, Array};
use crate::errors::{Raise, invalid};
use crate::graph::{Graph, Key, Tensor};

/// An input's values in logical order, whatever the array's strides.
fn values(TensorInfo { name, spec, .. }: &TensorInfo, object: &Bound<PyAny>) -> PyResult<Vec<f64>> {
    let array = Array::of(name, object, Some(0))?;
    if array.dims != spec.dims() {
        return Err(invalid(format!(
            "{name} has the shape {:?}, and the graph has {:?}",
            array.dims,
            spec.dims()
        )));
    }
    let reaches =
        || array.dims.iter().zip(&array.strides).map(|(&size, stride)| (size as i64 - 1) * stride);
    let (low, high): (i64, i64) =
        (reaches().map(|it| it.min(0)).sum(), reaches().map(|it| it.max(0)).sum());
    let size = array.dtype.bytes() as usize;
    let (start, length) =
        (array.address.wrapping_add_signed(low * size as i64), (high - low + 1) as usize * size);
    let bytes = match array.gpu {
        Some(ordinal) => {
            let (_current, stream) = (KeepCurrent::new(), dlpack::current_stream(object, ordinal)?);
            let gpu = devices::gpu(ordinal, stream.unwrap_or(0))?;
            // SAFETY: `array` keeps this memory alive, and reading waits for the copy.
            unsafe { Buffer::from_raw(&gpu, start, length) }.read().raise()?
        }
        // SAFETY: these are the bytes from the array's lowest element to its highest.
        None => unsafe { std::slice::from_raw_parts(start as *const u8, length) }.to_vec(),
    };
    let places =
        array.dims.iter().zip(&array.strides).fold(vec![-low], |places, (&size, stride)| {
            places
                .iter()
                .flat_map(|place| (0..size as i64).map(move |at| place + at * stride))
                .collect()
        });
    Ok(places
        .iter()
        .map(|&place| spec.dtype().round(array.dtype.decode(&bytes[place as usize * size..])))
        .collect())
}

#[pymethods]
impl Graph {
    /// Evaluates the graph in f64 on the CPU, with no cuDNN. It gives a NumPy array for each output,
    /// under its token and under its name. An element that cuDNN leaves unwritten is NaN.
    fn reference<'py>(&self, inputs: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
        let (py, mut hints, mut given) = (inputs.py(), Hints::default(), Tensors::new());
        for (key, object) in inputs {
            let tensor = key.extract::<Key>()?.find(&self.0)?;
            match tensor.role {
                TensorRole::Scalar => {
                    _ = hints.constants.insert(tensor.name.clone(), object.extract()?)
                }
                TensorRole::Input => {
                    _ = given.insert(tensor.name.clone(), values(tensor, &object)?.into())
                }
                _ => {}
            }
        }
        for TensorInfo { name, .. } in self.0.tensors().iter().filter(|it| {
            matches!(it.role, TensorRole::Input | TensorRole::Scalar) && it.constant().is_none()
        }) {
            if !given.contains_key(name) && !hints.constants.contains_key(name) {
                return Err(invalid(format!("{name} is not given")));
            }
        }
        for tensor in self.0.tensors().iter().filter(|tensor| self.0.steers(tensor)) {
            self.0
                .test_indices(
                    tensor,
                    &Vec::from_iter(given[&tensor.name].iter().map(|&it| it as i32)),
                )
                .raise()?;
            hints
                .draws
                .insert(tensor.name.clone(), Draws::given(given[&tensor.name].iter().copied()));
        }
        let graphs = [self.0.clone()];
        let results = py.detach(|| {
            let computation = Computation::new(&graphs, hints)?;
            computation.require_room(1)?;
            let names = Vec::from_iter(computation.outputs().map(str::to_owned));
            let trial = Trial::new(computation, given);
            names
                .into_iter()
                .map(|name| Ok((trial.expected(&name)?, name)))
                .collect::<cudnn::Result<Vec<_>>>()
        });
        let all = PyDict::new(py);
        for (values, name) in results.raise()? {
            let tensor = Key::Name(name).find(&self.0)?;
            let bytes = PyByteArray::new(
                py,
                &Vec::from_iter(values.iter().flat_map(|value| value.to_ne_bytes())),
            );
            let array = py
                .import("numpy")?
                .call_method1("frombuffer", (bytes,))?
                .call_method1("reshape", (tensor.spec.dims(),))?;
            all.set_item(Tensor(self.0.token(tensor)), &array)?;
            all.set_item(&tensor.name, array)?;
        }
        Ok(all)
    }
}
