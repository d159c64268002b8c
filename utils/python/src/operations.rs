//! The builder's operations, but for attention.

use cudnn::{Conv, ConvMode, Norm, NormInputs, Pointwise, Pool, Pooling, Reduction, Statistics};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Map, Value, json};

use crate::errors::invalid;
use crate::graph::{Graph, Tensor};

/// One size for every spatial axis, or one for each.
#[derive(FromPyObject)]
pub enum Sizes {
    All(u64),
    Each(Vec<u64>),
}

impl Sizes {
    fn of(&self, axes: usize) -> Vec<u64> {
        match self {
            Sizes::All(size) => vec![*size; axes],
            Sizes::Each(sizes) => sizes.clone(),
        }
    }
}

/// A variant of one of the crate's enums, by its name in lower case.
macro_rules! named {
    ($kind:ty, $name:expr) => {
        serde_json::from_value::<$kind>(serde_json::json!($name))
            .map_err(|error| crate::errors::invalid(error.to_string()))
    };
}
pub(crate) use named;

fn conv(
    rank: usize,
    pad: Sizes,
    post_pad: Option<Sizes>,
    stride: Sizes,
    dilation: Sizes,
    flip: bool,
) -> Conv {
    let (axes, mode) =
        (rank.saturating_sub(2), if flip { ConvMode::Convolution } else { ConvMode::Correlation });
    let padded =
        Conv::new(axes).pad_unevenly(&pad.of(axes), &post_pad.as_ref().unwrap_or(&pad).of(axes));
    padded.stride(&stride.of(axes)).dilation(&dilation.of(axes)).mode(mode)
}

fn pooling(
    rank: usize,
    kind: &str,
    window: Sizes,
    stride: Option<Sizes>,
    pad: Sizes,
) -> PyResult<Pooling> {
    let [window, stride, pad] =
        [&window, stride.as_ref().unwrap_or(&window), &pad].map(|it| it.of(rank.saturating_sub(2)));
    Ok(Pooling { pool: named!(Pool, kind)?, window, stride, pad })
}

type Saved = (Tensor, Option<Tensor>, Tensor);

fn saved((y, Statistics { mean, inv_std }): (cudnn::Tensor, Statistics)) -> Saved {
    (Tensor(y), mean.map(Tensor), Tensor(inv_std))
}

macro_rules! shorthands {
    ($($name:ident($($operand:ident),*) = $mode:ident;)*) => {
        #[pymethods]
        impl Graph {$(
            #[doc = concat!("The pointwise operation \"", stringify!($name), "\".")]
            fn $name(&mut self, $($operand: Tensor),*) -> PyResult<Tensor> {
                self.append(|graph| graph.pointwise(Pointwise::$mode, &[$($operand.0),*]))
            }
        )*}
    };
}

shorthands! {
    add(a, b) = Add; sub(a, b) = Sub; mul(a, b) = Mul; div(a, b) = Div; relu(x) = Relu; gelu(x) = Gelu;
    swish(x) = Swish; sigmoid(x) = Sigmoid; tanh(x) = Tanh; exp(x) = Exp;
}

#[pymethods]
impl Graph {
    /// y, from an image x of (N, C, …) and a filter w of (K, C per group, …). `flip` reverses the filter.
    #[pyo3(signature = (x, w, *, pad=Sizes::All(0), post_pad=None, stride=Sizes::All(1), dilation=Sizes::All(1), flip=false))]
    fn conv_fprop(
        &mut self,
        x: Tensor,
        w: Tensor,
        pad: Sizes,
        post_pad: Option<Sizes>,
        stride: Sizes,
        dilation: Sizes,
        flip: bool,
    ) -> PyResult<Tensor> {
        let conv = conv(self.dims(x)?.len(), pad, post_pad, stride, dilation, flip);
        self.append(|graph| graph.conv_fprop(x.0, w.0, conv))
    }

    /// The gradient of a convolution's x, which has this shape.
    #[pyo3(signature = (dy, w, shape, *, pad=Sizes::All(0), post_pad=None, stride=Sizes::All(1), dilation=Sizes::All(1), flip=false))]
    fn conv_dgrad(
        &mut self,
        dy: Tensor,
        w: Tensor,
        shape: Vec<u64>,
        pad: Sizes,
        post_pad: Option<Sizes>,
        stride: Sizes,
        dilation: Sizes,
        flip: bool,
    ) -> PyResult<Tensor> {
        self.append(|graph| {
            graph.conv_dgrad(
                dy.0,
                w.0,
                conv(shape.len(), pad, post_pad, stride, dilation, flip),
                &shape,
            )
        })
    }

    /// The gradient of a convolution's w, which has this shape.
    #[pyo3(signature = (x, dy, shape, *, pad=Sizes::All(0), post_pad=None, stride=Sizes::All(1), dilation=Sizes::All(1), flip=false))]
    fn conv_wgrad(
        &mut self,
        x: Tensor,
        dy: Tensor,
        shape: Vec<u64>,
        pad: Sizes,
        post_pad: Option<Sizes>,
        stride: Sizes,
        dilation: Sizes,
        flip: bool,
    ) -> PyResult<Tensor> {
        self.append(|graph| {
            graph.conv_wgrad(
                x.0,
                dy.0,
                conv(shape.len(), pad, post_pad, stride, dilation, flip),
                &shape,
            )
        })
    }

    /// Any operation on single elements, such as `pointwise("leaky_relu", x, slope=0.1)`. An unknown name lists them all.
    #[pyo3(signature = (mode, *operands, **parameters))]
    fn pointwise(
        &mut self,
        mode: &str,
        operands: Vec<Tensor>,
        parameters: Option<&Bound<PyDict>>,
    ) -> PyResult<Tensor> {
        let parameter = |(name, value): (Bound<PyAny>, Bound<PyAny>)| {
            let number = value
                .extract::<u8>()
                .map(Value::from)
                .or_else(|_| value.extract::<f64>().map(Value::from))?;
            PyResult::Ok((name.to_string(), number))
        };
        let parameters = parameters
            .map(|all| all.iter().map(parameter).collect::<PyResult<Map<_, _>>>())
            .transpose()?;
        let mode = named!(Pointwise, parameters.map_or(json!(mode), |all| json!({mode: all})))?;
        self.append(|graph| {
            graph.pointwise(mode, &Vec::from_iter(operands.iter().map(|operand| operand.0)))
        })
    }

    /// Each element's place along an axis, as i32.
    fn position(&mut self, tensor: Tensor, axis: u8) -> PyResult<Tensor> {
        self.append(|graph| graph.position(tensor.0, axis))
    }

    /// The product of (B, M, K) and (B, K, N). Strides tell which way an operand lies.
    fn matmul(&mut self, a: Tensor, b: Tensor) -> PyResult<Tensor> {
        self.append(|graph| graph.matmul(a.0, b.0))
    }

    /// Each expert's rows of (1, T, K), times its matrix in (E, K, N). `starts` is i32 of (E, 1, 1).
    fn grouped_matmul(
        &mut self,
        tokens: Tensor,
        weights: Tensor,
        starts: Tensor,
    ) -> PyResult<Tensor> {
        self.append(|graph| graph.grouped_matmul(tokens.0, weights.0, starts.0))
    }

    /// x times the scale of its block, which has so many rows and columns.
    fn dequantize(&mut self, x: Tensor, scales: Tensor, block: [u32; 2]) -> PyResult<Tensor> {
        self.append(|graph| graph.dequantize(x.0, scales.0, block))
    }

    /// Reduces x over each axis where `shape` has 1. `how` is "sum", "max", "min", "max_abs" or "mean", among others.
    fn reduce(&mut self, how: &str, x: Tensor, shape: Vec<u64>) -> PyResult<Tensor> {
        let how = named!(Reduction, how)?;
        self.append(|graph| graph.reduce(how, x.0, &shape))
    }

    /// For each channel, the sum of x and the sum of its squares.
    fn channel_sums(&mut self, x: Tensor) -> PyResult<[Tensor; 2]> {
        self.change(|graph| graph.channel_sums(x.0).map(Tensor))
    }

    /// The same memory in another shape.
    fn reshape(&mut self, x: Tensor, shape: Vec<u64>) -> PyResult<Tensor> {
        self.append(|graph| graph.reshape(x.0, &shape))
    }

    /// The same memory with two axes exchanged.
    fn transpose(&mut self, x: Tensor, first: usize, second: usize) -> PyResult<Tensor> {
        self.append(|graph| graph.transpose(x.0, [first, second]))
    }

    /// Ones with this probability, and else zeros. `seed` and `offset` hold one i64 each.
    fn bernoulli(
        &mut self,
        probability: f64,
        shape: Vec<u64>,
        seed: Tensor,
        offset: Tensor,
    ) -> PyResult<Tensor> {
        self.append(|graph| graph.bernoulli(probability, &shape, [seed.0, offset.0]))
    }

    /// A "layer", "rms" or "adaptive_layer" norm that saves nothing.
    #[pyo3(signature = (kind, x, scale, bias=None, *, eps=1e-5))]
    fn norm(
        &mut self,
        kind: &str,
        x: Tensor,
        scale: Tensor,
        bias: Option<Tensor>,
        eps: f32,
    ) -> PyResult<Tensor> {
        let (kind, inputs) = (
            named!(Norm, kind)?,
            NormInputs { x: x.0, scale: scale.0, bias: bias.map(|it| it.0), eps },
        );
        self.append(|graph| graph.norm(kind, inputs))
    }

    /// y, the mean and 1/√(variance + eps). The kind may also be "instance" or "batch", which can move a `running` mean and variance.
    #[pyo3(signature = (kind, x, scale, bias=None, *, eps=1e-5, running=None, momentum=0.1))]
    fn norm_training(
        &mut self,
        kind: &str,
        x: Tensor,
        scale: Tensor,
        bias: Option<Tensor>,
        eps: f32,
        running: Option<[Tensor; 2]>,
        momentum: f32,
    ) -> PyResult<Saved> {
        let (kind, inputs) = (
            named!(Norm, kind)?,
            NormInputs { x: x.0, scale: scale.0, bias: bias.map(|it| it.0), eps },
        );
        match running {
            Some(_) if kind != Norm::Batch => {
                Err(invalid("only a batch norm has running statistics"))
            }
            Some(running) => self.change(|graph| {
                saved(graph.batch_norm_running(inputs, running.map(|it| it.0), momentum))
            }),
            None => self.change(|graph| saved(graph.norm_training(kind, inputs))),
        }
    }

    /// The gradients of x, of the scale and of the bias. An RMS norm has no mean and no bias.
    fn norm_backward(
        &mut self,
        kind: &str,
        x: Tensor,
        scale: Tensor,
        dy: Tensor,
        mean: Option<Tensor>,
        inv_std: Tensor,
    ) -> PyResult<(Tensor, Tensor, Option<Tensor>)> {
        let (kind, statistics) =
            (named!(Norm, kind)?, Statistics { mean: mean.map(|it| it.0), inv_std: inv_std.0 });
        let all =
            self.change(|graph| graph.norm_backward(kind, [x.0, scale.0, dy.0], statistics))?;
        Ok((Tensor(all.dx), Tensor(all.dscale), all.dbias.map(Tensor)))
    }

    /// The "max" or "average" of each window.
    #[pyo3(signature = (kind, x, window, *, stride=None, pad=Sizes::All(0)))]
    fn pool(
        &mut self,
        kind: &str,
        x: Tensor,
        window: Sizes,
        stride: Option<Sizes>,
        pad: Sizes,
    ) -> PyResult<Tensor> {
        let pooling = pooling(self.dims(x)?.len(), kind, window, stride, pad)?;
        self.append(|graph| graph.pool(x.0, &pooling))
    }

    /// A max pool, and where in its window each maximum was.
    #[pyo3(signature = (x, window, *, stride=None, pad=Sizes::All(0)))]
    fn pool_with_indices(
        &mut self,
        x: Tensor,
        window: Sizes,
        stride: Option<Sizes>,
        pad: Sizes,
    ) -> PyResult<[Tensor; 2]> {
        let pooling = pooling(self.dims(x)?.len(), "max", window, stride, pad)?;
        self.change(|graph| graph.pool_with_indices(x.0, &pooling).map(Tensor))
    }

    /// The gradient of a pooling's x, which has this shape. A max pool needs its indices.
    #[pyo3(signature = (kind, dy, shape, window, *, indices=None, stride=None, pad=Sizes::All(0)))]
    fn pool_backward(
        &mut self,
        kind: &str,
        dy: Tensor,
        shape: Vec<u64>,
        window: Sizes,
        indices: Option<Tensor>,
        stride: Option<Sizes>,
        pad: Sizes,
    ) -> PyResult<Tensor> {
        let pooling = pooling(shape.len(), kind, window, stride, pad)?;
        self.append(|graph| graph.pool_backward(dy.0, indices.map(|it| it.0), &pooling, &shape))
    }
}
