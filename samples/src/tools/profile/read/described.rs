//! Tensors as frameworks describe them, and the problem of each family that they make.

use anyhow::{Context, Result, bail, ensure};
use common::lesson::{DType, Layout};
use common::numbers::dims::commas;
use common::ops::conv::{Mode, Op, Problem};

use crate::case::Case;

#[derive(Debug, Clone, Default)]
pub struct Tensor {
    /// In the source's own spelling.
    pub dtype: String,
    pub dims: Vec<u64>,
    /// Empty where the source gives none.
    pub strides: Vec<u64>,
}

impl Tensor {
    pub fn dtype(&self) -> Result<DType> {
        let name = self.dtype.trim_start_matches("CUDNN_DATA_").trim_start_matches("c10::");
        Ok(match &*name.to_ascii_lowercase() {
            "double" | "f64" => DType::F64,
            "float" | "f32" => DType::F32,
            "half" | "f16" => DType::F16,
            "bfloat16" | "bf16" => DType::Bf16,
            "fp8_e4m3" | "float8_e4m3fn" | "f8e4m3fn" => DType::F8,
            "int8" | "int8x4" | "int8x32" | "s8" | "signed char" => DType::I8,
            _ => bail!("the type {name:?} cannot be profiled"),
        })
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

/// q, k and v are (B, H, S, D), and a bias is (1, H, S, keys). `options` are more flags.
pub fn attention([q, k, v]: [&Tensor; 3], bias: Option<&Tensor>, options: &str) -> Result<Case> {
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
    if let Some(bias) = bias.filter(|bias| bias.dims != [1, heads, queries, keys]) {
        bail!("attention with a mask or bias of {:?} cannot be profiled", bias.dims);
    }
    let layout =
        if matches!(q.strides[..], [_, head, row, _] if head > row) { "bhsd" } else { "bshd" };
    let sizes = format!(
        "--batch {batch} --heads {heads} --kv-heads {kv_heads} --seq-len {queries} --kv-len {keys} --head-dim {size}"
    );
    let bias = if bias.is_some() { "--bias" } else { "" };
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
