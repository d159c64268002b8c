//! Following sizes through a model, which need not state them. Exporters compute sizes with nodes,
//! so the elements of small tensors are followed too.

use itertools::{EitherOrBoth, Itertools};

use super::schema::{Constant, Node};

const MOST_ELEMENTS: u64 = 64;
const INT64: i32 = 7;
const BOOL: i32 = 9;
/// Their result has the shape of their first operand.
const KEEP_SHAPE: &str = "Abs BatchNormalization Ceil Clip Cos CumSum DequantizeLinear Dropout Elu Erf Exp Gelu \
    GroupNormalization HardSigmoid HardSwish InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Log LogSoftmax \
    LpNormalization LRN Mish Not PRelu QuantizeLinear Reciprocal Relu RMSNormalization RotaryEmbedding Round ScatterElements \
    ScatterND Selu Sigmoid Sign SimplifiedLayerNormalization Sin Softmax Softplus Tanh Trilu";

#[derive(Debug, Clone, Default)]
pub struct Value {
    pub dtype: i32,
    pub dims: Vec<u64>,
    pub elements: Option<Vec<f64>>,
}

impl Value {
    pub fn of(constant: &Constant) -> Value {
        let Constant { dims, dtype, floats, ints, raw, .. } = constant;
        let elements = || match *dtype {
            INT64 => raw
                .as_chunks()
                .0
                .iter()
                .map(|it| i64::from_le_bytes(*it))
                .chain(ints.clone())
                .map(|it| it as f64)
                .collect(),
            1 => raw
                .as_chunks()
                .0
                .iter()
                .map(|it| f32::from_le_bytes(*it))
                .chain(floats.clone())
                .map(f64::from)
                .collect(),
            _ => Vec::new(),
        };
        let is_small = raw.len() + ints.len() + floats.len() <= 8 * MOST_ELEMENTS as usize;
        Value { dtype: *dtype, dims: dims.clone(), elements: is_small.then(elements) }.tidy()
    }

    fn tidy(mut self) -> Value {
        let count = product(&self.dims);
        self.elements.take_if(|elements| count > MOST_ELEMENTS || elements.len() as u64 != count);
        self
    }

    fn ints(&self) -> Option<Vec<i64>> {
        Some(self.elements.as_ref()?.iter().map(|&element| element as i64).collect())
    }
}

pub fn product(sizes: &[u64]) -> u64 {
    sizes.iter().copied().fold(1, u64::saturating_mul)
}

pub fn broadcast(a: &[u64], b: &[u64]) -> Vec<u64> {
    let size = |pair: EitherOrBoth<&u64>| *pair.reduce(|a, b| if *a == 1 { b } else { a });
    a.iter().rev().zip_longest(b.iter().rev()).map(size).collect_vec().into_iter().rev().collect()
}

/// The padding before and after, the stride and the dilation of a window that slides over `image`.
pub fn geometry(node: &Node, image: &[u64], window: &[u64]) -> Option<[Vec<u64>; 4]> {
    let rank = Some(image.len()).filter(|&rank| rank == window.len())?;
    let (stride, dilation) = (node.sizes("strides", 1, rank), node.sizes("dilations", 1, rank));
    let mut before = node.sizes("pads", 0, 2 * rank);
    let is_sane = |size: &u64| (1..1 << 31).contains(size);
    [image, window, &stride, &dilation].concat().iter().all(is_sane).then_some(())?;
    before.iter().all(|pad| *pad < 1 << 31).then_some(())?;
    let (mut after, auto) = (before.split_off(rank), node.attribute("auto_pad"));
    for (axis, auto) in
        (0..rank).cartesian_product(auto.filter(|auto| auto.text.starts_with(b"SAME")))
    {
        let (span, step) = ((window[axis] - 1) * dilation[axis] + 1, stride[axis]);
        let last = if node.op == "ConvTranspose" { step } else { (image[axis] - 1) % step + 1 };
        let total = span.saturating_sub(last);
        before[axis] = (total + u64::from(auto.text.ends_with(b"LOWER"))) / 2;
        after[axis] = total - before[axis];
    }
    Some([before, after, stride, dilation])
}

fn slide(node: &Node, x: &[u64], channels: u64, window: &[u64]) -> Option<Vec<u64>> {
    let [before, after, stride, dilation] = geometry(node, x.get(2..)?, window)?;
    let size = |axis: usize| {
        let (image, pads, step) = (x[2 + axis], before[axis] + after[axis], stride[axis]);
        let span = (window[axis] - 1) * dilation[axis] + 1;
        if node.op == "ConvTranspose" {
            let extra = node.sizes("output_padding", 0, window.len())[axis];
            return ((image - 1) * step + span).checked_add(extra)?.checked_sub(pads);
        }
        let spare = if node.int("ceil_mode", 0) == 1 { step - 1 } else { 0 };
        Some(((image + pads).checked_sub(span)? + spare) / step + 1)
    };
    [Some(x[0]), Some(channels)].into_iter().chain((0..window.len()).map(size)).collect()
}

/// A node's results, or `None` if they cannot be told. An operand that is left out is `None`.
pub fn follow(node: &Node, operands: &[Option<&Value>]) -> Option<Vec<Value>> {
    let operand = |at: usize| operands.get(at).copied().flatten();
    if node.op == "Constant" {
        let value = node.attributes.first()?;
        let listed = |dims, ints: &[i64]| Constant {
            dims,
            dtype: INT64,
            ints: ints.into(),
            ..Constant::default()
        };
        return Some(vec![match &*value.name {
            "value_int" => Value::of(&listed(vec![], &[value.int])),
            "value_ints" => Value::of(&listed(vec![value.ints.len() as u64], &value.ints)),
            "value_float" => {
                Value { dtype: 1, dims: vec![], elements: Some(vec![value.float.into()]) }
            }
            _ => Value::of(value.tensor.as_ref()?),
        }]);
    }
    let x = operand(0)?;
    let (rank, mut dims, mut dtype, mut elements) = (x.dims.len(), x.dims.clone(), x.dtype, None);
    let place = |axis: i64, rank: usize| {
        usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
            .ok()
            .filter(|&at| at < rank)
    };
    // Later versions of ONNX moved these lists from attributes to operands.
    let list = |name: &str, at: usize| match (node.attribute(name), operand(at)) {
        (Some(given), _) => Some(Some(given.ints.clone())),
        (_, Some(given)) => given.ints().map(Some),
        _ => Some(None),
    };
    let axes = |rank| {
        list("axes", 1)?
            .unwrap_or_default()
            .iter()
            .map(|&axis| place(axis, rank))
            .collect::<Option<Vec<_>>>()
    };
    let sizes = |value: &Value| {
        value.ints()?.iter().map(|&size| u64::try_from(size).ok()).collect::<Option<Vec<_>>>()
    };
    match &*node.op {
        "Identity" => elements = x.elements.clone(),
        "Neg" | "Sqrt" | "Floor" | "Cast" => {
            dtype = node.int("to", dtype.into()) as i32;
            let change = |&value: &f64| match &*node.op {
                "Neg" => -value,
                "Sqrt" => value.sqrt(),
                _ if node.op == "Floor" || dtype == INT64 => value.floor(),
                _ => value,
            };
            elements = x.elements.as_ref().map(|all| all.iter().map(change).collect());
        }
        "CastLike" => dtype = operand(1)?.dtype,
        op if KEEP_SHAPE.split_whitespace().contains(op) => {}
        "Add" | "Sub" | "Mul" | "Div" | "Mod" | "Pow" | "Max" | "Min" | "Sum" | "Where" | "And"
        | "Or" | "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" => {
            let all: Vec<&Value> = operands.iter().copied().collect::<Option<_>>()?;
            dims = all.iter().fold(dims, |dims, other| broadcast(&dims, &other.dims));
            let is_test = ["Equal", "Greater", "Less"].iter().any(|test| node.op.starts_with(test));
            dtype = if is_test {
                BOOL
            } else {
                all[usize::from(node.op == "Where").min(all.len() - 1)].dtype
            };
            let element = |at: usize| {
                let of = |value: &&Value| {
                    value.elements.as_ref().and_then(|all| all.get(at % all.len().max(1)).copied())
                };
                combine(&node.op, &all.iter().map(of).collect::<Option<Vec<_>>>()?, dtype == INT64)
            };
            elements = (0..product(&dims).min(MOST_ELEMENTS) as usize).map(element).collect();
        }
        "Shape" => {
            let [start, end] = [("start", 0), ("end", i64::MAX)]
                .map(|(name, usual)| clamp(node.int(name, usual), rank as u64) as usize);
            elements = Some(dims.get(start..end)?.iter().map(|&size| size as f64).collect());
            (dims, dtype) = (vec![(end - start) as u64], INT64);
        }
        "ConstantOfShape" => {
            let fill =
                node.attribute("value").and_then(|value| value.tensor.as_ref()).map(Value::of);
            (dims, dtype) = (sizes(x)?, fill.as_ref().map_or(1, |fill| fill.dtype));
            elements = fill
                .and_then(|fill| fill.elements)
                .map(|one| one.repeat(product(&dims).min(MOST_ELEMENTS) as usize));
        }
        "Range" => {
            let [start, end, step] =
                [0, 1, 2].map(|at| operand(at)?.elements.as_ref()?.first().copied());
            dims = vec![((end? - start?) / step?).ceil() as u64];
        }
        "Reshape" => {
            let wanted = operand(1)?.ints()?;
            let size = |(at, &size): (usize, &i64)| {
                if size == 0 { x.dims.get(at).copied() } else { Some(size.unsigned_abs()) }
            };
            dims = wanted.iter().enumerate().map(size).collect::<Option<_>>()?;
            if let Some(open) = wanted.iter().position(|&size| size == -1) {
                dims[open] = product(&x.dims).checked_div(product(&dims))?;
            }
            // An export may have kept a size of its example, and then fits no other.
            (product(&dims) == product(&x.dims)).then_some(())?;
            elements = x.elements.clone();
        }
        "Flatten" => {
            let (outer, inner) = dims.split_at(clamp(node.int("axis", 1), rank as u64) as usize);
            dims = vec![product(outer), product(inner)];
        }
        "Unsqueeze" => {
            let added = axes(rank + list("axes", 1)??.len())?;
            added.into_iter().sorted().for_each(|at| dims.insert(at.min(dims.len()), 1));
            elements = x.elements.clone();
        }
        "Squeeze" => {
            let axes = axes(rank)?;
            let stays =
                |at: &usize| if axes.is_empty() { x.dims[*at] != 1 } else { !axes.contains(at) };
            (dims, elements) =
                ((0..rank).filter(stays).map(|at| x.dims[at]).collect(), x.elements.clone());
        }
        "Transpose" => {
            let order = list("perm", 1)?.unwrap_or((0..rank as i64).rev().collect());
            dims = order
                .iter()
                .map(|&axis| Some(x.dims[place(axis, rank)?]))
                .collect::<Option<_>>()?;
        }
        "Expand" => dims = broadcast(&dims, &sizes(operand(1)?)?),
        "Tile" => dims
            .iter_mut()
            .zip(sizes(operand(1)?)?)
            .for_each(|(size, times)| *size = size.saturating_mul(times)),
        "Concat" => {
            let axis = place(node.int("axis", 0), rank)?;
            dims[axis] = operands
                .iter()
                .try_fold(0u64, |sum, part| sum.checked_add(*(*part)?.dims.get(axis)?))?;
            let parts: Option<Vec<_>> =
                operands.iter().map(|part| (*part)?.elements.clone()).collect();
            elements = parts.filter(|_| axis == 0).map(|parts| parts.concat());
        }
        "Gather" => {
            let (axis, indices) = (place(node.int("axis", 0), rank)?, operand(1)?);
            dims.splice(axis..=axis, indices.dims.clone());
            let pick = |&at: &i64| {
                x.elements
                    .as_ref()
                    .filter(|_| rank == 1)
                    .and_then(|all| Some(all[place(at, all.len())?]))
            };
            elements = indices.ints().and_then(|all| all.iter().map(pick).collect());
        }
        "GatherElements" => dims = operand(1)?.dims.clone(),
        "GatherND" => {
            let (&depth, outer) = operand(1)?.dims.split_last()?;
            dims = [
                outer,
                x.dims.get(
                    usize::try_from(node.int("batch_dims", 0))
                        .ok()?
                        .checked_add(depth as usize)?..,
                )?,
            ]
            .concat();
        }
        "Slice" => {
            let (starts, ends) = (list("starts", 1)??, list("ends", 2)??);
            let (axes, steps) = (
                list("axes", 3)?.unwrap_or((0..starts.len() as i64).collect()),
                list("steps", 4)?.unwrap_or_default(),
            );
            for (at, (start, end, axis)) in itertools::izip!(starts, ends, axes).enumerate() {
                let (axis, step) = (
                    place(axis, rank)?,
                    Some(steps.get(at).copied().unwrap_or(1)).filter(|&it| it != 0)?,
                );
                let [start, end] = [start, end].map(|bound| {
                    clamp(
                        if step < 0 && bound != -1 {
                            bound.saturating_add(1)
                        } else if step < 0 {
                            i64::MAX
                        } else {
                            bound
                        },
                        dims[axis],
                    )
                });
                dims[axis] =
                    if step < 0 { start.saturating_sub(end) } else { end.saturating_sub(start) }
                        .div_ceil(step.unsigned_abs());
                let part = x.elements.as_ref().filter(|_| rank == 1 && step == 1);
                elements =
                    part.and_then(|all| Some(all.get(start as usize..end as usize)?.to_vec()));
            }
        }
        "Split" => {
            let (axis, parts) = (place(node.int("axis", 0), rank)?, node.outputs.len() as u64);
            let each = dims[axis].div_ceil(parts.max(1));
            let equal = (0..parts)
                .map(|at| each.min(dims[axis].saturating_sub(at * each)) as i64)
                .collect();
            let part = |size: i64| Value {
                dtype,
                dims: [&dims[..axis], &[size as u64], &dims[axis + 1..]].concat(),
                elements: None,
            };
            return Some(list("split", 1)?.unwrap_or(equal).into_iter().map(part).collect());
        }
        "Pad" => {
            let pads = list("pads", 1)?.filter(|pads| pads.len() == 2 * rank)?;
            dims = (0..rank)
                .map(|at| dims[at].checked_add_signed(pads[at].checked_add(pads[rank + at])?))
                .collect::<Option<_>>()?;
        }
        "Resize" | "Upsample" => {
            let factors = || {
                operands
                    .iter()
                    .rev()
                    .flatten()
                    .find_map(|it| it.elements.as_ref().filter(|all| all.len() == rank))
            };
            let scaled = || {
                Some(
                    x.dims
                        .iter()
                        .zip(factors()?)
                        .map(|(&size, factor)| (size as f64 * factor) as u64)
                        .collect(),
                )
            };
            dims = operand(3).map_or_else(scaled, sizes)?;
        }
        op if op.starts_with("Reduce") => {
            let axes = axes(rank)?;
            let kept = |at: usize| {
                if axes.is_empty() || axes.contains(&at) {
                    (node.int("keepdims", 1) == 1).then_some(1)
                } else {
                    Some(x.dims[at])
                }
            };
            dims = (0..rank).filter_map(kept).collect();
        }
        "GlobalAveragePool" | "GlobalMaxPool" => dims.get_mut(2..)?.fill(1),
        "MaxPool" | "AveragePool" => {
            dims = slide(node, &dims, *dims.get(1)?, &node.sizes("kernel_shape", 0, rank - 2))?
        }
        "Conv" | "ConvTranspose" => {
            let [k, c, window @ ..] = &operand(1)?.dims[..] else { return None };
            let channels =
                if node.op == "Conv" { *k } else { c.checked_mul(node.int("group", 1) as u64)? };
            dims = slide(node, &dims, channels, window)?;
        }
        "Gemm" => {
            let side = |at: usize, name, usual: i64| {
                operand(at)?.dims.get((usual ^ node.int(name, 0)) as usize).copied()
            };
            dims = vec![side(0, "transA", 0)?, side(1, "transB", 1)?];
        }
        "MatMul" => match (&x.dims[..], &operand(1)?.dims[..]) {
            ([outer @ .., m, _], [others @ .., _, n]) => {
                dims = [broadcast(outer, others), vec![*m, *n]].concat()
            }
            ([outer @ .., _], [_]) => dims = outer.into(),
            _ => return None,
        },
        _ => return None,
    }
    Some(vec![Value { dtype, dims, elements }.tidy()])
}

/// A bound that may count from the end.
fn clamp(bound: i64, size: u64) -> u64 {
    if bound < 0 { size.saturating_sub(bound.unsigned_abs()) } else { size.min(bound as u64) }
}

fn combine(op: &str, operands: &[f64], is_whole: bool) -> Option<f64> {
    Some(match (op, operands) {
        ("Add", [a, b]) => a + b,
        ("Sub", [a, b]) => a - b,
        ("Mul", [a, b]) => a * b,
        ("Div", [a, b]) if is_whole => (a / b).trunc(),
        ("Div", [a, b]) => a / b,
        ("Mod", [a, b]) => a.rem_euclid(*b),
        ("Max", [a, b]) => a.max(*b),
        ("Min", [a, b]) => a.min(*b),
        ("Equal", [a, b]) => f64::from(a == b),
        ("Where", [test, a, b]) => *if *test == 0.0 { b } else { a },
        _ => return None,
    })
}
