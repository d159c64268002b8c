//! The shapes and buffers of a causal conv1d, checked once for every implementation.

use gpu::{Buffer, Error, Gpu, Result};

/// The widest filter.
pub const MAX_WIDTH: u64 = 256;

/// The type of every tensor but the weight gradients, which are f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> u64 {
        if self == Element::F32 { 4 } else { 2 }
    }
}

/// The order of the tensors in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layout {
    /// x and y are (B, D, L), and w is (D, K).
    Ncw,
    /// x and y are (B, L, D), and w is (K, D).
    Nwh,
}

/// What is applied after the bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    /// Nothing.
    Identity,
    /// t·sigmoid(t)
    Silu,
}

/// What a backward pass does with the weight gradients. It always overwrites dx.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gradients {
    /// Replaces them.
    Overwrite,
    /// Adds to what they hold.
    Accumulate,
}

/// The size and type of one sequence tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sizes {
    /// B
    pub batch: u64,
    /// D, the channels.
    pub dim: u64,
    /// L
    pub seq_len: u64,
    /// The type.
    pub element: Element,
}

impl Sizes {
    /// B·D·L, saturating.
    pub fn elements(&self) -> u64 {
        self.batch.saturating_mul(self.dim).saturating_mul(self.seq_len)
    }

    pub(super) fn validate(&self, widths: &[(&str, u64)]) -> Result<()> {
        let sizes = [("batch", self.batch), ("dim", self.dim), ("seq-len", self.seq_len)];
        let sizes = sizes.into_iter().map(|size| (size, i32::MAX as u64));
        for ((name, size), limit) in sizes.chain(widths.iter().map(|&width| (width, MAX_WIDTH))) {
            if !(1..=limit).contains(&size) {
                return Err(Error::Invalid(format!(
                    "{name} is {size}, and must be from 1 to {limit}"
                )));
            }
        }
        if self.elements() >= 1 << 56 {
            let Sizes { batch, dim, seq_len, .. } = self;
            return Err(Error::Invalid(format!(
                "batch {batch} × dim {dim} × seq-len {seq_len} overflows"
            )));
        }
        Ok(())
    }

    /// Each tensor is (name, buffer, elements): those read, those written, and the f32 gradients.
    fn require(
        &self,
        gpu: &Gpu,
        [read, written, gradients]: [&[(&str, &Buffer, u64)]; 3],
    ) -> Result<()> {
        let (bytes, mut uses) = (self.element.bytes(), Vec::new());
        for (tensors, size, is_written) in
            [(read, bytes, false), (written, bytes, true), (gradients, 4, true)]
        {
            for &(name, buffer, elements) in tensors {
                uses.push((name, buffer.require(name, gpu, elements * size, size)?, is_written));
            }
        }
        gpu::require_separate(&uses)
    }
}

/// One causal convolution with a bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Conv1d {
    /// The sizes of x and y.
    pub sizes: Sizes,
    /// K
    pub width: u64,
    #[allow(missing_docs)]
    pub layout: Layout,
    #[allow(missing_docs)]
    pub activation: Activation,
}

/// The inputs of a [`Conv1d`], in both directions.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Inputs {
    pub x: Buffer,
    pub w: Buffer,
    /// (D)
    pub b: Buffer,
}

/// Where a [`Conv1d`]'s gradients go. Each has its tensor's shape; `dw` and `db` are f32.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct InputGradients {
    pub dx: Buffer,
    pub dw: Buffer,
    pub db: Buffer,
}

impl Conv1d {
    /// Checks the sizes and the width.
    pub fn validate(&self) -> Result<()> {
        self.sizes.validate(&[("width", self.width)])
    }

    /// Checks that a forward pass on `gpu` may use these buffers.
    pub fn require_forward(&self, gpu: &Gpu, inputs: &Inputs, y: &Buffer) -> Result<()> {
        self.validate()?;
        self.sizes.require(gpu, [&self.reads(inputs), &[("y", y, self.sizes.elements())], &[]])
    }

    /// Checks that a backward pass may use these buffers, and zeroes the weight gradients if asked.
    pub fn prepare_backward(
        &self,
        gpu: &Gpu,
        inputs: &Inputs,
        dy: &Buffer,
        to: &InputGradients,
        gradients: Gradients,
    ) -> Result<()> {
        self.validate()?;
        let (all, dim) = (self.sizes.elements(), self.sizes.dim);
        let read = [&self.reads(inputs)[..], &[("dy", dy, all)]].concat();
        let sums = [("dw", &to.dw, dim * self.width), ("db", &to.db, dim)];
        self.sizes.require(gpu, [&read, &[("dx", &to.dx, all)], &sums])?;
        clear(&sums, gradients)
    }

    fn reads<'a>(&self, Inputs { x, w, b }: &'a Inputs) -> [(&'static str, &'a Buffer, u64); 3] {
        [
            ("x", x, self.sizes.elements()),
            ("w", w, self.sizes.dim * self.width),
            ("b", b, self.sizes.dim),
        ]
    }
}

/// Hyena's back-to-back block: two causal convolutions with gates, channels first.
///
/// pᵢ = conv(x\[:, :, i\], w_proj\[:, i\]); g = p₁·p₂; y = conv(g, w_mixer) + skip·g; y_gated = y·p₀.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct B2b {
    /// The sizes of y. x has three times as many elements.
    pub sizes: Sizes,
    /// Kp, up to 32.
    pub proj_width: u64,
    /// Km
    pub mixer_width: u64,
}

/// The inputs of a [`B2b`], in both directions.
#[derive(Debug, Clone)]
pub struct B2bInputs {
    /// (B, D, 3, L)
    pub x: Buffer,
    /// (D, 3, Kp)
    pub w_proj: Buffer,
    /// (D, Km)
    pub w_mixer: Buffer,
    /// (D)
    pub skip: Buffer,
}

/// Where a [`B2b`]'s gradients go. Each has its tensor's shape; all but `dx` are f32.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct B2bGradients {
    pub dx: Buffer,
    pub dw_proj: Buffer,
    pub dw_mixer: Buffer,
    pub dskip: Buffer,
}

impl B2b {
    /// Checks the sizes and the widths.
    pub fn validate(&self) -> Result<()> {
        if !(1..=32).contains(&self.proj_width) {
            return Err(Error::Invalid(format!(
                "proj-width is {}, and must be from 1 to 32",
                self.proj_width
            )));
        }
        self.sizes.validate(&[("mixer-width", self.mixer_width)])
    }

    /// Checks that a forward pass on `gpu` may use these buffers.
    pub fn require_forward(
        &self,
        gpu: &Gpu,
        inputs: &B2bInputs,
        y: &Buffer,
        y_gated: &Buffer,
    ) -> Result<()> {
        self.validate()?;
        let all = self.sizes.elements();
        self.sizes
            .require(gpu, [&self.reads(inputs), &[("y", y, all), ("y_gated", y_gated, all)], &[]])
    }

    /// Like [`Conv1d::prepare_backward`]. `y` is the forward pass's, and `dy` the gradient of y_gated.
    pub fn prepare_backward(
        &self,
        gpu: &Gpu,
        inputs: &B2bInputs,
        [y, dy]: [&Buffer; 2],
        to: &B2bGradients,
        gradients: Gradients,
    ) -> Result<()> {
        self.validate()?;
        let (all, dim) = (self.sizes.elements(), self.sizes.dim);
        let read = [&self.reads(inputs)[..], &[("y", y, all), ("dy", dy, all)]].concat();
        let sums = [
            ("dw_proj", &to.dw_proj, 3 * dim * self.proj_width),
            ("dw_mixer", &to.dw_mixer, dim * self.mixer_width),
            ("dskip", &to.dskip, dim),
        ];
        self.sizes.require(gpu, [&read, &[("dx", &to.dx, 3 * all)], &sums])?;
        clear(&sums, gradients)
    }

    fn reads<'a>(
        &self,
        B2bInputs { x, w_proj, w_mixer, skip }: &'a B2bInputs,
    ) -> [(&'static str, &'a Buffer, u64); 4] {
        let dim = self.sizes.dim;
        [
            ("x", x, 3 * self.sizes.elements()),
            ("w_proj", w_proj, 3 * dim * self.proj_width),
            ("w_mixer", w_mixer, dim * self.mixer_width),
            ("skip", skip, dim),
        ]
    }
}

fn clear(sums: &[(&str, &Buffer, u64)], gradients: Gradients) -> Result<()> {
    let mut to_clear = sums.iter().filter(|_| gradients == Gradients::Overwrite);
    to_clear.try_for_each(|&(_, buffer, elements)| buffer.slice(0..4 * elements as usize)?.fill(0))
}
