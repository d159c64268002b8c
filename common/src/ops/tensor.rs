//! One tensor of a workload: how it lies in memory, what it is filled with, how right it can be.

use std::collections::BTreeMap;

use check_kernels::Element;
use cudnn::{DataType, TensorSpec};

use crate::numbers::dims::{Layout, Sequences, Storage};
use crate::numbers::dtype::DType;

/// The relative error of a GPU's fast exp, tanh, erf and reciprocal root.
pub const APPROXIMATION: f64 = 1e-5;

/// Values by tensor name, each in logical order.
pub type Tensors = BTreeMap<&'static str, Vec<f64>>;

/// A tensor in device memory. One that is both read and written has both parts.
#[derive(Debug, Clone)]
pub struct TensorDef {
    pub name: &'static str,
    pub storage: Storage,
    pub input: Option<Input>,
    pub output: Option<Accuracy>,
    /// The input that this output is the next value of. Leaving that value as it was must fail.
    pub updates: Option<&'static str>,
}

#[derive(Debug, Clone)]
pub struct Input {
    pub usual: Draw,
    /// Its values when the check wants sums that no rounding can change.
    pub exact: Option<Draw>,
}

/// How an input's values come about.
#[derive(Debug, Clone, PartialEq)]
pub enum Draw {
    /// Bell-shaped around 0, with this standard deviation.
    Normal(f64),
    /// From half of this value to one and a half times it, as a variance must be.
    Positive(f64),
    /// These values, repeated to fill the tensor, as lengths are.
    Given(Vec<f64>),
    /// Left to the workload's `derive`, as a forward pass's results are.
    Derived,
    /// −1 or 1.
    Signs,
    /// Signs among so many zeros that a sum of this many elements stays exact.
    Sparse(u64),
    /// In each run of `row` elements, `count` signs among zeros.
    PerRow { count: u64, row: u64 },
}

/// What limits the accuracy of an output, apart from its own type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Accuracy {
    /// The most products that one element sums.
    pub terms: u64,
    /// The type of their factors.
    pub operands: DType,
    /// The relative error that rounded intermediates and approximate functions may add.
    pub intermediate_error: f64,
    pub exactness: Exactness,
    /// Whether an engine may round f32 operands to TF32 with no note, which then counts as imprecise.
    pub hides_tf32: bool,
    /// How many elements are computed from the same rounded intermediates, and so err together.
    pub erring_together: u64,
    /// Whether Winograd's transform, if an engine used it, would take its largest tiles.
    pub has_large_tiles: bool,
}

/// What an output is when every input has its exact draw.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exactness {
    /// Exact on any inputs, as integer arithmetic is.
    Always,
    /// Whole numbers.
    Whole,
    /// A function of exact sums, with only that function's rounding.
    Near,
    /// No more exact than on other inputs.
    Never,
}

impl TensorDef {
    pub fn input(
        name: &'static str,
        storage: Storage,
        usual: Draw,
        exact: impl Into<Option<Draw>>,
    ) -> Self {
        let input = Some(Input { usual, exact: exact.into() });
        TensorDef { name, storage, input, output: None, updates: None }
    }

    pub fn output(name: &'static str, storage: Storage, accuracy: Accuracy) -> Self {
        TensorDef { name, storage, input: None, output: Some(accuracy), updates: None }
    }

    /// Makes an input one that is also written, in place.
    pub fn updated(self, accuracy: Accuracy) -> Self {
        TensorDef { output: Some(accuracy), updates: Some(self.name), ..self }
    }
}

impl Accuracy {
    pub fn new(terms: u64, operands: DType, exactness: Exactness) -> Accuracy {
        Accuracy {
            terms,
            operands,
            intermediate_error: 0.0,
            exactness,
            hides_tf32: false,
            erring_together: 1,
            has_large_tiles: false,
        }
    }
}

impl From<DType> for DataType {
    fn from(dtype: DType) -> DataType {
        match dtype {
            DType::F64 => DataType::F64,
            DType::F32 => DataType::F32,
            DType::F16 => DataType::F16,
            DType::Bf16 => DataType::Bf16,
            DType::F8 => DataType::F8E4M3,
            DType::I8 => DataType::I8,
            DType::I32 => DataType::I32,
        }
    }
}

impl DType {
    /// Its name among the checking kernels, if they know it.
    pub fn element(self) -> Option<Element> {
        match self {
            DType::F64 => Some(Element::F64),
            DType::F32 => Some(Element::F32),
            DType::F16 => Some(Element::F16),
            DType::Bf16 => Some(Element::Bf16),
            DType::F8 => Some(Element::E4M3),
            DType::I8 => Some(Element::I8),
            DType::I32 => None,
        }
    }
}

impl Storage {
    /// The same memory under other sizes, for an operation that wants another rank.
    pub fn spec_as(&self, dims: &[u64]) -> TensorSpec {
        Storage::new(self.dtype, self.layout, dims).spec()
    }

    /// Its type, padded sizes and strides.
    pub fn spec(&self) -> TensorSpec {
        let spec = |layout| TensorSpec::new(self.dtype.into(), &self.padded_dims, layout);
        if let (Some(Sequences { heads_last: true, .. }), &[_, heads, length, size]) =
            (&self.sequences, &self.dims[..])
        {
            let strides = [(heads * size).saturating_mul(length), size, heads * size, 1];
            return spec(cudnn::Layout::ChannelsFirst).with_strides(&strides);
        }
        match self.layout {
            Layout::Nchw => spec(cudnn::Layout::ChannelsFirst),
            Layout::Nhwc => spec(cudnn::Layout::ChannelsLast),
            Layout::Nchw4 | Layout::Nchw32 => spec(cudnn::Layout::Vectors(self.layout.lanes())),
            Layout::Chwn => spec(cudnn::Layout::ChannelsFirst)
                .with_strides(&self.layout.strides(&self.padded_dims).unwrap_or_default()),
        }
    }
}

/// The largest magnitude.
pub fn peak(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |peak, value| value.abs().max(peak))
}

/// The root mean square.
pub fn rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}
