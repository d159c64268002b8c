//! Looking at another library's tensor through DLPack, with no copy.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudnn::DataType::{self, *};
use cudnn::{Layout, TensorSpec};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::errors::invalid;

const CPU: c_int = 1;
const CUDA: c_int = 2;
const PINNED: c_int = 3;
const READ_ONLY: u64 = 1;
/// Each with DLPack's code for its kind, and its name in NumPy and PyTorch.
const TYPES: [(DataType, u8, &str); 12] = [
    (F64, 2, "float64"),
    (F32, 2, "float32"),
    (F16, 2, "float16"),
    (Bf16, 4, "bfloat16"),
    (F8E4M3, 10, "float8_e4m3fn"),
    (F8E5M2, 12, "float8_e5m2"),
    (F8E8M0, 14, "float8_e8m0fnu"),
    (I8, 0, "int8"),
    (I32, 0, "int32"),
    (I64, 0, "int64"),
    (U8, 1, "uint8"),
    (U32, 1, "uint32"),
];

#[repr(C)]
#[derive(Clone, Copy)]
struct Described {
    data: *mut c_void,
    device: [c_int; 2],
    rank: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    owner: [*mut c_void; 2],
    flags: u64,
    tensor: Described,
}

/// The calls that a library may offer in place of `__dlpack__`, which takes microseconds.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    unused: [*mut c_void; 4],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Described) -> c_int>,
    current_stream: unsafe extern "C" fn(c_int, i32, *mut *mut c_void) -> c_int,
}

pub struct Array<'py> {
    /// It keeps the memory alive.
    _owner: Bound<'py, PyAny>,
    pub dtype: DataType,
    pub dims: Vec<u64>,
    pub strides: Vec<i64>,
    pub address: u64,
    /// `None` for the host's memory.
    pub gpu: Option<usize>,
    pub is_read_only: bool,
}

fn exchange(object: &Bound<PyAny>) -> Option<&'static Exchange> {
    let capsule =
        object.get_type().getattr(intern!(object.py(), "__dlpack_c_exchange_api__")).ok()?;
    let pointer =
        capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    // SAFETY: DLPack promises this table under that name, for as long as the process lives.
    Some(unsafe { pointer.cast::<Exchange>().as_ref() }).filter(|table| table.version[0] == 1)
}

/// The GPU that a tensor is on, and the stream that its library is using there, if it says.
pub fn current_stream(object: &Bound<PyAny>, gpu: usize) -> PyResult<Option<usize>> {
    let (Some(table), mut stream) = (exchange(object), null_mut()) else { return Ok(None) };
    // SAFETY: `stream` outlives the call.
    match unsafe { (table.current_stream)(CUDA, gpu as i32, &mut stream) } {
        0 => Ok(Some(stream.addr())),
        _ => Err(PyErr::fetch(object.py())),
    }
}

/// Takes our short names, and the types of NumPy, PyTorch and JAX.
pub fn dtype_named(dtype: &Bound<PyAny>) -> PyResult<DataType> {
    let text = dtype.getattr("__name__").unwrap_or(dtype.clone()).str()?.to_string().to_lowercase();
    let name = text.trim_start_matches("torch.");
    let long = TYPES.iter().find(|(.., long)| *long == name).map(|(dtype, ..)| dtype);
    let found = long.or(DataType::ALL.iter().find(|dtype| dtype.to_string() == name));
    found.copied().ok_or_else(|| invalid(format!("{text} is no type of cuDNN's")))
}

impl<'py> Array<'py> {
    /// With a `stream`, the library makes that wait for whatever still writes the tensor.
    pub fn of(name: &str, object: &Bound<'py, PyAny>, stream: Option<usize>) -> PyResult<Self> {
        let unreadable = |cause: PyErr| {
            PyTypeError::new_err(format!("{name} cannot be read through DLPack: {cause}"))
        };
        let (tensor, owner, flags) = Self::described(object, stream).map_err(unreadable)?;
        let is_it = |(dtype, kind, _): &&(DataType, u8, _)| {
            (*kind, dtype.bits(), 1) == (tensor.kind, tensor.bits.into(), tensor.lanes)
        };
        let &(dtype, ..) = TYPES
            .iter()
            .find(is_it)
            .ok_or_else(|| PyTypeError::new_err(format!("{name} has a type that cuDNN lacks")))?;
        let list = |first: *const i64| match tensor.rank {
            // SAFETY: DLPack gives one for each axis, and they live as long as `owner`.
            1.. => unsafe { std::slice::from_raw_parts(first, tensor.rank as usize) },
            _ => &[],
        };
        let dims = Vec::from_iter(list(tensor.shape).iter().map(|&size| size as u64));
        let strides = match tensor.strides.is_null() {
            true => TensorSpec::new(dtype, &dims, Layout::ChannelsFirst)
                .strides()
                .iter()
                .map(|&it| it as i64)
                .collect(),
            false => list(tensor.strides).to_vec(),
        };
        let gpu = match tensor.device {
            [CPU | PINNED, _] => None,
            [CUDA, ordinal] => Some(ordinal as usize),
            _ => return Err(invalid(format!("{name} is neither on the CPU nor on a CUDA GPU"))),
        };
        if tensor.data.is_null() && !dims.contains(&0) {
            return Err(invalid(format!("{name} has no memory")));
        }
        let address = tensor.data.addr() as u64 + tensor.byte_offset;
        Ok(Array {
            _owner: owner,
            dtype,
            dims,
            strides,
            address,
            gpu,
            is_read_only: flags & READ_ONLY != 0,
        })
    }

    fn described(
        object: &Bound<'py, PyAny>,
        stream: Option<usize>,
    ) -> PyResult<(Described, Bound<'py, PyAny>, u64)> {
        let py = object.py();
        // PyTorch keeps such a sign beside the memory, and DLPack leaves it out.
        if let Some(is_negated) = object.getattr_opt(intern!(py, "is_neg"))?
            && is_negated.call0()?.is_truthy()?
        {
            return Err(invalid("it is a negated view: call resolve_neg()"));
        }
        if let Some(describe) = exchange(object).and_then(|table| table.describe) {
            let mut tensor = std::mem::MaybeUninit::uninit();
            // SAFETY: the table is this object's type's, and the call fills `tensor` if it gives 0.
            return match unsafe { describe(object.as_ptr(), tensor.as_mut_ptr()) } {
                // SAFETY: as above.
                0 => Ok((unsafe { tensor.assume_init() }, object.clone(), 0)),
                _ => Err(PyErr::fetch(py)),
            };
        }
        let (options, [kind, _]) =
            (PyDict::new(py), object.call_method0("__dlpack_device__")?.extract::<[c_int; 2]>()?);
        // To DLPack the default stream is 1.
        options.set_item("stream", stream.filter(|_| kind == CUDA).map(|stream| stream.max(1)))?;
        let newer = options.copy()?;
        newer.set_item("max_version", (1, 0))?;
        let export = |options| object.call_method("__dlpack__", (), Some(options));
        let owner = export(&newer).or_else(|error| {
            if error.is_instance_of::<PyTypeError>(py) { export(&options) } else { Err(error) }
        })?;
        let capsule = owner.cast::<PyCapsule>()?;
        // SAFETY: the capsule's name says which struct it holds, and `owner` keeps that alive.
        unsafe {
            match capsule.pointer_checked(Some(c"dltensor_versioned")) {
                Ok(pointer) => {
                    let Versioned { tensor, flags, .. } = *pointer.cast().as_ptr();
                    Ok((tensor, owner, flags))
                }
                Err(_) => {
                    Ok((*capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ptr(), owner, 0))
                }
            }
        }
    }

    pub fn spec(&self, name: &str) -> PyResult<TensorSpec> {
        let stride = |(&stride, &size): (&i64, &u64)| {
            u64::try_from(stride).ok().filter(|&it| it > 0).or((size == 1).then_some(1))
        };
        let strides: Option<Vec<_>> = self.strides.iter().zip(&self.dims).map(stride).collect();
        let refusal = || {
            invalid(format!(
                "{name} has the strides {:?}, and each must be above 0: make it contiguous",
                self.strides
            ))
        };
        let alignment = 1 << (self.address | 16).trailing_zeros();
        let spec = strided(self.dtype, &self.dims, &strides.ok_or_else(refusal)?);
        // Memory on the host stands for a tensor that will lie elsewhere.
        Ok(if self.gpu.is_some() { spec.with_alignment(alignment) } else { spec })
    }
}

/// A tensor whose strides also tell the layout of the results that are computed from it.
pub fn strided(dtype: DataType, dims: &[u64], strides: &[u64]) -> TensorSpec {
    let is_last = dims.len() > 2 && strides.get(1) == Some(&1) && strides.last() != Some(&1);
    TensorSpec::new(dtype, dims, if is_last { Layout::ChannelsLast } else { Layout::ChannelsFirst })
        .with_strides(strides)
}
