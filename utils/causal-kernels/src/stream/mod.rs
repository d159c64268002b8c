//! The calls that serve a Mamba-style model, or train it on packed batches. Filters have up to 8 taps.
//!
//! Everything is channels last. A token is a *row* of D channels, and w is (K, D). A sequence's
//! *state* is its last K − 1 rows of x, the oldest first, which is all that the next token needs.
//!
//! Memory is [`Lent`](gpu::Lent): a `Buffer`, or a borrowed cudarc slice. It needs only an element's
//! alignment, and is fastest when addresses and strides are multiples of 16 bytes. A kernel compiles at
//! the first call with each set of strides and alignment. After that a call only queues kernels, so
//! it can be captured in a CUDA graph, which reads the slots and offsets anew on each replay.
//!
//! ```no_run
//! use causal_kernels::stream::{Filter, Layer, Rows, States, Streaming};
//! use causal_kernels::{Activation, Element};
//!
//! let gpu = gpu::Driver::load()?.open(0)?;
//! let nvrtc = gpu::Nvrtc::open("libnvrtc.so.13".as_ref())?;
//! let layer = Layer { dim: 1, width: 2, element: Element::F32, activation: Activation::Identity };
//! let kernels = Streaming::new(&gpu, &nvrtc, layer)?;
//!
//! let upload = |values: &[f32]| gpu.upload(&values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>());
//! let filter = Filter { w: upload(&[10.0, 1.0])?.into(), b: upload(&[0.0])?.into() };
//! let (state, y) = (upload(&[1.0])?, gpu.alloc(4)?);
//! let cache = States { memory: (&state).into(), count: 1, stride: 1, slots: None };
//! kernels.step(&filter, &Rows::new(upload(&[2.0])?, 1), [1, 1], &cache, &Rows::new(&y, 1))?;
//! assert_eq!([y.read()?, state.read()?], [12f32, 2.0].map(f32::to_le_bytes));
//! # Ok::<(), gpu::Error>(())
//! ```

mod call;
mod memory;
mod variant;

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use cudnn::causal::Gradients;
use gpu::{Argument, Gpu, Kernel, Launch, Module, Nvrtc, Result};

use self::call::Call;
pub use self::memory::{Filter, Packed, PackedGradients, Rows, States};
pub use self::variant::Layer;
use self::variant::{Kind, Variant};
use crate::cut::Machine;

/// The streaming kernels of one layer, on one GPU.
#[derive(Debug)]
pub struct Streaming {
    gpu: Gpu,
    nvrtc: Nvrtc,
    layer: Layer,
    machine: Machine,
    compiled: Mutex<HashMap<Variant, Vec<Kernel>>>,
}

impl Streaming {
    /// Checks the layer, and compiles nothing yet.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc, layer: Layer) -> Result<Self> {
        layer.validate()?;
        Ok(Streaming {
            gpu: gpu.clone(),
            nvrtc: nvrtc.clone(),
            layer,
            machine: Machine::of(gpu),
            compiled: Mutex::default(),
        })
    }

    /// Queues the forward pass over packed sequences, and leaves their final states in `last`.
    ///
    /// `last` may be the batch's own `initial`, which moves a cache on by one chunk.
    pub fn forward(
        &self,
        filter: &Filter,
        batch: &Packed,
        y: &Rows,
        last: Option<&States>,
    ) -> Result<()> {
        let mut call = Call::new(&self.gpu, self.layer);
        let ([w, b], x) = (call.filter(filter)?, call.rows("x", &batch.x, batch.tokens, false)?);
        let (to, [offsets, sequences, tokens]) =
            (call.rows("y", y, batch.tokens, true)?, call.offsets(batch)?);
        let is_in_place = batch.initial.zip(last).is_some_and(|(a, b)| std::ptr::eq(a, b));
        let initial =
            call.states("the initial states", batch.initial, batch.sequences, is_in_place)?;
        let finals = if is_in_place {
            initial
        } else {
            call.states("the final states", last, batch.sequences, true)?
        };
        let variant = call.variant(Kind::Forward, [batch.x.stride, y.stride, 0])?;
        let (kernels, (walks, steps)) =
            (self.kernels(variant)?, variant.walks(batch.tokens, self.machine)?);
        let ends = self.layer.ends(batch.sequences * u64::from(last.is_some()))?;
        // SAFETY: `call` has checked the memory, and the kernels clamp offsets and slots.
        unsafe {
            launch(
                &kernels[0],
                walks,
                &[&[x, w, b, to, offsets, sequences, tokens, steps.into()], &initial],
            )?;
            launch(&kernels[1], ends, &[&[x, offsets, tokens], &initial, &finals])
        }
    }

    /// Queues the backward pass. `d_last` is the gradient of the final states, if those were used.
    ///
    /// dw and db are summed in any order, so their last bits may differ between runs.
    pub fn backward(
        &self,
        filter: &Filter,
        batch: &Packed,
        (dy, d_last): (&Rows, Option<&States>),
        to: &PackedGradients,
        gradients: Gradients,
    ) -> Result<()> {
        let mut call = Call::new(&self.gpu, self.layer);
        let ([w, b], x) = (call.filter(filter)?, call.rows("x", &batch.x, batch.tokens, false)?);
        let (given, dx) = (
            call.rows("dy", dy, batch.tokens, false)?,
            call.rows("dx", &to.dx, batch.tokens, true)?,
        );
        let ([offsets, sequences, tokens], sums) = (call.offsets(batch)?, call.sums(to)?);
        let initial = call.states("the initial states", batch.initial, batch.sequences, false)?;
        let d_initial =
            call.states("the initial states' gradient", to.d_initial, batch.sequences, true)?;
        let d_finals = call.states("the final states' gradient", d_last, batch.sequences, false)?;
        let variant = call.variant(Kind::Backward, [batch.x.stride, dy.stride, to.dx.stride])?;
        let (kernels, (walks, steps)) =
            (self.kernels(variant)?, variant.walks(batch.tokens, self.machine)?);
        let ends =
            self.layer.ends(batch.sequences * u64::from(to.d_initial.or(d_last).is_some()))?;
        sums.iter()
            .filter(|_| gradients == Gradients::Overwrite)
            .try_for_each(|sum| sum.fill(0))?;
        let (tensors, sums) = ([x, w, b, given, dx], sums.each_ref().map(Argument::from));
        // SAFETY: as in the forward pass.
        unsafe {
            launch(
                &kernels[0],
                walks,
                &[&tensors, &sums, &[offsets, sequences, tokens, steps.into()], &initial],
            )?;
            launch(
                &kernels[1],
                ends,
                &[&tensors, &[offsets, tokens], &initial, &d_initial, &d_finals],
            )
        }
    }

    /// Queues a decode step: `tokens` consecutive rows of x for each of `entries`, whose states move on.
    ///
    /// An entry whose slot is out of range is padding. It touches no state, and its rows of y are zeros.
    pub fn step(
        &self,
        filter: &Filter,
        x: &Rows,
        [entries, tokens]: [u64; 2],
        cache: &States,
        y: &Rows,
    ) -> Result<()> {
        let (mut call, rows) = (Call::new(&self.gpu, self.layer), entries.saturating_mul(tokens));
        let ([w, b], from, to) =
            (call.filter(filter)?, call.rows("x", x, rows, false)?, call.rows("y", y, rows, true)?);
        let states = call.states("the states", Some(cache), entries, true)?;
        let variant = call.variant(Kind::Step, [x.stride, y.stride, 0])?;
        // SAFETY: as in the forward pass.
        unsafe {
            launch(
                &self.kernels(variant)?[0],
                variant.step(entries.min(rows))?,
                &[&[from, w, b, to, tokens.into()], &states],
            )
        }
    }

    fn kernels(&self, variant: Variant) -> Result<Vec<Kernel>> {
        let mut compiled = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernels) = compiled.get(&variant) {
            return Ok(kernels.clone());
        }
        let module = Module::compile(&self.gpu, &self.nvrtc, &variant.source(self.machine)?)?;
        let names: &[&str] =
            if variant.kind == Kind::Step { &["step"] } else { &["walks", "ends"] };
        let kernels = names.iter().map(|name| module.kernel(name)).collect::<Result<_>>()?;
        Ok(compiled.entry(variant).or_insert(kernels).clone())
    }
}

/// Like [`Kernel::launch`], for work that may be empty.
unsafe fn launch(kernel: &Kernel, size: Launch, arguments: &[&[Argument]]) -> Result<()> {
    // SAFETY: the caller vouches for the arguments.
    if size.blocks == 0 { Ok(()) } else { unsafe { kernel.launch(size, &arguments.concat()) } }
}
