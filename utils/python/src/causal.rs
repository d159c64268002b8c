//! Our causal conv1d kernels, for `cudnn_samples.torch`. It checks the tensors, and passes their addresses.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use causal_kernels::{
    Activation, B2b, Conv1d, Decoding, Direction, Element, Foreign, Layout, Machine, Pass,
    Schedule, Sizes, Update,
};
use cudnn::Needs;
use gpu::{Gpu, Module, Nvrtc, Source};
use pyo3::prelude::*;

use crate::devices::{self, KeepCurrent};
use crate::dlpack::dtype_named;
use crate::errors::{CudnnError, Raise, invalid};

/// A GPU's number and a stream.
type Place = [usize; 2];

static TOOLS: Mutex<BTreeMap<Place, (Gpu, Nvrtc)>> = Mutex::new(BTreeMap::new());

fn tools(py: Python, place @ [device, stream]: Place) -> PyResult<(Gpu, Nvrtc)> {
    let known = || TOOLS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(tools) = known().get(&place) {
        return Ok(tools.clone());
    }
    let (gpu, cudnn) = (devices::gpu(device, stream)?, devices::cudnn(py, Needs::default())?);
    let library =
        cudnn.nvrtc().ok_or_else(|| CudnnError::new_err("there is no NVRTC to compile with"))?;
    let nvrtc = cudnn::search::kernel_folder()
        .into_iter()
        .fold(Nvrtc::open(library).raise()?, Nvrtc::with_cache);
    Ok(known().entry(place).or_insert((gpu, nvrtc)).clone())
}

/// Gives what `make` makes. Its source stays loaded for good, since a CUDA graph may replay it at any time.
fn compiled<T>(
    py: Python,
    place: Place,
    make: impl FnOnce(&Gpu, &Nvrtc) -> gpu::Result<(T, Source)>,
) -> PyResult<T> {
    let (_current, compile) = (KeepCurrent::new(), || {
        let (gpu, nvrtc) = tools(py, place)?;
        let (made, source) = make(&gpu, &nvrtc).raise()?;
        Module::compile(&gpu, &nvrtc, &source).map(std::mem::forget).map(|()| made).raise()
    });
    gpu::beside_any_capture(compile).raise()?
}

fn problem(
    [batch, dim, seq_len, width]: [u64; 4],
    dtype: &Bound<PyAny>,
    silu: bool,
) -> PyResult<Conv1d> {
    let element = match dtype_named(dtype)? {
        cudnn::DataType::F32 => Element::F32,
        cudnn::DataType::F16 => Element::F16,
        cudnn::DataType::Bf16 => Element::Bf16,
        other => return Err(invalid(format!("the causal kernels take no {other}"))),
    };
    let activation = if silu { Activation::Silu } else { Activation::Identity };
    Ok(Conv1d {
        sizes: Sizes { batch, dim, seq_len, element },
        width,
        layout: Layout::Ncw,
        activation,
    })
}

/// The decode step of one layer on one stream.
#[pyclass(module = "cudnn_samples._native", frozen)]
pub struct CausalUpdate(Update);

#[pymethods]
impl CausalUpdate {
    #[new]
    #[pyo3(signature = (place, sizes, dtype, *, silu, x_strides, states, state_strides, f32_weights, has_rings, is_aligned))]
    fn new(
        py: Python,
        place: Place,
        sizes: [u64; 4],
        dtype: &Bound<PyAny>,
        silu: bool,
        x_strides: [u64; 3],
        states: [u64; 2],
        state_strides: [u64; 3],
        f32_weights: bool,
        has_rings: bool,
        is_aligned: bool,
    ) -> PyResult<Self> {
        let conv = problem(sizes, dtype, silu)?;
        let step =
            Decoding { conv, x_strides, states, state_strides, f32_weights, has_rings, is_aligned };
        compiled(py, place, |gpu, nvrtc| {
            Ok((CausalUpdate(Update::new(gpu, nvrtc, step)?), step.source(Machine::of(gpu))?))
        })
    }

    fn launch(&self, addresses: [u64; 7]) -> PyResult<()> {
        let _current = KeepCurrent::new();
        // SAFETY: the one caller has checked the tensors, which a CUDA graph of PyTorch's keeps alive.
        unsafe { gpu::in_any_capture(|| self.0.launch(addresses)) }.raise()
    }
}

/// One direction of one problem on one stream.
#[pyclass(module = "cudnn_samples._native", frozen)]
pub struct CausalPass(Pass);

#[pymethods]
impl CausalPass {
    /// With a `proj_width` it is a back-to-back block, and `sizes` ends in the mixer's width.
    #[new]
    #[pyo3(signature = (
        place, sizes, dtype, is_backward, *,
        silu=false, channels_last=false, f32_weights=false, slice=None, is_numbered=false, proj_width=None
    ))]
    fn new(
        py: Python,
        place: Place,
        sizes: [u64; 4],
        dtype: &Bound<PyAny>,
        is_backward: bool,
        silu: bool,
        channels_last: bool,
        f32_weights: bool,
        slice: Option<[u64; 3]>,
        is_numbered: bool,
        proj_width: Option<u64>,
    ) -> PyResult<Self> {
        let layout = if channels_last { Layout::Nwh } else { Layout::Ncw };
        let conv = Conv1d { layout, ..problem(sizes, dtype, silu)? };
        let block = proj_width.map(|proj_width| B2b {
            sizes: conv.sizes,
            proj_width,
            mixer_width: conv.width,
        });
        let direction = if is_backward { Direction::Backward } else { Direction::Forward };
        compiled(py, place, |gpu, nvrtc| {
            let (foreign, machine) =
                (Foreign { f32_weights, slice, is_numbered }, Machine::of(gpu));
            let schedule = match block {
                Some(block) => Schedule::b2b(&block, direction, machine)?,
                None => Schedule::foreign(&conv, foreign, direction, machine)?,
            };
            let source = schedule.source().clone();
            Ok((CausalPass(Pass::new(gpu, nvrtc, schedule)?), source))
        })
    }

    #[getter]
    fn parts(&self) -> u64 {
        self.0.parts()
    }

    fn launch(&self, tensors: Vec<u64>, part_stride: u64, numbers: u64) -> PyResult<()> {
        let _current = KeepCurrent::new();
        // SAFETY: the one caller has checked the tensors, which a CUDA graph of PyTorch's keeps alive.
        unsafe { gpu::in_any_capture(|| self.0.launch_raw(&tensors, part_stride, numbers)) }.raise()
    }
}
