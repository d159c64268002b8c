//! Loading the kernels, and those that convolve and compare.

use gpu::{Argument, Buffer, Error, Gpu, Launch, Module, Nvrtc, Result, Source};

/// About this many threads fill a large GPU.
const THREADS: u64 = 1 << 18;

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Element {
    F64,
    F32,
    F16,
    Bf16,
    E4M3,
    I8,
}

impl Element {
    pub(crate) fn bytes(self) -> u64 {
        [8, 4, 2, 2, 1, 1][self as usize]
    }
}

/// Which of x, w and y is computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// y, from x and w.
    Fprop,
    /// x, from y and w.
    Dgrad,
    /// w, from x and y.
    Wgrad,
}

/// A convolution of packed tensors. With fewer than three spatial axes, the first have size 1.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Convolution {
    /// What to compute.
    pub pass: Pass,
    /// The type of both operands.
    pub element: Element,
    /// Whether channels come last in memory, not first.
    pub channels_last: bool,
    /// The sizes of x, w and y, each as N, C, depth, height, width.
    pub sizes: [[u32; 5]; 3],
    /// The padding at the start of each axis.
    pub pad: [u32; 3],
    /// The step between outputs.
    pub stride: [u32; 3],
    /// The step between taps.
    pub dilation: [u32; 3],
    /// Whether the filter is flipped.
    pub flipped: bool,
}

/// How far an element may be from its reference: `relative` × the reference + `absolute`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    /// Whether the reference, an integer, is first rounded to the result's type.
    pub round_reference: bool,
    #[allow(missing_docs)]
    pub relative: f64,
    #[allow(missing_docs)]
    pub absolute: f64,
}

/// What [`Kernels::compare`] found.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The sum of squared differences.
    pub squared_error: f64,
    /// The sum of the reference's squares.
    pub squared_reference: f64,
    /// The reference's largest magnitude.
    pub peak: f64,
    /// How many elements are outside the tolerance, or NaN.
    pub wrong: u64,
    /// The position in memory of the first of them.
    pub first_wrong: Option<u64>,
    /// The sum of each difference times its reference, which a wrong scale makes large.
    pub drift: f64,
    /// How many elements are not whole numbers.
    pub fractional: u64,
}

/// The kernels, loaded on one GPU.
#[derive(Debug, Clone)]
pub struct Kernels {
    pub(crate) gpu: Gpu,
    module: Module,
}

impl Kernels {
    /// The CUDA source, which compiles without a GPU.
    pub fn source() -> Source {
        Source {
            text: [include_str!("kernels.cu"), include_str!("transformer.cu")].concat(),
            options: Vec::new(),
        }
    }

    /// Compiles the kernels for `gpu`.
    pub fn compile(gpu: &Gpu, nvrtc: &Nvrtc) -> Result<Self> {
        Ok(Kernels { gpu: gpu.clone(), module: Module::compile(gpu, nvrtc, &Self::source())? })
    }

    /// Rounds each f32 to the nearest even f16, into a new buffer.
    pub fn float_to_half(&self, floats: &Buffer) -> Result<Buffer> {
        floats.require("the floats", &self.gpu, floats.len() as u64, 4)?;
        let count = floats.len() / 4;
        let halves = self.gpu.alloc(2 * count)?;
        // SAFETY: both buffers hold `count` elements.
        unsafe {
            self.launch("float_to_half", &[floats.into(), (&halves).into(), (count as u64).into()])
        }?;
        Ok(halves)
    }

    /// Computes a convolution in f64, into a new buffer with the operands' layout.
    pub fn convolve(
        &self,
        problem: &Convolution,
        first: &Buffer,
        second: &Buffer,
    ) -> Result<Buffer> {
        let [x, w, y] = problem.sizes.map(|sizes| sizes.map(u64::from));
        let count = |sizes: [u64; 5]| sizes.into_iter().fold(1, u64::saturating_mul);
        let agree = [x, w, y].map(count).iter().all(|count| (1..1 << 48).contains(count))
            && problem
                .stride
                .iter()
                .chain(&problem.dilation)
                .all(|step| (1..1 << 31).contains(step))
            && (x[0], w[0]) == (y[0], y[1])
            && x[1].is_multiple_of(w[1])
            && w[0].is_multiple_of(x[1] / w[1]);
        if !agree {
            return Err(Error::Invalid(format!("{problem:?} is not a convolution")));
        }
        let (operands, result, summed) = match problem.pass {
            Pass::Fprop => ([x, w], y, w),
            Pass::Dgrad => ([y, w], x, w),
            Pass::Wgrad => ([x, y], w, y),
        };
        let bytes = problem.element.bytes();
        first.require("the first operand", &self.gpu, count(operands[0]) * bytes, bytes)?;
        second.require("the second operand", &self.gpu, count(operands[1]) * bytes, bytes)?;

        let tensor = |sizes @ [_, c, d, h, w]: [u64; 5]| match problem.channels_last {
            true => [sizes, [d * h * w * c, 1, h * w * c, w * c, c]],
            false => [sizes, [c * d * h * w, d * h * w, h * w, w, 1]],
        };
        let geometry =
            [problem.pad, problem.stride, problem.dilation].into_iter().flatten().map(u64::from);
        let choices = [problem.flipped as u64, problem.pass as u64, problem.element as u64];
        let fields =
            [x, w, y].into_iter().flat_map(tensor).flatten().chain(geometry).chain(choices);
        let description = self.upload(fields)?;
        let sums = self.gpu.alloc(8 * count(result) as usize)?;
        sums.fill(0)?;
        let slices = (4 * THREADS / count(result)).clamp(1, summed[2..].iter().product());
        let arguments = [
            (&description).into(),
            first.into(),
            second.into(),
            (&sums).into(),
            count(result).into(),
            slices.into(),
        ];
        // SAFETY: the sizes agree, each buffer holds its tensor, and the kernel tests every position.
        unsafe { self.launch("convolve", &arguments) }?;
        Ok(sums)
    }

    /// Compares `actual` with an f64 `reference` of the same layout, from element `start` on.
    pub fn compare(
        &self,
        actual: &Buffer,
        element: Element,
        reference: &Buffer,
        start: u64,
        tolerance: Tolerance,
    ) -> Result<Comparison> {
        let count = reference.len() as u64 / 8;
        reference.require("the reference", &self.gpu, 8 * count, 8)?;
        actual.require("the result", &self.gpu, count * element.bytes(), element.bytes())?;
        let totals = self.upload([0, 0, 0, 0, u64::MAX, 0, 0])?;
        let arguments = [
            actual.into(),
            reference.into(),
            (element as u64).into(),
            start.min(count).into(),
            count.into(),
            u64::from(tolerance.round_reference).into(),
            tolerance.relative.into(),
            tolerance.absolute.into(),
            (&totals).into(),
        ];
        // SAFETY: both buffers hold `count` elements, and `totals` holds seven fields.
        unsafe { self.launch("compare", &arguments) }?;
        let bytes = totals.read()?;
        let field = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let [squared_error, squared_reference, peak, drift] =
            [0, 1, 2, 5].map(field).map(f64::from_bits);
        Ok(Comparison {
            squared_error,
            squared_reference,
            peak,
            wrong: field(3),
            first_wrong: (field(3) > 0).then(|| field(4)),
            drift,
            fractional: field(6),
        })
    }

    pub(crate) fn upload(&self, fields: impl IntoIterator<Item = u64>) -> Result<Buffer> {
        self.gpu.upload(&fields.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }

    /// # Safety
    /// As for [`gpu::Kernel::launch`].
    pub(crate) unsafe fn launch(&self, name: &str, arguments: &[Argument]) -> Result<()> {
        let size = Launch { blocks: (THREADS / 256) as u32, threads: 256, shared_bytes: 0 };
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.module.kernel(name)?.launch(size, arguments) }
    }
}
