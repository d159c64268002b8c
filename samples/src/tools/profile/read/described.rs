//! Tensors as frameworks describe them, and the problem of each family that they make.

use anyhow::{Context, Result, bail, ensure};
use common::lesson::{DType, Layout};
use common::numbers::dims::commas;
use common::ops::conv::{Mode, Op, Problem};

use crate::case::{Case, Origin};

pub const MIXED: &str =
    "the lines of several processes are mixed, with no prefix to tell them apart";
pub const FULL_LENGTHS: &str =
    "its sequences' lengths are not given, so each is profiled at the full length";

#[derive(Debug, Clone, Default)]
pub struct Tensor {
    /// In the source's own spelling.
    pub dtype: String,
    pub dims: Vec<u64>,
    /// Empty where the source gives none.
    pub strides: Vec<u64>,
}

pub fn dtype(name: &str) -> Result<DType> {
    let name = name
        .trim_start_matches("CUDNN_DATA_")
        .trim_start_matches("c10::")
        .trim_start_matches("torch.");
    Ok(match &*name.to_ascii_lowercase() {
        "double" | "float64" | "f64" => DType::F64,
        "float" | "float32" | "f32" => DType::F32,
        "half" | "float16" | "f16" => DType::F16,
        "bfloat16" | "bf16" => DType::Bf16,
        "f8" | "fp8_e4m3" | "float8_e4m3fn" | "f8e4m3fn" => DType::F8,
        "i8" | "int8" | "int8x4" | "int8x32" | "s8" | "signed char" => DType::I8,
        _ => bail!("the type {name:?} cannot be profiled"),
    })
}

impl Tensor {
    pub fn dtype(&self) -> Result<DType> {
        dtype(&self.dtype)
    }

    /// With the last two of four axes exchanged.
    pub fn transposed(mut self) -> Tensor {
        for sizes in [&mut self.dims, &mut self.strides] {
            sizes.get_mut(2..).into_iter().for_each(<[u64]>::reverse);
        }
        self
    }

    /// With one channel or one pixel both layouts have the same memory, and there is no telling.
    pub fn is_channels_last(&self) -> Option<bool> {
        let can_tell = *self.dims.get(1)? > 1 && self.dims[2..].iter().any(|&size| size > 1);
        self.strides.get(1).filter(|_| can_tell).map(|&stride| stride == 1)
    }

    fn is_by_columns(&self) -> bool {
        matches!((&self.dims[..], &self.strides[..]), ([.., (2..), (2..)], [.., 1, (2..)]))
    }
}

/// The layout of the first of these that shows one.
pub fn layout<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Layout {
    if tensors.into_iter().find_map(Tensor::is_channels_last) == Some(false) {
        Layout::Nchw
    } else {
        Layout::Nhwc
    }
}

/// The whole numbers in a list such as `[1, 2]`, or `4, 16,`.
pub fn numbers(text: &str) -> Result<Vec<u64>> {
    let items =
        text.split(['[', ']', ',', ';', ' ']).map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| item.parse().ok().with_context(|| format!("{item:?} is no size"))).collect()
}

/// A convolution, with x, w and y in cuDNN's order of axes.
pub struct Convolution {
    pub op: Op,
    pub tensors: [Tensor; 3],
    pub layout: Layout,
    pub flips: bool,
    /// The padding before and after, the stride and the dilation.
    pub geometry: [Vec<u64>; 4],
}

impl Convolution {
    /// It is refused unless its geometry gives the y that the source has.
    pub fn case(self) -> Result<Case> {
        let Convolution {
            op,
            tensors: [x, w, y],
            layout,
            flips,
            geometry: [pad, post_pad, stride, dilation],
        } = self;
        // In a fused graph x or y may be a virtual f32 tensor. An operand that is stored has the true type.
        let dtype = if op == Op::Wgrad { &y } else { &w }.dtype()?;
        let mode = if flips { Mode::Convolution } else { Mode::Correlation };
        let problem = Problem {
            op,
            dtype,
            layout,
            mode,
            pad,
            post_pad,
            stride,
            dilation,
            ..Problem::new(&x.dims, &w.dims)
        }
        .checked()?;
        let is_whole = |tensor: &&Tensor| {
            layout.lanes() > 1 || tensor.dims.get(..2) == Some(&problem.output[..2])
        };
        ensure!(
            Some(&y).filter(is_whole).and_then(|y| y.dims.get(2..)) == Some(&problem.output[2..]),
            "its output is {:?}, and its geometry gives {:?}",
            y.dims,
            problem.output
        );
        Ok(Case::of(&problem))
    }
}

pub fn matmul(a: &Tensor, b: &Tensor, epilogue: &str) -> Result<Case> {
    let ([batch @ .., m, k], [others @ .., inner, n]) = (&a.dims[..], &b.dims[..]) else {
        bail!("a matmul's operands need two axes")
    };
    ensure!(k == inner, "a matmul cannot multiply {:?} by {:?}", a.dims, b.dims);
    let [batch, others] =
        [batch, others].map(|sizes| sizes.iter().copied().fold(1, u64::saturating_mul));
    // Against one matrix, a batch of rows is only more rows.
    let (batch, m) =
        if others == 1 && !a.is_by_columns() { (1, batch.saturating_mul(*m)) } else { (batch, *m) };
    ensure!(
        batch == others,
        "a matmul that broadcasts {:?} against {:?} cannot be profiled",
        a.dims,
        b.dims
    );
    let transposed = ["none", "a", "b", "both"]
        [usize::from(a.is_by_columns()) + 2 * usize::from(b.is_by_columns())];
    let types = format!("--dtype {} --weights {}", a.dtype()?, b.dtype()?);
    Ok(Case::parse(
        "matmul",
        &format!(
            "--batch {batch} --m {m} --n {n} --k {k} {types} --transpose {transposed} --epilogue {epilogue}"
        ),
    )?)
}

/// q, k and v are (B, H, S, D). A bias comes with whether it is learned. `options` are more flags.
pub fn attention(
    [q, k, v]: [&Tensor; 3],
    bias: Option<(&Tensor, bool)>,
    options: &str,
) -> Result<Case> {
    let (&[batch, heads, queries, size], &[_, kv_heads, keys, _]) = (&q.dims[..], &k.dims[..])
    else {
        bail!("attention's q and k need four axes")
    };
    ensure!(
        v.dims == k.dims,
        "attention whose v is {:?} and k is {:?} cannot be profiled",
        v.dims,
        k.dims
    );
    let bias = bias.map_or(Ok(String::new()), |(Tensor { dims, strides, .. }, is_learned)| {
        // An axis that was expanded as a view has a stride of 0.
        let stored = dims
            .iter()
            .enumerate()
            .map(|(at, &size)| if strides.get(at) == Some(&0) { 1 } else { size });
        let stored =
            Vec::from_iter(std::iter::repeat_n(1, 4usize.saturating_sub(dims.len())).chain(stored));
        ensure!(
            stored[3..] == [keys],
            "attention with a mask or bias of {dims:?} cannot be profiled"
        );
        Ok(format!(
            "--bias-shape {} {}",
            commas(&stored[..3]),
            if is_learned { "" } else { "--fixed-bias" }
        ))
    })?;
    let layout =
        if matches!(q.strides[..], [_, head, row, _] if head > row) { "bhsd" } else { "bshd" };
    let sizes = format!(
        "--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq-len {queries} --kv-len {keys} --head-dim {size}"
    );
    Ok(Case::parse(
        "attention",
        &format!("{sizes} --dtype {} --layout {layout} {bias} {options}", q.dtype()?),
    )?)
}

/// A layer or RMS norm takes its last `axes` together.
pub fn norm(kind: &str, x: &Tensor, axes: usize, options: &str) -> Result<Case> {
    let (outer, inner) = x.dims.split_at(x.dims.len().saturating_sub(axes));
    let dims = [outer, &[inner.iter().copied().fold(1, u64::saturating_mul)]].concat();
    Ok(Case::parse(
        "norm",
        &format!(
            "--kind {kind} --input {} --dtype {} --layout {} {options}",
            commas(&dims),
            x.dtype()?,
            layout([x])
        ),
    )?)
}

/// Fused attention, if q·kᵀ gives the softmax's `scores` and they are the weights that meet v.
pub fn spelled_out(
    [q, k_transposed, weights, v]: [&Tensor; 4],
    scores: &[u64],
    mask: Option<&Tensor>,
    options: &str,
) -> Option<Result<Case>> {
    let ([.., queries, size], [.., keys], [.., width]) =
        (&q.dims[..], &k_transposed.dims[..], &v.dims[..])
    else {
        return None;
    };
    let (batch, heads) = match scores {
        [batch, .., rows, columns] if (rows, columns) == (queries, keys) => {
            (*batch, scores[1..scores.len() - 2].iter().copied().fold(1, u64::saturating_mul))
        }
        _ => return None,
    };
    weights.dims.ends_with(&[*queries, *keys]).then_some(())?;
    // cuDNN's attention takes no f32, so that is offered as a model would run it under autocast.
    let dtype = if v.dtype().is_ok_and(|it| it.bytes() == 2) { &v.dtype } else { "bf16" };
    let [q, k, v] = [[*queries, *size], [*keys, *size], [*keys, *width]].map(|[rows, columns]| {
        Tensor { dtype: dtype.into(), dims: vec![batch, heads, rows, columns], strides: Vec::new() }
    });
    let mask = mask.filter(|mask| mask.dims.last() == Some(keys)).map(|mask| match mask.dims[..] {
        [outer, rows, columns] if heads == 1 => {
            Tensor { dims: vec![outer, 1, rows, columns], ..Tensor::default() }
        }
        _ => mask.clone(),
    });
    let case = attention([&q, &k, &v], mask.as_ref().map(|mask| (mask, false)), options);
    let origin = Origin {
        is_spelled_out: true,
        costs_precision: weights.dtype().is_ok_and(|it| it.bytes() > 2),
        ..Origin::default()
    };
    Some(case.map(|case| Case { origin, ..case }))
}

/// `geometry` is the window, the stride and the padding, or `None` if those do not describe it.
pub fn pooling(
    is_max: bool,
    x: &Tensor,
    geometry: Option<[&[u64]; 3]>,
    options: &str,
) -> Result<Case> {
    let geometry = geometry
        .context("a pooling that is dilated, padded unevenly or rounded up cannot be profiled")?;
    let ([window, stride, pad], kind) = (geometry.map(commas), if is_max { "max" } else { "avg" });
    let sizes =
        format!("--input {} --window {window} --stride {stride} --pad {pad}", commas(&x.dims));
    let flags =
        format!("--kind {kind} {sizes} --dtype {} --layout {} {options}", x.dtype()?, layout([x]));
    Ok(Case::parse("pooling", &flags)?)
}
