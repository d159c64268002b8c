use gpu::{Buffer, Error, Gpu, Kernel, Launch, Module, Nvrtc, Result, Source};

const THREADS: u32 = 256;
/// The side of the square that a block transposes.
const TILE: u64 = 64;

/// How a tensor maps to an equivalent channels-last one, with padded channels or folded pixels.
///
/// Pixel (h, w) goes to ((h + shift) / fold, …), and its remainders choose a block of channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Folding {
    /// The size of an element of both tensors: 1, 2, 4 or 8.
    pub element_bytes: u64,
    /// N, C, H and W of the original.
    pub original: [u64; 4],
    /// Whether the original is channels-last too.
    pub channels_last: bool,
    /// N, C, H and W of the folded tensor. What the original does not fill is zero.
    pub folded: [u64; 4],
    /// The pixels along H and W that become channels.
    pub fold: [u64; 2],
    /// The zeros before the original's first pixel.
    pub shift: [u64; 2],
}

/// The two kernels of one [`Folding`].
#[derive(Debug, Clone)]
pub struct Fold {
    gpu: Gpu,
    kernels: [Kernel; 2],
    element_bytes: u64,
    elements: [u64; 2],
    blocks: u32,
}

impl Folding {
    /// The CUDA source, or why these sizes are refused. Each tensor must have under 2⁴⁰ elements.
    pub fn source(&self) -> Result<Source> {
        let Folding {
            original: [n, c, h, w],
            folded: [folded_n, folded_c, folded_h, folded_w],
            fold,
            shift,
            ..
        } = *self;
        let sizes = [
            self.original,
            self.folded,
            [fold[0], fold[1], 1, 1],
            [shift[0].saturating_add(1), shift[1].saturating_add(1), 1, 1],
        ];
        let fits = sizes.map(count).iter().all(|count| (1..1 << 40).contains(count));
        let index =
            if sizes.map(count).iter().all(|&count| count < 1 << 31) { "" } else { " long" };
        if !fits
            || folded_n < n
            || !folded_c.is_multiple_of(fold[0] * fold[1])
            || folded_c < c * fold[0] * fold[1]
        {
            return Err(Error::Invalid(format!(
                "{:?} cannot be folded into {:?}",
                self.original, self.folded
            )));
        }
        let constants = [
            ("N", n),
            ("C", c),
            ("H", h),
            ("W", w),
            ("FOLDED_N", folded_n),
            ("PADDED_C", folded_c / fold[0] / fold[1]),
            ("FOLDED_H", folded_h),
            ("FOLDED_W", folded_w),
            ("FOLD_H", fold[0]),
            ("FOLD_W", fold[1]),
            ("SHIFT_H", shift[0]),
            ("SHIFT_W", shift[1]),
            ("CHANNELS_LAST", self.channels_last.into()),
            ("IS_TILED", self.tiles().is_some().into()),
            ("TILE", TILE),
            ("THREADS", THREADS.into()),
        ];
        let element = match self.element_bytes {
            1 => "char",
            2 => "short",
            4 => "int",
            8 => "long",
            other => return Err(Error::Invalid(format!("no element has {other} bytes"))),
        };
        let constants: String =
            constants.map(|(name, value)| format!("constexpr INDEX {name} = {value};\n")).concat();
        Ok(Source {
            text: format!(
                "typedef {element} ELEMENT;\ntypedef unsigned{index} INDEX;\n{constants}{}",
                include_str!("fold.cu")
            ),
            options: Vec::new(),
        })
    }

    /// The number of tiles, if this only moves the channels last and would fill enough of each.
    fn tiles(&self) -> Option<u64> {
        let [n, c, h, w] = self.folded;
        let is_transpose = !self.channels_last
            && (self.fold, self.shift) == ([1, 1], [0, 0])
            && self.original[2..] == [h, w];
        (is_transpose && c.min(h * w) >= TILE / 4)
            .then(|| n * c.div_ceil(TILE) * (h * w).div_ceil(TILE))
    }
}

fn count(sizes: [u64; 4]) -> u64 {
    sizes.into_iter().fold(1, u64::saturating_mul)
}

impl Fold {
    /// Compiles the kernels for these sizes.
    pub fn compile(gpu: &Gpu, nvrtc: &Nvrtc, folding: &Folding) -> Result<Fold> {
        let module = Module::compile(gpu, nvrtc, &folding.source()?)?;
        let (kernels, elements) = (
            [module.kernel("fold")?, module.kernel("unfold")?],
            [folding.original, folding.folded].map(count),
        );
        let blocks = folding.tiles().unwrap_or(elements[1].div_ceil(1024)).min(1 << 30) as u32;
        let element_bytes = folding.element_bytes;
        Ok(Fold { gpu: gpu.clone(), kernels, element_bytes, elements, blocks })
    }

    /// Queues a copy from `original` to `folded`.
    pub fn fold(&self, original: &Buffer, folded: &Buffer) -> Result<()> {
        self.launch(&self.kernels[0], original, folded)
    }

    /// Queues a copy from `folded` back to `original`.
    pub fn unfold(&self, original: &Buffer, folded: &Buffer) -> Result<()> {
        self.launch(&self.kernels[1], original, folded)
    }

    fn launch(&self, kernel: &Kernel, original: &Buffer, folded: &Buffer) -> Result<()> {
        for (buffer, elements) in [original, folded].into_iter().zip(self.elements) {
            buffer.require(
                "a fold",
                &self.gpu,
                elements * self.element_bytes,
                self.element_bytes,
            )?;
        }
        let size = Launch { blocks: self.blocks, threads: THREADS, shared_bytes: 0 };
        // SAFETY: both buffers hold their tensors, and the kernels test every position.
        unsafe { kernel.launch(size, &[original.into(), folded.into()]) }
    }
}
