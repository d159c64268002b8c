//! What the known defects ask of a graph or a plan.

use crate::{DataType, GraphBuilder, KnobType, PlanTag, TensorInfo, TensorRole};

pub(super) fn is_padded_unevenly(graph: &GraphBuilder) -> bool {
    graph.padding().is_some_and(|[before, after]| before != after)
}

pub(super) fn has_odd_groups(graph: &GraphBuilder) -> bool {
    let groups = graph.first_convolution().map(|[x, w, _]| x.spec.dims()[1] / w.spec.dims()[1]);
    groups.is_some_and(|groups| groups > 1 && groups % 2 == 1)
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

pub(super) fn has_odd_rows(graph: &GraphBuilder) -> bool {
    let is_odd = |TensorInfo { spec, role, .. }: &TensorInfo| {
        let bytes = if spec.dtype() == DataType::I8 { 1 } else { 2 };
        let is_uneven = |&stride: &u64| stride > 1 && stride * bytes % 4 != 0;
        *role == TensorRole::Input && spec.strides().iter().skip(1).any(is_uneven)
    };
    let is_long = operands(graph).is_some_and(|[a, _]| a.spec.dims().last() > Some(&32));
    is_long && graph.tensors().iter().any(is_odd)
}

/// The numbers of queries and keys, if this is attention's backward pattern with its five products.
pub(super) fn backward_scores(graph: &GraphBuilder) -> Option<[u64; 2]> {
    let [q, k] = operands(graph)?;
    let sizes = [*q.spec.dims().get(2)?, *k.spec.dims().get(3)?];
    (graph.tag().matches("Matmul").count() == 5).then_some(sizes)
}
