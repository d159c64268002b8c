//! What the known defects ask of a graph or a plan.

use itertools::izip;

use crate::{Attention, GraphBuilder, KnobType, Layout, Mask, PlanTag, TensorInfo, TensorSpec};

pub(super) fn is_padded_unevenly(graph: &GraphBuilder) -> bool {
    graph.padding().is_some_and(|[before, after]| before != after)
}

pub(super) fn has_odd_groups(graph: &GraphBuilder) -> bool {
    let groups = graph.first_convolution().map(|[x, w, _]| x.spec.dims()[1] / w.spec.dims()[1]);
    groups.is_some_and(|groups| groups > 1 && groups % 2 == 1)
}

/// Whether it steps further than its filter has taps, on some axis.
pub(super) fn skips_samples(graph: &GraphBuilder) -> bool {
    graph.geometry().zip(graph.first_convolution()).is_some_and(|(conv, [_, w, _])| {
        conv.stride.iter().zip(&w.spec.dims()[2..]).any(|(stride, taps)| stride > taps)
    })
}

/// Of a 16-bit convolution at stride 1 whose tensors cuDNN transposes. A depthwise one has other engines.
pub(super) fn transposes_part_of_a_tile(graph: &GraphBuilder) -> bool {
    graph.first_convolution().is_some_and(|[x, w, y]| {
        let ([_, channels, taps @ ..], true) = (w.spec.dims(), w.spec.dtype().bits() == 16) else {
            return false;
        };
        let in_group = w.spec.dims()[0] * channels / x.spec.dims()[1];
        let is_transposed = [x, w, y].iter().any(|tensor| tensor.spec.strides()[1] != 1);
        let is_wide = *channels > 1 && taps.iter().any(|&taps| taps > 1);
        is_transposed && is_wide && longest_stride(graph) == 1 && in_group % 64 != 0
    })
}

/// These go to the engines that fuse, whose numbers mean other engines for a plain convolution.
pub(super) fn is_fused_or_fp8_fprop(graph: &GraphBuilder) -> bool {
    let tag = graph.tag();
    tag.contains("ConvFwd")
        && (tag != "ConvFwd"
            || graph.first_convolution().is_some_and(|[x, ..]| x.spec.dtype().is_fp8()))
}

pub(super) fn longest_stride(graph: &GraphBuilder) -> u64 {
    graph.geometry().and_then(|conv| conv.stride.iter().copied().max()).unwrap_or(1)
}

pub(super) fn loses_pixels_in_f32(graph: &GraphBuilder) -> bool {
    const SMALLEST_TILE: u64 = 32;
    let Some([.., y]) = graph.first_convolution() else { return false };
    let pixels = y.spec.dims().iter().product::<u64>() / y.spec.dims()[1];
    (pixels as f32 as u64).div_ceil(SMALLEST_TILE) < pixels.div_ceil(SMALLEST_TILE)
}

pub(super) fn splits_its_sum(tag: &PlanTag) -> bool {
    tag.knobs.get(&KnobType::SPLIT_K_SLC).is_some_and(|&slices| slices > 1)
}

pub(super) fn broadcasts_over_batch(graph: &GraphBuilder) -> bool {
    let dims = || graph.tensors().iter().map(|tensor| tensor.spec.dims());
    dims().any(|dims| matches!(dims, [(2..), _, _])) && dims().any(|dims| matches!(dims, [1, _, _]))
}

/// What the graph's first matmul multiplies.
fn operands(graph: &GraphBuilder) -> Option<[&TensorInfo; 2]> {
    graph.inputs_of("Matmul", "")?.first_chunk().copied()
}

/// Of a matmul of 16-bit activations with converted int8 weights.
pub(super) fn has_odd_rows(graph: &GraphBuilder) -> bool {
    let is_odd = |operand: &TensorInfo, bytes: u64| {
        let mut strides = operand.spec.strides().iter().skip(1);
        strides.any(|&stride| stride > 1 && !(stride * bytes).is_multiple_of(4))
    };
    operands(graph).zip(graph.inputs_of("IDENTITY", "")).is_some_and(|([a, _], weights)| {
        a.spec.dims().last() > Some(&32) && (is_odd(a, 2) || is_odd(weights[0], 1))
    })
}

/// One pass of attention in a graph.
pub(super) struct Attending<'graph> {
    pub q: &'graph TensorInfo,
    pub queries: u64,
    pub keys: u64,
    pub options: &'graph Attention,
    pub has_lengths: bool,
    is_backward: bool,
    /// q, k, v and o, and their gradients.
    heads: Vec<&'graph TensorInfo>,
    statistics: Option<&'graph TensorInfo>,
}

pub(super) fn in_attention(graph: &GraphBuilder, holds: impl Fn(&Attending) -> bool) -> bool {
    graph.attentions.iter().any(|call| {
        let (results, [queries, keys]) =
            (&graph.tensors()[call.results.clone()], graph.longest(call));
        let mut heads = call.qkv.map(|tensor| graph.info(tensor)).to_vec();
        let statistics = match call.saved.map(|saved| saved.map(|tensor| graph.info(tensor))) {
            Some([o, statistics, d_o]) => {
                heads.extend([o, d_o].into_iter().chain(&results[..3]));
                Some(statistics)
            }
            None => {
                heads.push(&results[0]);
                results.get(1).filter(|_| call.options.saves_statistics)
            }
        };
        let (options, has_lengths, is_backward) =
            (&call.options, call.has_lengths(), call.saved.is_some());
        holds(&Attending {
            q: heads[0],
            queries,
            keys,
            options,
            has_lengths,
            is_backward,
            heads,
            statistics,
        })
    })
}

pub(super) fn in_forward(graph: &GraphBuilder, holds: impl Fn(&Attending) -> bool) -> bool {
    in_attention(graph, |call| !call.is_backward && holds(call))
}

pub(super) fn in_backward(graph: &GraphBuilder, holds: impl Fn(&Attending) -> bool) -> bool {
    in_attention(graph, |call| call.is_backward && holds(call))
}

pub(super) fn is_unmasked(call: &Attending) -> bool {
    !call.has_lengths && call.options.mask == Mask::None
}

pub(super) fn learns_bias_after_change(Attending { options, .. }: &Attending) -> bool {
    options.learned_bias().is_some() && (options.softcap.is_some() || options.change.is_some())
}

pub(super) fn is_fp8(call: &Attending) -> bool {
    call.q.spec.dtype().bits() == 8
}

pub(super) fn drops_in_fp8(call: &Attending) -> bool {
    is_fp8(call) && call.options.dropout.is_some()
}

pub(super) fn changes_scores(Attending { options, .. }: &Attending) -> bool {
    options.bias.or(options.slopes).is_some()
        || options.softcap.is_some()
        || options.change.is_some()
}

pub(super) fn state_full_lengths(graph: &mut GraphBuilder) {
    for call in graph.attentions.iter_mut().filter(|call| call.saved.is_some()) {
        call.states_full_lengths = call.options.lengths.is_none();
    }
}

/// A ragged tensor's offsets stand in for its first stride.
pub(super) fn has_unaligned_strides(call: &Attending) -> bool {
    call.heads.iter().any(|tensor| {
        let spec = &tensor.spec;
        let mut axes = spec.dims().iter().zip(spec.strides()).skip(tensor.is_ragged().into());
        axes.any(|(&size, &stride)| {
            size > 1 && stride > 1 && !stride.wrapping_mul(spec.dtype().bytes()).is_multiple_of(16)
        })
    })
}

pub(super) fn has_loose_statistics(call: &Attending) -> bool {
    call.statistics.filter(|tensor| !tensor.is_ragged()).is_some_and(
        |TensorInfo { spec, .. }| {
            let packed = TensorSpec::new(spec.dtype(), spec.dims(), Layout::ChannelsFirst);
            izip!(spec.dims(), spec.strides(), packed.strides())
                .any(|(&size, a, b)| size > 1 && a != b)
        },
    )
}
