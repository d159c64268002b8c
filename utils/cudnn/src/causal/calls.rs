//! cuDNN's causal conv1d calls. They need no graph, plan or handle: only a stream.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use cudnn_sys::{
    Api, cudnnCausalConv1dActivation_t as RawActivation, cudnnDataType_t, cudnnStatus_t,
};
use gpu::{Buffer, Gpu};

use super::problem::*;
use crate::library::function;
pub use crate::search::toolkits;
use crate::{Cudnn, DataType, Error, Result, Status, Version, install};

/// The first version with the plain calls. NWH and B2B came with 9.24.
pub const FIRST_VERSION: Version = Version(92200);
/// The first version in which the order of NWH weights was measured.
const WEIGHT_ORDER_KNOWN: Version = Version(92900);

/// How a library reads the weights of an NWH call, and writes their gradient.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WeightOrder {
    /// (K, D), as measured on 9.29.
    TapsFirst,
    /// (D, K), as the 9.24 header says.
    ChannelsFirst,
}

/// The calls of one library, which stays loaded.
///
/// The first call for each width, type, layout, direction and alignment compiles for 6 to 42 s, in
/// every process, and needs a CUDA toolkit's headers.
#[derive(Clone, Copy)]
pub struct Calls {
    pub(super) api: &'static Api,
    /// Unknown for a library that stands alone.
    version: Option<Version>,
}

/// The toolkit whose headers cuDNN would compile with.
pub fn cuda_headers() -> Option<PathBuf> {
    toolkits().find(|root| root.join("include/cuda_fp16.h").exists())
}

/// Says why a cuDNN for this major version of CUDA could not compile with a toolkit's headers.
pub fn unfit_headers(toolkit: &Path, cuda_major: u32) -> Option<String> {
    let header = files::read_text(&toolkit.join("include/cuda.h")).unwrap_or_default();
    let version = header.lines().find_map(|line| line.strip_prefix("#define CUDA_VERSION "));
    let major = version.and_then(|version| Some(version.trim().parse::<u32>().ok()? / 1000));
    let has = |folder: &&str| toolkit.join(folder).join("cuda/std/tuple").exists();
    match major.filter(|&major| major != cuda_major) {
        Some(major) => Some(format!("is for CUDA {major}, and cuDNN for CUDA {cuda_major}")),
        None if ["include", "include/cccl"].iter().any(has) => None,
        None => Some("lacks cuda/std/tuple".into()),
    }
}

impl Calls {
    /// The calls of an open cuDNN, or `NotSupported` before 9.22.
    pub fn of(cudnn: Cudnn) -> Result<Calls> {
        if cudnn.version() < FIRST_VERSION {
            let message = format!(
                "causal conv1d needs cuDNN {FIRST_VERSION}, and this is {}",
                cudnn.version()
            );
            return Err(Error::NotSupported(message));
        }
        Calls { api: cudnn.api(), version: Some(cudnn.version()) }.checked()
    }

    /// The calls of a `libcudnn_ext.so.9`, which needs no other part of cuDNN.
    pub fn open(library: &Path) -> Result<Calls> {
        let file = library.canonicalize().map_err(|cause| files::Error::new(library, cause))?;
        let api = ManuallyDrop::into_inner(install::open_api(&file)?);
        Calls { api: Box::leak(Box::new(api)), version: None }.checked()
    }

    fn checked(self) -> Result<Calls> {
        let _forward = function!(self.api, cudnnCausalConv1dForward);
        // SAFETY: the version check takes no arguments.
        let status = unsafe { function!(self.api, cudnnSubquadraticOpsVersionCheck)() };
        check(status, "cudnnSubquadraticOpsVersionCheck")?;
        Ok(self)
    }

    /// Whether this library has the call for `conv`, and can run it safely.
    pub fn supports(&self, conv: &Conv1d) -> Result<()> {
        conv.sizes.validate(&[("width", conv.width.min(MAX_WIDTH))])?;
        if conv.layout == Layout::Nwh {
            self.api.cudnnCausalConv1dNwhForward.as_ref().map_err(|_| too_old("NWH"))?;
        }
        // Wider NWH filters are reported to fault, which loses the context.
        require_width(conv.width, if conv.layout == Layout::Nwh { 128 } else { MAX_WIDTH })?;
        require_c_int(conv.sizes.elements().max(conv.sizes.dim * conv.width))
    }

    /// Like [`Self::supports`].
    pub fn supports_b2b(&self, block: &B2b) -> Result<()> {
        block.validate()?;
        self.api.cudnnB2BCausalConv1dForward.as_ref().map_err(|_| too_old("B2B"))?;
        require_width(block.proj_width, 32)?;
        require_width(block.mixer_width, MAX_WIDTH)?;
        require_c_int((3 * block.sizes.elements()).max(block.sizes.dim * MAX_WIDTH))
    }

    /// Queues the forward pass. NWH weights must be in [`Self::nwh_weight_order`].
    pub fn forward(&self, gpu: &Gpu, conv: &Conv1d, inputs: &Inputs, y: &Buffer) -> Result<()> {
        self.supports(conv)?;
        conv.require_forward(gpu, inputs, y)?;
        let (call, name) = match conv.layout {
            Layout::Ncw => {
                (function!(self.api, cudnnCausalConv1dForward), "cudnnCausalConv1dForward")
            }
            Layout::Nwh => {
                (function!(self.api, cudnnCausalConv1dNwhForward), "cudnnCausalConv1dNwhForward")
            }
        };
        let [x, w, b, y] = pointers([&inputs.x, &inputs.w, &inputs.b, y]);
        let ([batch, dim, len], dtype) = raw_sizes(conv.sizes);
        // SAFETY: every buffer was checked against these sizes, which fit a C int.
        queue(gpu, name, |stream| unsafe {
            call(stream, x, w, b, y, batch, dim, len, conv.width as c_int, dtype, activation(conv))
        })
    }

    /// Queues the backward pass.
    pub fn backward(
        &self,
        gpu: &Gpu,
        conv: &Conv1d,
        inputs: &Inputs,
        dy: &Buffer,
        to: &InputGradients,
        gradients: Gradients,
    ) -> Result<()> {
        self.supports(conv)?;
        conv.prepare_backward(gpu, inputs, dy, to, gradients)?;
        let (call, name) = match conv.layout {
            Layout::Ncw => {
                (function!(self.api, cudnnCausalConv1dBackward), "cudnnCausalConv1dBackward")
            }
            Layout::Nwh => {
                (function!(self.api, cudnnCausalConv1dNwhBackward), "cudnnCausalConv1dNwhBackward")
            }
        };
        let [x, w, b, dy, dx, dw, db] =
            pointers([&inputs.x, &inputs.w, &inputs.b, dy, &to.dx, &to.dw, &to.db]);
        let (([batch, dim, len], dtype), width) = (raw_sizes(conv.sizes), conv.width as c_int);
        // SAFETY: every buffer was checked against these sizes, which fit a C int.
        queue(gpu, name, |stream| unsafe {
            call(
                stream,
                x,
                w,
                b,
                dy,
                dx,
                dw,
                db,
                batch,
                dim,
                len,
                width,
                dtype,
                F32,
                activation(conv),
            )
        })
    }

    /// Queues the block's forward pass. Keep `y` for the backward pass.
    pub fn b2b_forward(
        &self,
        gpu: &Gpu,
        block: &B2b,
        inputs: &B2bInputs,
        y: &Buffer,
        y_gated: &Buffer,
    ) -> Result<()> {
        self.supports_b2b(block)?;
        block.require_forward(gpu, inputs, y, y_gated)?;
        let call = function!(self.api, cudnnB2BCausalConv1dForward);
        let [x, proj, mixer, skip, y, gated] =
            pointers([&inputs.x, &inputs.w_proj, &inputs.w_mixer, &inputs.skip, y, y_gated]);
        let (([batch, dim, len], dtype), kp, km) =
            (raw_sizes(block.sizes), block.proj_width as c_int, block.mixer_width as c_int);
        // SAFETY: every buffer was checked against these sizes, which fit a C int.
        queue(gpu, "cudnnB2BCausalConv1dForward", |stream| unsafe {
            call(stream, x, proj, mixer, skip, y, gated, batch, dim, len, kp, km, dtype)
        })
    }

    /// Queues the block's backward pass. `y` is the forward pass's, and `dy` the gradient of y_gated.
    pub fn b2b_backward(
        &self,
        gpu: &Gpu,
        block: &B2b,
        inputs: &B2bInputs,
        [y, dy]: [&Buffer; 2],
        to: &B2bGradients,
        gradients: Gradients,
    ) -> Result<()> {
        self.supports_b2b(block)?;
        block.prepare_backward(gpu, inputs, [y, dy], to, gradients)?;
        let call = function!(self.api, cudnnB2BCausalConv1dBackward);
        let [x, proj, mixer, skip, y, dy] =
            pointers([&inputs.x, &inputs.w_proj, &inputs.w_mixer, &inputs.skip, y, dy]);
        let [dx, dproj, dmixer, dskip] = pointers([&to.dx, &to.dw_proj, &to.dw_mixer, &to.dskip]);
        let (([batch, dim, len], dtype), kp, km) =
            (raw_sizes(block.sizes), block.proj_width as c_int, block.mixer_width as c_int);
        // SAFETY: every buffer was checked against these sizes, which fit a C int.
        queue(gpu, "cudnnB2BCausalConv1dBackward", |stream| unsafe {
            call(
                stream, x, proj, mixer, skip, y, dy, dx, dproj, dmixer, dskip, batch, dim, len, kp,
                km, dtype, F32,
            )
        })
    }

    /// Whether [`Self::nwh_weight_order`] has to run a kernel, and so to compile one.
    pub fn needs_probe(&self, conv: &Conv1d) -> bool {
        conv.sizes.dim > 1 && self.version.is_none_or(|version| version < WEIGHT_ORDER_KNOWN)
    }

    /// The order of NWH weights. Before 9.29, or for a lone library, this runs one small forward pass.
    ///
    /// The probe takes its type, width and channels from `conv`, so that they share a compilation.
    pub fn nwh_weight_order(&self, gpu: &Gpu, conv: &Conv1d) -> Result<WeightOrder> {
        if !self.needs_probe(conv) {
            return Ok(WeightOrder::TapsFirst);
        }
        let probe = Conv1d {
            sizes: Sizes { batch: 1, seq_len: conv.width, ..conv.sizes },
            layout: Layout::Nwh,
            ..*conv
        };
        self.supports(&probe)?;
        let (size, dim, width) =
            (conv.sizes.element.bytes() as usize, conv.sizes.dim as usize, conv.width as usize);
        // Bytes of 0x3f make a positive number in every type.
        let set = |elements: std::ops::Range<usize>| {
            let mut bytes = vec![0; width * dim * size];
            bytes[elements.start * size..elements.end * size].fill(0x3f);
            gpu.upload(&bytes)
        };
        // An impulse in every channel meets one weight: tap 0 of channel 1, or tap 1 of channel 0.
        let y = set(0..0)?;
        self.forward(gpu, &probe, &Inputs { x: set(0..dim)?, w: set(1..2)?, b: set(0..0)? }, &y)?;
        let y = y.read()?;
        let lit: Vec<usize> = (0..width * dim)
            .filter(|at| y[at * size..][..size].iter().any(|&byte| byte != 0))
            .collect();
        match lit[..] {
            [at] if at == (width - 1) * dim + 1 => Ok(WeightOrder::TapsFirst),
            [at] if at == (width - 2) * dim => Ok(WeightOrder::ChannelsFirst),
            _ => Err(Error::Cudnn {
                call: "cudnnCausalConv1dNwhForward".into(),
                status: Status::SUCCESS,
                detail: "its response to an impulse fits neither (K, D) nor (D, K) weights".into(),
            }),
        }
    }
}

const F32: cudnnDataType_t = cudnnDataType_t::CUDNN_DATA_FLOAT;

fn too_old(calls: &str) -> Error {
    Error::NotSupported(format!("the {calls} calls need cuDNN 9.24"))
}

fn require_width(width: u64, widest: u64) -> Result<()> {
    let message = || format!("cuDNN's call takes widths from 2 to {widest}, not {width}");
    if (2..=widest).contains(&width) { Ok(()) } else { Err(Error::NotSupported(message())) }
}

pub(super) fn require_c_int(elements: u64) -> Result<()> {
    let message = || {
        format!("cuDNN's call counts in C ints, and a tensor of {elements} elements overflows one")
    };
    c_int::try_from(elements).map(drop).map_err(|_| Error::NotSupported(message()))
}

pub(super) fn pointers<const N: usize>(buffers: [&Buffer; N]) -> [*mut c_void; N] {
    buffers.map(|buffer| buffer.address() as *mut c_void)
}

pub(super) fn raw_sizes(
    Sizes { batch, dim, seq_len, element }: Sizes,
) -> ([c_int; 3], cudnnDataType_t) {
    let dtype = match element {
        Element::F32 => DataType::F32,
        Element::F16 => DataType::F16,
        Element::Bf16 => DataType::Bf16,
    };
    ([batch, dim, seq_len].map(|size| size as c_int), dtype.raw().0)
}

fn activation(conv: &Conv1d) -> RawActivation {
    match conv.activation {
        Activation::Identity => RawActivation::CUDNN_CAUSAL_CONV1D_ACTIVATION_IDENTITY,
        Activation::Silu => RawActivation::CUDNN_CAUSAL_CONV1D_ACTIVATION_SILU,
    }
}

pub(super) fn queue(
    gpu: &Gpu,
    name: &str,
    call: impl FnOnce(cudnn_sys::cudaStream_t) -> cudnnStatus_t,
) -> Result<()> {
    gpu.queue(|| check(call(gpu.stream().cu_stream().cast()), name))
}

/// These calls leave no last error text. They print their own account on stderr.
pub(super) fn check(status: cudnnStatus_t, call: &str) -> Result<()> {
    tracing::trace!("{call}");
    match Status(status.0) {
        Status::SUCCESS => Ok(()),
        status => Err(Error::Cudnn { call: call.to_owned(), status, detail: String::new() }),
    }
}
