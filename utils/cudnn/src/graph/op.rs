//! What an operation computes, apart from how cuDNN is told of it.

use super::attention::Attention;
use super::pointwise_modes::Pointwise;

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConvPass {
    /// y, from x and w.
    Fprop,
    /// dx, from dy and w.
    Dgrad,
    /// dw, from x and dy.
    Wgrad,
}

/// What one step computes. Each lists its inputs, and then its outputs, with optional ones last.
///
/// The list is closed on purpose: a program that matches on it must learn of each new operation.
#[derive(Debug, Clone)]
pub enum Op {
    /// Two of x, w and y, to the third.
    #[allow(missing_docs)]
    Convolution {
        pass: ConvPass,
        /// At the start of each axis. The sizes tell that at the end.
        pad: Vec<u64>,
        stride: Vec<u64>,
        dilation: Vec<u64>,
        mode: ConvMode,
        alpha: f64,
    },
    /// a and b, to their product.
    Matmul,
    /// Tokens, weights and each expert's first row, to their products.
    GroupedMatmul,
    /// x and its scales, to their product. A block has so many rows and columns.
    Dequantize([u32; 2]),
    /// One to three operands, to one result.
    Pointwise(Pointwise),
    /// x, to a result whose sizes say which axes are reduced.
    Reduce(Reduction),
    /// x, to each channel's sum and sum of squares.
    ChannelSums,
    /// x, to another view of its memory.
    Reshape,
    /// A seed and an offset, to ones with this probability.
    Bernoulli(f64),
    /// x, scale, eps, bias, running mean, running variance and momentum, to y, inv_std, mean and the
    /// next running mean and variance.
    Norm(Norm),
    /// x, scale, dy, inv_std and mean, to dx, dscale and dbias.
    NormBackward(Norm),
    /// x, to y and its indices.
    Pool(Pooling),
    /// dy and the indices, to dx.
    PoolBackward(Pooling),
    /// q, k, v, the lengths of queries and of keys, bias, slopes, dropout's seed and offset, the page
    /// tables of k and of v, the sinks, each of [`crate::FP8_SCALES`], and in the backward pass o, the statistics and dO.
    ///
    /// Forward it gives o, and the statistics and dropout's mask if they are asked for. Backward it gives
    /// dq, dk, dv, the gradients of a learned bias and of the sinks, and scratch memory. In FP8 the largest
    /// magnitudes come before the mask or the scratch: those of s and o, or of dp, dq, dk and dv.
    Attention(Attention),
}

/// Its name, such as `Relu` or `Fprop`.
impl std::fmt::Display for Op {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = match self {
            Op::Convolution { pass, .. } => format!("{pass:?}"),
            Op::Pointwise(mode) => format!("{mode:?}"),
            Op::Reduce(how) => format!("{how:?}"),
            other => format!("{other:?}"),
        };
        f.pad(text.split([' ', '(']).next().unwrap_or_default())
    }
}

/// Whether the filter is flipped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConvMode {
    /// Not flipped. This is what deep learning calls convolution.
    Correlation,
    /// Flipped, as in signal processing.
    Convolution,
}

/// How many elements become one. cuDNN names nine ways, and its engines take the sum, the least,
/// the greatest and the largest magnitude.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// Their product.
    Product,
    /// The product of those that are not zero.
    NonzeroProduct,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The largest magnitude.
    MaxAbs,
    /// The sum of their magnitudes.
    Norm1,
    /// The root of the sum of their squares.
    Norm2,
}

/// Which elements of x share their statistics. x is (N, C, H, W), and so are scale and bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    /// Those along the axes on which the scale varies.
    Layer,
    /// The same, with no mean taken off.
    Rms,
    /// Those along the last axis of (B, S, E). Each sequence has its own scale and bias, of (B, 1, E).
    AdaptiveLayer,
    /// Those of one channel.
    Batch,
    /// Those of one channel of one image.
    Instance,
}

/// How a window becomes one value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pool {
    /// Its greatest element.
    Max,
    /// Its mean, in which padding counts as zeros.
    Average,
}

/// A window that slides over each channel. The lists have one value for each spatial axis.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Pooling {
    pub pool: Pool,
    pub window: Vec<u64>,
    pub stride: Vec<u64>,
    /// On both sides.
    pub pad: Vec<u64>,
}
