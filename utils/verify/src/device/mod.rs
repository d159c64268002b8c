//! The formulas that take long, and the comparison, as plain f64 kernels on the GPU.
//!
//! The builder has tested that an operation's sizes fit each other, and the kernels rely on that.

mod attention;
mod source;
mod view;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

pub use attention::Attending;
use cudnn::{ConvPass, DataType, Result, TensorSpec};
use gpu::{Argument, Buffer, Gpu, Kernel, Launch, Module, Nvrtc};
use itertools::Itertools;
pub use source::kernel_sources;
pub use view::View;

use crate::bounds::Bounds;
use crate::storage::Storage;
use crate::summary::Summary;
use crate::verdict::{Differences, MISMATCHES_SHOWN, Mismatch};

/// About this many threads fill a large GPU.
const THREADS: u64 = 1 << 18;
/// A summary is read back from each thread, so it has fewer.
const SUMMARISING: u64 = 1 << 15;

#[derive(Clone)]
pub struct Kernels {
    pub gpu: Gpu,
    nvrtc: Nvrtc,
    compiled: Rc<RefCell<HashMap<&'static str, Kernel>>>,
}

impl Kernels {
    /// Compiles the one kernel that every check needs, so that a broken compiler is blamed on no plan.
    pub fn new(gpu: &Gpu, nvrtc: &Nvrtc) -> Result<Kernels> {
        let kernels = Kernels { gpu: gpu.clone(), nvrtc: nvrtc.clone(), compiled: Rc::default() };
        kernels.kernel("compare").map(|_| kernels)
    }

    fn kernel(&self, name: &'static str) -> Result<Kernel> {
        if let Some(kernel) = self.compiled.borrow().get(name) {
            return Ok(kernel.clone());
        }
        let (_, source) = kernel_sources().find(|(its, _)| *its == name).expect("each has a file");
        let kernel = Module::compile(&self.gpu, &self.nvrtc, &source)?.kernel(name)?;
        Ok(self.compiled.borrow_mut().entry(name).or_insert(kernel).clone())
    }

    /// Logical values as f64, with these sizes and strides.
    pub fn upload(&self, spec: &TensorSpec, values: &Arc<Vec<f64>>) -> Result<View> {
        let spec = spec.clone().with_dtype(DataType::F64);
        Ok(View { buffer: self.gpu.upload(&Storage::from(spec.clone()).pack(values))?, spec })
    }

    /// The same, of zeros.
    pub fn zeros(&self, spec: &TensorSpec) -> Result<View> {
        let spec = spec.clone().with_dtype(DataType::F64);
        let buffer = self.gpu.alloc(spec.bytes() as usize)?;
        buffer.fill(0)?;
        Ok(View { buffer, spec })
    }

    /// The pointwise function with this number.
    pub fn apply(
        &self,
        number: u64,
        parameters: [f64; 3],
        [a, b, c]: [&View; 3],
        result: &TensorSpec,
    ) -> Result<View> {
        let (y, rest) =
            (self.zeros(result)?, [&[number][..], &parameters.map(f64::to_bits)].concat());
        self.launch(
            "pointwise",
            THREADS,
            &[a, b, c, &y].map(Some),
            &rest,
            &[result.elements().into()],
        )?;
        Ok(y)
    }

    /// Over each axis on which the result has the size 1.
    pub fn sum(&self, x: &View, result: &TensorSpec) -> Result<View> {
        let (totals, count) = (self.zeros(result)?, x.spec.elements().into());
        self.launch("sum", THREADS, &[Some(x), Some(&totals)], &[], &[count]).map(|()| totals)
    }

    pub fn multiply(&self, operands: [&View; 2], result: &TensorSpec) -> Result<View> {
        let c = self.zeros(result)?;
        self.add_product(operands, &c).map(|()| c)
    }

    /// Along the batch's axes, each of the three may have one matrix for several of another's.
    fn add_product(&self, [a, b]: [&View; 2], c: &View) -> Result<()> {
        self.launch("multiply", THREADS, &[a, b, c].map(Some), &[c.spec.dims().len() as u64], &[])
    }

    /// Adds to whichever of x, w and y the pass computes. The lists are the padding, stride and dilation.
    pub fn convolve(
        &self,
        [x, w, y]: [&View; 3],
        pass: ConvPass,
        geometry: [&Vec<u64>; 3],
        is_flipped: bool,
    ) -> Result<()> {
        let (result, summed) = match pass {
            ConvPass::Fprop => (y, w),
            ConvPass::Dgrad => (x, w),
            ConvPass::Wgrad => (w, y),
        };
        let geometry = geometry
            .into_iter()
            .zip([0, 1, 1])
            .flat_map(|(list, missing)| list.iter().copied().pad_using(3, move |_| missing));
        let (rest, count) = (
            geometry.chain([is_flipped.into(), pass as u64]).collect_vec(),
            result.spec.elements(),
        );
        let slices = (4 * THREADS / count).clamp(1, summed.spec.dims()[2..].iter().product());
        self.launch(
            "convolve",
            THREADS,
            &[x, w, y].map(Some),
            &rest,
            &[count.into(), slices.into()],
        )
    }

    pub fn summarise(&self, tensor: &View, floor: f64) -> Result<Summary> {
        let (parts, count) = (self.gpu.alloc(32 * SUMMARISING as usize)?, tensor.spec.elements());
        self.launch(
            "summarise",
            SUMMARISING,
            &[Some(tensor)],
            &[],
            &[count.into(), floor.into(), (&parts).into()],
        )?;
        let parts = read_words(&parts)?.into_iter().map(f64::from_bits).tuples();
        let parts = parts.map(|(squares, low, high, least)| Summary {
            count: 0.0,
            norm: squares.sqrt(),
            low,
            high,
            least,
        });
        Ok(Summary { count: count as f64, ..parts.fold(Summary::EMPTY, Summary::and) })
    }

    /// Compares a result with an f64 `reference` of the same sizes.
    pub fn compare(&self, actual: &View, reference: &View, bounds: Bounds) -> Result<Differences> {
        let (dtype, spec) = (actual.spec.dtype(), &reference.spec);
        require!(
            spec.dtype() == DataType::F64 && spec.dims() == actual.spec.dims(),
            "{spec:?} is no reference for {:?}",
            actual.spec
        );
        let bits = if dtype.roundoff() > 0.0 { -dtype.roundoff().log2() as u64 } else { 0 };
        let overflow = match dtype {
            DataType::F16 | DataType::F8E5M2 => 65536.0 * (1.0 - dtype.roundoff() / 2.0),
            DataType::F32 | DataType::Bf16 => 2f64.powi(128) * (1.0 - dtype.roundoff() / 2.0),
            _ => f64::INFINITY,
        };
        let [lowest, highest] = [f64::NEG_INFINITY, f64::INFINITY].map(|end| dtype.round(end));
        let reals = [lowest, highest, overflow, bounds.relative, bounds.absolute].map(f64::to_bits);
        let rest = [&[bounds.rounds_reference.into(), bits][..], &reals].concat();
        let from = |start: u64| {
            let totals = self.words([0, 0, 0, 0, 0, 0, u64::MAX])?;
            let arguments = [start.into(), spec.elements().into(), (&totals).into()];
            self.launch("compare", THREADS, &[Some(actual), Some(reference)], &rest, &arguments)?;
            read_words(&totals)
        };
        let element = |View { buffer, spec }: &View, at: &[u64]| -> Result<f64> {
            let (place, size) = (
                at.iter().zip(spec.strides()).map(|(at, stride)| at * stride).sum::<u64>(),
                spec.dtype().bytes(),
            );
            Ok(spec.dtype().decode(
                &buffer.slice((place * size) as usize..((place + 1) * size) as usize)?.read()?,
            ))
        };
        let totals = from(0)?;
        let (mut first, mut place) = (Vec::new(), totals[6]);
        while place != u64::MAX && first.len() < MISMATCHES_SHOWN {
            let at = spec
                .strides()
                .iter()
                .zip(spec.dims())
                .map(|(stride, size)| place / stride % size)
                .collect_vec();
            let index = at.iter().zip(spec.dims()).fold(0, |index, (at, size)| index * size + at);
            first.push(Mismatch {
                index,
                actual: element(actual, &at)?,
                expected: element(reference, &at)?,
            });
            place = from(place + 1)?[6];
        }
        let [squared_error, squared_reference, drift] =
            [0, 1, 2].map(|field| f64::from_bits(totals[field]));
        Ok(Differences {
            squared_error,
            squared_reference,
            drift,
            has_fractions: totals[3] > 0,
            infinite: totals[4],
            wrong_elements: totals[5],
            first,
        })
    }

    fn words(&self, words: impl IntoIterator<Item = u64>) -> Result<Buffer> {
        Ok(self.gpu.upload(&words.into_iter().flat_map(u64::to_le_bytes).collect_vec())?)
    }

    /// A kernel's first argument is a struct of its `views` and the `rest`.
    fn launch(
        &self,
        name: &'static str,
        threads: u64,
        views: &[Option<&View>],
        rest: &[u64],
        arguments: &[Argument],
    ) -> Result<()> {
        require!(
            views.iter().flatten().all(|view| view.is_whole()),
            "a tensor of {name} does not fit its memory"
        );
        let fields = views.iter().flat_map(|view| view.map_or(View::NONE.into(), View::fields));
        let (description, size) = (
            self.words(fields.chain(rest.iter().copied()))?,
            Launch { blocks: (threads / 256) as u32, threads: 256, shared_bytes: 0 },
        );
        // SAFETY: each kernel keeps to its views' sizes and strides, which their buffers hold, and writes only
        // f64 results. The methods above give it the struct and the arguments that it declares.
        Ok(unsafe {
            self.kernel(name)?.launch(size, &[&[(&description).into()], arguments].concat())
        }?)
    }
}

fn read_words(buffer: &Buffer) -> Result<Vec<u64>> {
    Ok(buffer.read()?.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect())
}
