//! The host's view of a tensor or a problem, in cuDNN's terms.

use cudnn::{
    Conv, ConvMode, DataType, Graph, GraphBuilder, KnobType, NumericalNote, Plan, TensorSpec,
};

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

    /// Adds its operation to a graph, on the operands that [`Op::tensors`] names.
    pub fn convolve(
        &self,
        graph: &mut GraphBuilder,
        [first, second]: [cudnn::Tensor; 2],
    ) -> cudnn::Tensor {
        match self.op {
            Op::Fprop => graph.conv_fprop(first, second, self.conv()),
            Op::Dgrad => graph.conv_dgrad(first, second, self.conv(), self.x().dims()),
            Op::Wgrad => graph.conv_wgrad(first, second, self.conv(), self.w().dims()),
        }
    }

    /// The one-operation graph that `run_from_heuristics` builds step by step.
    pub fn graph(&self) -> GraphBuilder {
        let [first, second, result] =
            self.op.tensors().map(|name| (name, self.storage(name).spec()));
        Graph::function(result.0, [&first, &second], |graph, operands| {
            self.convolve(graph, operands)
        })
    }
}

impl Shortcuts {
    /// What any of these plans may do, when each passes its result to the next.
    pub fn of<'a>(plans: impl Iterator<Item = &'a Plan> + Clone) -> Shortcuts {
        let any = |wanted: [NumericalNote; 2]| {
            plans.clone().any(|plan| wanted.iter().any(|&note| plan.notes().has(note)))
        };
        let split = |plan: &Plan| {
            [KnobType::SPLIT_K, KnobType::SPLIT_K_SLC]
                .iter()
                .filter_map(|knob| plan.tag().knobs.get(knob))
                .max()
                .map(|&slices| slices as u64)
        };
        let narrow: Vec<Option<u64>> =
            plans.clone().filter(|plan| has_narrow_sums(plan)).map(split).collect();
        Shortcuts {
            tensor_cores: any([NumericalNote::TENSOR_CORE, NumericalNote::DOWN_CONVERT_INPUTS]),
            transform: any([NumericalNote::WINOGRAD, NumericalNote::FFT]),
            narrow_sums: !narrow.is_empty(),
            slices: narrow.into_iter().sum(),
            roundings: plans.clone().skip(1).count() as u32,
        }
    }
}

/// Some split-K engines round their partial sums in both f16 and bf16, and say so only for f16.
pub fn has_narrow_sums(plan: &Plan) -> bool {
    let (note, graph, tag) = (NumericalNote::REDUCED_PRECISION_REDUCTION, plan.graph(), plan.tag());
    let is_split_bf16 = graph.tensors()[0].spec.dtype() == DataType::Bf16
        && tag.knobs.get(&KnobType::SPLIT_K).is_some_and(|&slices| slices != 1);
    let in_f16 =
        || graph.retyped(DataType::Bf16, DataType::F16).build(graph.target())?.engine(tag.engine);
    plan.notes().has(note)
        || (is_split_bf16 && in_f16().is_ok_and(|engine| engine.notes().has(note)))
}
