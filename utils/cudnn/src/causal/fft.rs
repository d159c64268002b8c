//! cuDNN's calls for long causal filters, which multiply spectra and so cost little more for each tap.

use std::ffi::c_int;

use gpu::{Buffer, Gpu};

use super::calls::{Calls, check, pointers, queue, raw_sizes, require_c_int};
use super::problem::{Conv1d, Layout, Sizes};
use crate::library::function;
use crate::{Error, Result};

/// The widest filter, which is then as long as its sequence.
pub const MAX_FFT_WIDTH: u64 = 1 << 24;
const MOST_IN_GRID: u64 = 65535;

/// A causal convolution in NCW with no bias and no activation: y\[t\] = Σⱼ w\[j\]·x\[t − j\].
///
/// So w (D, K) has the newest sample's tap first, where [`Conv1d`] has it last.
/// Every tensor, dw too, has the sizes' type and is aligned to 16 bytes.
/// A NaN in x reaches other samples of its row, earlier ones too.
pub struct Fft {
    calls: Calls,
    gpu: Gpu,
    sizes: Sizes,
    width: u64,
    /// For a filter as long as its sequence: a workspace, and the spectra that the backward pass reads.
    scratch: Option<[Buffer; 2]>,
}

fn is_whole_row(sizes: Sizes, width: u64) -> bool {
    width == sizes.seq_len && width >= 4096 && sizes.batch.max(sizes.dim) <= MOST_IN_GRID
}

impl Calls {
    /// Whether this library has an [`Fft`] for the convolution within `conv`.
    pub fn supports_fft(&self, &Conv1d { sizes, width, layout, .. }: &Conv1d) -> Result<()> {
        sizes.validate(&[])?;
        let is_tiled = (128..=16384).contains(&width) && sizes.seq_len.is_multiple_of(width);
        let fits = (is_tiled || is_whole_row(sizes, width)) && width <= MAX_FFT_WIDTH;
        let lack = match &self.api.cudnnFFTCausalConv1dForward {
            Err(_) => "the FFT calls need cuDNN 9.26",
            Ok(_) if layout != Layout::Ncw => "the FFT calls take only the layout NCW",
            Ok(_) if fits && width.is_power_of_two() => return require_c_int(sizes.elements()),
            Ok(_) => {
                "the FFT calls take a width that is a power of two. It must be from 128 to 16384 and divide the length, or else equal the length"
            }
        };
        Err(Error::NotSupported(lack.into()))
    }

    /// Allocates what the calls need besides their tensors.
    pub fn fft(&self, gpu: &Gpu, conv @ &Conv1d { sizes, width, .. }: &Conv1d) -> Result<Fft> {
        self.supports_fft(conv)?;
        let mut fft = Fft { calls: *self, gpu: gpu.clone(), sizes, width, scratch: None };
        if is_whole_row(sizes, width) {
            let (([batch, dim, len], dtype), mut first, mut second) = (raw_sizes(sizes), 0, 0);
            let ask = function!(self.api, cudnnLongFFTCausalConv1dGetBufferSizes);
            // SAFETY: both results outlive the call.
            let status = unsafe { ask(batch, dim, len, len, dtype, &mut first, &mut second) };
            check(status, "cudnnLongFFTCausalConv1dGetBufferSizes")?;
            fft.scratch = Some([gpu.alloc(first)?, gpu.alloc(second)?]);
        }
        Ok(fft)
    }
}

impl Fft {
    /// Queues the forward pass.
    pub fn forward(&self, [x, w]: [&Buffer; 2], y: &Buffer) -> Result<()> {
        self.require(&[("x", x), ("w", w)], &[("y", y)])?;
        let (api, ([batch, dim, len], dtype)) = (self.calls.api, raw_sizes(self.sizes));
        let ([x, w, y], width) = (pointers([x, w, y]), self.width as c_int);
        let Some([work, kept]) = &self.scratch else {
            let call = function!(api, cudnnFFTCausalConv1dForward);
            // SAFETY: every buffer was checked against these sizes, which fit a C int.
            return queue(&self.gpu, "cudnnFFTCausalConv1dForward", |stream| unsafe {
                call(stream, x, w, y, batch, dim, len, width, dtype)
            });
        };
        let (call, [a, b]) =
            (function!(api, cudnnLongFFTCausalConv1dForward), pointers([work, kept]));
        // SAFETY: as above, and the scratch memory has the sizes that cuDNN asked for.
        queue(&self.gpu, "cudnnLongFFTCausalConv1dForward", |stream| unsafe {
            call(stream, x, w, y, batch, dim, len, width, dtype, a, work.len(), b, kept.len())
        })
    }

    /// Queues the backward pass, which overwrites dx and dw. The last forward pass must have had the same x and w.
    pub fn backward(&self, [x, w, dy]: [&Buffer; 3], [dx, dw]: [&Buffer; 2]) -> Result<()> {
        self.require(&[("x", x), ("w", w), ("dy", dy)], &[("dx", dx), ("dw", dw)])?;
        let (api, ([batch, dim, len], dtype)) = (self.calls.api, raw_sizes(self.sizes));
        let ([x, w, dy, dx, dw], width) = (pointers([x, w, dy, dx, dw]), self.width as c_int);
        let Some([work, kept]) = &self.scratch else {
            let call = function!(api, cudnnFFTCausalConv1dBackward);
            // SAFETY: as in the forward pass.
            return queue(&self.gpu, "cudnnFFTCausalConv1dBackward", |stream| unsafe {
                call(stream, x, w, dy, dx, dw, batch, dim, len, width, dtype)
            });
        };
        let (call, [a, b]) =
            (function!(api, cudnnLongFFTCausalConv1dBackward), pointers([work, kept]));
        // SAFETY: as in the forward pass.
        queue(&self.gpu, "cudnnLongFFTCausalConv1dBackward", |stream| unsafe {
            call(stream, dy, dx, dw, batch, dim, len, width, dtype, a, work.len(), b, kept.len())
        })
    }

    fn require(&self, read: &[(&str, &Buffer)], written: &[(&str, &Buffer)]) -> Result<()> {
        let (Sizes { dim, element, .. }, mut uses) = (self.sizes, Vec::new());
        for (tensors, is_written) in [(read, false), (written, true)] {
            for &(name, buffer) in tensors {
                let count =
                    if name.ends_with('w') { dim * self.width } else { self.sizes.elements() };
                let used = buffer.require(name, &self.gpu, count * element.bytes(), 16)?;
                uses.push((name, used, is_written));
            }
        }
        self.scratch.iter().flatten().for_each(gpu::keep_for_recording);
        Ok(gpu::require_separate(&uses)?)
    }
}
