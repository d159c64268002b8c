//! Our causal conv1d kernels, for `cudnn_samples.torch`. It checks the tensors, and passes their addresses.

use causal_kernels::{
    Activation, Conv1d, Element, Gradients, InputGradients, Inputs, Kernels, Layout, Sizes,
    Strided, Update,
};
use cudnn::Needs;
use gpu::{Buffer, Gpu, Nvrtc};
use pyo3::prelude::*;

use crate::devices::{self, KeepCurrent};
use crate::dlpack::dtype_named;
use crate::errors::{CudnnError, Raise, invalid};

/// The kernels of one problem on one stream. Each tensor is given as the address of packed memory.
#[pyclass(module = "cudnn_samples._native", frozen)]
pub struct CausalKernels {
    gpu: Gpu,
    kernels: Kernels<Conv1d>,
    /// Those of x, of the weights and of the bias.
    elements: [u64; 3],
    size: u64,
}

impl CausalKernels {
    fn buffer(&self, address: u64, like: usize, size: u64) -> Buffer {
        // SAFETY: the one caller passes tensors of these sizes, which PyTorch frees in the stream's order.
        unsafe { Buffer::from_raw(&self.gpu, address, (self.elements[like] * size) as usize) }
    }

    fn inputs(&self, addresses: [u64; 3]) -> Inputs {
        let [x, w, b] = [0, 1, 2].map(|at| self.buffer(addresses[at], at, self.size));
        Inputs { x, w, b }
    }
}

fn tools(py: Python, [device, stream]: [usize; 2]) -> PyResult<(Gpu, Nvrtc)> {
    let (gpu, cudnn) = (devices::gpu(device, stream)?, devices::cudnn(py, Needs::default())?);
    let nvrtc = Nvrtc::open(
        cudnn.nvrtc().ok_or_else(|| CudnnError::new_err("there is no NVRTC to compile with"))?,
    )
    .raise()?;
    let folder = cudnn::search::cache_folder().map(|folder| folder.join("kernels"));
    Ok((gpu, folder.into_iter().fold(nvrtc, |nvrtc, folder| nvrtc.with_cache(folder))))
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
    let problem = Conv1d {
        sizes: Sizes { batch, dim, seq_len, element },
        width,
        layout: Layout::Ncw,
        activation,
    };
    problem.validate().raise().map(|()| problem)
}

/// The decode step of one layer on one stream.
#[pyclass(module = "cudnn_samples._native", frozen)]
pub struct CausalUpdate(Update);

#[pymethods]
impl CausalUpdate {
    #[new]
    fn new(
        py: Python,
        place: [usize; 2],
        dim: u64,
        width: u64,
        dtype: &Bound<PyAny>,
        silu: bool,
        f32_weights: bool,
    ) -> PyResult<Self> {
        let (_current, (gpu, nvrtc)) = (KeepCurrent::new(), tools(py, place)?);
        Update::new(&gpu, &nvrtc, &problem([1, dim, 1, width], dtype, silu)?, f32_weights)
            .map(CausalUpdate)
            .raise()
    }

    /// x and the states are each an address, a shape and strides.
    fn launch(&self, strided: [(u64, [u64; 3], [u64; 3]); 2], packed: [u64; 5]) -> PyResult<()> {
        let _current = KeepCurrent::new();
        let [x, states] = strided.map(|(address, [entries, _, steps], strides)| Strided {
            address,
            entries,
            steps,
            strides,
        });
        // SAFETY: the one caller has checked the tensors, and keeps this kernel for good.
        unsafe { gpu::in_any_capture(|| self.0.launch(x, states, packed)) }.raise()
    }
}

#[pymethods]
impl CausalKernels {
    #[new]
    fn new(
        py: Python,
        place: [usize; 2],
        sizes: [u64; 4],
        dtype: &Bound<PyAny>,
        channels_last: bool,
        silu: bool,
        deterministic: bool,
    ) -> PyResult<Self> {
        let (_current, (gpu, nvrtc), [batch, dim, seq_len, width]) =
            (KeepCurrent::new(), tools(py, place)?, sizes);
        let problem = Conv1d {
            layout: if channels_last { Layout::Nwh } else { Layout::Ncw },
            ..problem(sizes, dtype, silu)?
        };
        let kernels = Kernels::new(&gpu, &nvrtc, problem).deterministic(deterministic);
        Ok(CausalKernels {
            gpu,
            kernels,
            elements: [batch * dim * seq_len, dim * width, dim],
            size: problem.sizes.element.bytes(),
        })
    }

    fn forward(&self, inputs: [u64; 3], y: u64) -> PyResult<()> {
        let _current = KeepCurrent::new();
        // SAFETY: PyTorch's CUDA graph keeps the tensors that it captured, and the caller keeps these kernels for good.
        unsafe {
            gpu::in_any_capture(|| {
                self.kernels.forward(&self.inputs(inputs), &self.buffer(y, 0, self.size))
            })
        }
        .raise()
    }

    /// The gradients of the weights and of the bias are f32.
    fn backward(&self, inputs: [u64; 3], dy: u64, gradients: [u64; 3]) -> PyResult<()> {
        let (_current, dy) = (KeepCurrent::new(), self.buffer(dy, 0, self.size));
        let [dx, dw, db] =
            [0, 1, 2].map(|at| self.buffer(gradients[at], at, if at == 0 { self.size } else { 4 }));
        let to = InputGradients { dx, dw, db };
        // SAFETY: as in the forward pass.
        unsafe {
            gpu::in_any_capture(|| {
                self.kernels.backward(&self.inputs(inputs), &dy, &to, Gradients::Overwrite)
            })
        }
        .raise()
    }
}
