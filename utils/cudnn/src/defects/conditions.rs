//! What the known defects ask of a graph or a plan.

use crate::{GraphBuilder, KnobType, PlanTag, TensorInfo};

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
pub(super) fn operands(graph: &GraphBuilder) -> Option<[&TensorInfo; 2]> {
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

/// The numbers of queries and keys, if this is a pattern of attention's with so many products.
pub(super) fn scores(graph: &GraphBuilder, products: usize) -> Option<[u64; 2]> {
    let [q, k] = operands(graph)?;
    let sizes = [*q.spec.dims().get(2)?, *k.spec.dims().get(3)?];
    (graph.tag().matches("Matmul").count() == products).then_some(sizes)
}

pub(super) fn backward_scores(graph: &GraphBuilder) -> Option<[u64; 2]> {
    scores(graph, 5)
}
