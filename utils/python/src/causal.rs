//! Our causal conv1d kernels, for `cudnn_samples.torch`. It checks the tensors, and passes their addresses.

use causal_kernels::{
    Activation, B2b, B2bGradients, B2bInputs, Conv1d, Element, Gradients, InputGradients, Inputs,
    Kernels, Layout, Sizes, Strided, Update,
};
use cudnn::Needs;
use gpu::{Buffer, Gpu, Nvrtc};
use itertools::Either::{self, Left, Right};
use itertools::Itertools;
use pyo3::prelude::*;

use crate::devices::{self, KeepCurrent};
use crate::dlpack::dtype_named;
use crate::errors::{CudnnError, Raise, invalid};

/// The kernels of one problem on one stream.
#[pyclass(module = "cudnn_samples._native", frozen)]
pub struct CausalKernels {
    gpu: Gpu,
    kernels: Either<Kernels<Conv1d>, Kernels<B2b>>,
}

fn tools(py: Python, [device, stream]: [usize; 2]) -> PyResult<(Gpu, Nvrtc)> {
    let (gpu, cudnn) = (devices::gpu(device, stream)?, devices::cudnn(py, Needs::default())?);
    let nvrtc = Nvrtc::open(
        cudnn.nvrtc().ok_or_else(|| CudnnError::new_err("there is no NVRTC to compile with"))?,
    )
    .raise()?;
    Ok((gpu, cudnn::search::kernel_folder().into_iter().fold(nvrtc, Nvrtc::with_cache)))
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
    /// With a `proj_width` it is a back-to-back block, and `sizes` ends in the mixer's width.
    #[new]
    fn new(
        py: Python,
        place: [usize; 2],
        sizes: [u64; 4],
        dtype: &Bound<PyAny>,
        channels_last: bool,
        silu: bool,
        deterministic: bool,
        proj_width: Option<u64>,
    ) -> PyResult<Self> {
        let (_current, (gpu, nvrtc)) = (KeepCurrent::new(), tools(py, place)?);
        let conv = Conv1d {
            layout: if channels_last { Layout::Nwh } else { Layout::Ncw },
            ..problem(sizes, dtype, silu)?
        };
        let kernels = match proj_width.map(|proj_width| B2b {
            sizes: conv.sizes,
            proj_width,
            mixer_width: conv.width,
        }) {
            None => Left(Kernels::new(&gpu, &nvrtc, conv).deterministic(deterministic)),
            Some(block) => Right(Kernels::new(&gpu, &nvrtc, block).deterministic(deterministic)),
        };
        Ok(CausalKernels { gpu, kernels })
    }

    /// Queues the pass that takes so many tensors. Each is packed, and given as its address and its bytes.
    fn launch(&self, tensors: Vec<(u64, usize)>) -> PyResult<()> {
        // SAFETY: the one caller passes live tensors, which PyTorch frees in the stream's order.
        let buffer = |(address, bytes)| unsafe { Buffer::from_raw(&self.gpu, address, bytes) };
        let (_current, all) = (KeepCurrent::new(), tensors.into_iter().map(buffer).collect_vec());
        let at = |index: usize| all[index].clone();
        let plain = || Inputs { x: at(0), w: at(1), b: at(2) };
        let block = || B2bInputs { x: at(0), w_proj: at(1), w_mixer: at(2), skip: at(3) };
        let launch = || match (&self.kernels, &all[..]) {
            (Left(kernels), [_, _, _, y]) => kernels.forward(&plain(), y),
            (Left(kernels), [_, _, _, dy, _, _, _]) => {
                let to = InputGradients { dx: at(4), dw: at(5), db: at(6) };
                kernels.backward(&plain(), dy, &to, Gradients::Overwrite)
            }
            (Right(kernels), [_, _, _, _, y, y_gated]) => kernels.forward(&block(), y, y_gated),
            (Right(kernels), [_, _, _, _, y, dy, _, _, _, _]) => {
                let to = B2bGradients { dx: at(6), dw_proj: at(7), dw_mixer: at(8), dskip: at(9) };
                kernels.backward(&block(), [y, dy], &to, Gradients::Overwrite)
            }
            _ => Err(gpu::Error::Invalid(format!("no pass takes {} tensors", all.len()))),
        };
        // SAFETY: PyTorch's CUDA graph keeps the tensors that it captured, and the caller keeps these kernels.
        unsafe { gpu::in_any_capture(launch) }.raise()
    }
}
