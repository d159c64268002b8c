//! Where a tensor's elements lie in memory. Logical order is C order over its sizes.

use cudnn::TensorSpec;
use itertools::Itertools;
use ndarray::{ArrayViewD, ArrayViewMutD, IxDyn, ShapeBuilder, Zip};

/// So many elements fit in a core's cache, and are worth waking a thread for.
const SHARE: usize = 1 << 16;

/// A size, with the step between its elements.
type Axis = (u64, u64);

/// As few axes as say the same.
fn merged(axes: impl Iterator<Item = Axis>) -> Vec<Axis> {
    let join = |outer: Axis, inner: Axis| match inner.0.checked_mul(inner.1) == Some(outer.1) {
        true => Ok((outer.0.saturating_mul(inner.0), inner.1)),
        false => Err((outer, inner)),
    };
    axes.filter(|(size, _)| *size > 1).coalesce(join).collect()
}

fn axes(spec: &TensorSpec) -> Vec<Axis> {
    let lanes = spec.lanes();
    let outer = spec
        .described_dims()
        .into_iter()
        .zip(spec.strides().iter().map(|stride| stride.saturating_mul(lanes)));
    merged(
        outer.enumerate().flat_map(|(axis, outer)| [outer, (if axis == 1 { lanes } else { 1 }, 1)]),
    )
}

/// The elements of memory from its first to its last.
pub fn span(spec: &TensorSpec) -> usize {
    axes(spec).iter().map(|(size, step)| (size - 1) * step).sum::<u64>() as usize + 1
}

/// Whether both have the same element of memory at each place in logical order.
pub fn are_alike(a: &TensorSpec, b: &TensorSpec) -> bool {
    axes(a) == axes(b)
}

/// Whether two of its elements may share their memory.
pub fn overlaps(spec: &TensorSpec) -> bool {
    let by_step = axes(spec).into_iter().sorted_by_key(|(_, step)| *step);
    by_step
        .into_iter()
        .try_fold(0, |reach: u64, (size, step)| (step > reach).then_some(reach + (size - 1) * step))
        .is_none()
}

fn shape(spec: &TensorSpec) -> (IxDyn, IxDyn) {
    let (sizes, steps): (Vec<_>, Vec<_>) =
        axes(spec).iter().map(|&(size, step)| (size as usize, step as usize)).unzip();
    (IxDyn(&sizes), IxDyn(&steps))
}

/// Halves the longest axis until a part is small, so that a transposition stays in the cache.
fn copy<A: Sync, B: Send>(
    from: ArrayViewD<A>,
    to: ArrayViewMutD<B>,
    convert: impl Fn(&A, &mut B) + Sync + Copy,
) {
    let Some(axis) = from.shape().iter().position_max().filter(|_| from.len() > SHARE) else {
        return Zip::from(from).and(to).for_each(convert);
    };
    let (axis, half) = (ndarray::Axis(axis), from.shape()[axis] / 2);
    let (from, to) = (from.split_at(axis, half), to.split_at(axis, half));
    rayon::join(|| copy(from.0, to.0, convert), || copy(from.1, to.1, convert));
}

/// The tensor in `memory`, in logical order.
pub fn gather<T: Sync>(
    spec: &TensorSpec,
    memory: &[T],
    read: impl Fn(&T) -> f64 + Sync + Send,
) -> Vec<f64> {
    let ((sizes, steps), mut values) = (shape(spec), vec![0.0; spec.elements() as usize]);
    let from =
        ArrayViewD::from_shape(sizes.clone().strides(steps), memory).expect("the memory holds it");
    let to = ArrayViewMutD::from_shape(sizes, &mut values).expect("the sizes are its own");
    copy(from, to, |from, to| *to = read(from));
    values
}

/// The inverse of [`gather`]. Any gaps in `memory` stay as they are.
pub fn scatter<T: Send + Sync>(
    spec: &TensorSpec,
    values: &[f64],
    memory: &mut [T],
    write: impl Fn(f64, &mut T) + Sync + Send,
) {
    let (sizes, steps) = shape(spec);
    let from =
        ArrayViewD::from_shape(sizes.clone(), values).expect("there is a value for each element");
    let to = ArrayViewMutD::from_shape(sizes.strides(steps), memory).expect("the memory holds it");
    copy(from, to, |&from, to| write(from, to));
}

/// What the memory of these values reads as under other sizes and strides.
pub fn reread(values: &[f64], from: &TensorSpec, to: &TensorSpec) -> Vec<f64> {
    let mut memory = vec![0.0; span(from).max(span(to))];
    scatter(from, values, &mut memory, |value, to| *to = value);
    gather(to, &memory, |value| *value)
}

/// From a place in a tensor of the `full` sizes, to the place in one that is broadcast to those.
pub fn broadcast(small: &[u64], full: &[u64]) -> impl Fn(usize) -> usize + Sync + use<> {
    let steps = (0..small.len())
        .map(|axis| if small[axis] == 1 { 0 } else { small[axis + 1..].iter().product() });
    let axes = merged(full.iter().copied().zip(steps));
    move |index| match axes.split_first() {
        None => 0,
        Some((&(_, outermost), inner)) => {
            let take = |(rest, place): (u64, u64), &(size, step): &Axis| {
                (rest / size, place + rest % size * step)
            };
            let (rest, place) = inner.iter().rev().fold((index as u64, 0), take);
            (place + rest * outermost) as usize
        }
    }
}

/// The coordinates of a place in logical order.
pub fn coordinates(index: u64, dims: &[u64]) -> Vec<u64> {
    (0..dims.len())
        .map(|axis| index / dims[axis + 1..].iter().product::<u64>() % dims[axis])
        .collect()
}
