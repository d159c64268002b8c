//! Running a plan on the caller's arrays, once each has been held against its tensor.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use cudnn::{Binding, Handle, Plan, TensorInfo, TensorRole};
use gpu::Buffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::devices::{self, KeepCurrent};
use crate::dlpack::{self, Array};
use crate::errors::{Raise, invalid};
use crate::graph::Key;

/// For each stream, the workspace under the uid 0, and each output that only the plan itself needs.
#[derive(Default)]
pub struct Scratch(Mutex<HashMap<(usize, i64), Buffer>>);

impl Scratch {
    fn address(&self, handle: &Handle, key: (usize, i64), bytes: u64) -> PyResult<*mut c_void> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if bytes > 0 && !all.contains_key(&key) {
            all.insert(key, handle.gpu().alloc(bytes as usize).raise()?);
        }
        Ok(all.get(&key).map_or(0, Buffer::address) as *mut c_void)
    }
}

fn require_fit(
    TensorInfo { name, spec, .. }: &TensorInfo,
    array: &Array,
    is_ragged: bool,
    ordinal: usize,
) -> PyResult<()> {
    let is_strided_alike = || {
        itertools::izip!(spec.dims(), spec.strides(), &array.strides)
            .all(|(&size, &ours, &theirs)| size == 1 || ours as i64 == theirs)
    };
    // Types of four bits come packed in bytes, and a ragged tensor in any shape that holds its tokens.
    let is_packed = spec.dtype().bits() == 4
        && array.dtype.bits() == 8
        && array.dims.iter().product::<u64>() == spec.bytes();
    let fault = match array.gpu {
        None => format!("is on the CPU, and the plan is for GPU {ordinal}"),
        Some(other) if other != ordinal => {
            format!("is on GPU {other}, and the plan is for GPU {ordinal}")
        }
        _ if !array.address.is_multiple_of(spec.alignment()) => {
            format!("is not aligned to {} bytes", spec.alignment())
        }
        _ if is_packed => return Ok(()),
        _ if array.dtype != spec.dtype() => {
            return Err(PyTypeError::new_err(format!(
                "{name} is {}, and the graph has {}",
                array.dtype,
                spec.dtype()
            )));
        }
        _ if is_ragged => return Ok(()),
        _ if array.dims != spec.dims() => {
            format!("has the shape {:?}, and the graph has {:?}", array.dims, spec.dims())
        }
        _ if !is_strided_alike() => {
            format!("has the strides {:?}, and the graph has {:?}", array.strides, spec.strides())
        }
        _ => return Ok(()),
    };
    Err(invalid(format!("{name} {fault}")))
}

pub fn execute(
    plan: &Plan,
    ordinal: usize,
    scratch: &Scratch,
    tensors: &Bound<PyDict>,
    stream: Option<usize>,
) -> PyResult<()> {
    let (_current, graph) = (KeepCurrent::new(), plan.graph());
    let current = || {
        tensors.iter().find_map(|(_, object)| dlpack::current_stream(&object, ordinal).transpose())
    };
    let stream = stream.map(Ok).or_else(current).unwrap_or(Ok(0))?;
    let (count, mut numbers) = (tensors.len(), Vec::new());
    let (mut pointers, mut arrays, mut uses) =
        (Vec::with_capacity(count), Vec::with_capacity(count), Vec::with_capacity(count));
    for (key, object) in tensors {
        let tensor @ TensorInfo { name, spec, uid, .. } =
            key.extract::<Key>()?.find(graph.source())?;
        match tensor.role {
            TensorRole::Virtual => {
                return Err(invalid(format!("{name} is virtual: make it an output")));
            }
            TensorRole::Scalar => {
                let number = object
                    .extract::<i64>()
                    .map(Binding::from)
                    .or_else(|_| object.extract::<f64>().map(Binding::from));
                let held = number
                    .ok()
                    .and_then(|number| number.as_scalar(spec.dtype()))
                    .ok_or_else(|| {
                        PyTypeError::new_err(format!(
                            "{name} takes a number that {} can hold",
                            spec.dtype()
                        ))
                    })?;
                let mut bytes = [0; 8];
                bytes[..held.len()].copy_from_slice(&held);
                numbers.push((*uid, u64::from_ne_bytes(bytes)));
            }
            _ => {
                let (array, is_ragged) =
                    (Array::of(name, &object, Some(stream))?, tensor.offsets().is_some());
                require_fit(tensor, &array, is_ragged, ordinal)?;
                let is_written = graph.writes(tensor);
                if is_written && array.is_read_only {
                    return Err(invalid(format!("{name} is written, and its array is read-only")));
                }
                uses.push((
                    &**name,
                    array.address..array.address + if is_ragged { 1 } else { spec.bytes() },
                    is_written,
                ));
                pointers.push((*uid, array.address as *mut c_void));
                arrays.push(array);
            }
        }
    }
    gpu::require_separate(&uses).raise()?;
    pointers
        .extend(numbers.iter_mut().map(|(uid, number)| (*uid, std::ptr::from_mut(number).cast())));
    let handle = devices::handle(tensors.py(), ordinal, stream)?;
    for TensorInfo { name, spec, uid, role, .. } in graph.bound_tensors() {
        if pointers.iter().all(|(given, _)| given != uid) {
            let is_scratch =
                *role == TensorRole::Output && ["row_dots", "dq_sums"].contains(&&**name);
            if !is_scratch {
                return Err(invalid(format!("{name} is not given")));
            }
            pointers.push((*uid, scratch.address(&handle, (stream, *uid), spec.bytes())?));
        }
    }
    let workspace = scratch.address(&handle, (stream, 0), plan.workspace_bytes())?;
    // SAFETY: each array was held against its tensor. As with any library's kernel, the caller keeps them
    // until it has run, and vouches for the values that steer addresses.
    unsafe { plan.execute_raw(&handle, &pointers, workspace) }.raise()
}
