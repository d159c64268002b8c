//! The host's view of a tensor or a problem, in cuDNN's terms.

use cudnn::{Conv, ConvMode, DataType, Graph, GraphBuilder, Notes, NumericalNote, TensorSpec};

use crate::host::check::Shortcuts;
use crate::host::dims::{Layout, Storage};
use crate::host::dtype::DType;
use crate::host::problem::{Mode, Op, Problem};

impl From<DType> for DataType {
    fn from(dtype: DType) -> DataType {
        match dtype {
            DType::F64 => DataType::F64,
            DType::F32 => DataType::F32,
            DType::F16 => DataType::F16,
            DType::Bf16 => DataType::Bf16,
            DType::F8 => DataType::F8E4M3,
            DType::I8 => DataType::I8,
        }
    }
}

impl Storage {
    /// Its type, padded sizes and strides.
    pub fn spec(&self) -> TensorSpec {
        let spec = |layout| TensorSpec::new(self.dtype.into(), &self.padded_dims, layout);
        match self.layout {
            Layout::Nchw => spec(cudnn::Layout::ChannelsFirst),
            Layout::Nhwc => spec(cudnn::Layout::ChannelsLast),
            Layout::Nchw4 | Layout::Nchw32 => spec(cudnn::Layout::Vectors(self.layout.lanes())),
            Layout::Chwn => spec(cudnn::Layout::ChannelsFirst)
                .with_strides(&self.layout.strides(&self.padded_dims).unwrap_or_default()),
        }
    }
}

impl Problem {
    pub fn x(&self) -> TensorSpec {
        self.storage("x").spec()
    }

    pub fn w(&self) -> TensorSpec {
        self.storage("w").spec()
    }

    pub fn y(&self) -> TensorSpec {
        self.storage("y").spec()
    }

    /// Its padding, stride, dilation, mode and alpha.
    pub fn conv(&self) -> Conv {
        let mode = if self.mode == Mode::Convolution {
            ConvMode::Convolution
        } else {
            ConvMode::Correlation
        };
        let conv = Conv::new(self.pad.len()).pad_unevenly(&self.pad, &self.post_pad);
        conv.stride(&self.stride).dilation(&self.dilation).mode(mode).alpha(self.alpha)
    }

    /// The one-operation graph that `run_from_heuristics` builds step by step.
    pub fn graph(&self) -> GraphBuilder {
        let mut graph = Graph::builder();
        let [first, second, name] = self.op.tensors();
        let [first, second] =
            [first, second].map(|name| graph.tensor(name, self.storage(name).spec()));
        let result = match self.op {
            Op::Fprop => graph.conv_fprop(first, second, self.conv()),
            Op::Dgrad => graph.conv_dgrad(first, second, self.conv(), self.x().dims()),
            Op::Wgrad => graph.conv_wgrad(first, second, self.conv(), self.w().dims()),
        };
        graph.output(name, result);
        graph
    }
}

impl Shortcuts {
    /// What any of these engines may do, when each passes its result to the next.
    pub fn of<'a>(engines: impl Iterator<Item = &'a Notes> + Clone) -> Shortcuts {
        let any = |wanted: [NumericalNote; 2]| {
            engines.clone().any(|notes| wanted.iter().any(|&note| notes.has(note)))
        };
        Shortcuts {
            tensor_cores: any([NumericalNote::TENSOR_CORE, NumericalNote::DOWN_CONVERT_INPUTS]),
            transform: any([NumericalNote::WINOGRAD, NumericalNote::FFT]),
            narrow_sums: any([NumericalNote::REDUCED_PRECISION_REDUCTION; 2]),
            roundings: engines.clone().skip(1).count() as u32,
        }
    }
}
