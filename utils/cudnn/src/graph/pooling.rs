//! Max and average pooling, which cuDNN calls resampling.

use cudnn_sys::{cudnnPaddingMode_t as Padding, cudnnResampleMode_t as Mode};

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, PROPAGATE_NAN, Port};
use super::op::{Op, Pool, Pooling};
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, Named, attr, kind, signed};
use crate::error::require;
use crate::{Cudnn, DataType, Result};

impl Pooling {
    /// An index is one signed byte, so a window with indices has at most this many elements.
    pub const MOST_INDEXED: u64 = 128;

    /// Whether a byte can tell the places in its window apart.
    pub fn can_be_indexed(&self) -> bool {
        self.window.iter().copied().fold(1, u64::saturating_mul) <= Self::MOST_INDEXED
    }

    /// The sizes of y, given those of x.
    pub fn output_dims(&self, x: &[u64]) -> Result<Vec<u64>> {
        let Pooling { window, stride, pad, .. } = self;
        let axes = x.get(2..).unwrap_or_default();
        let has_all = [window, stride, pad].iter().all(|list| list.len() == axes.len());
        require!(has_all && !axes.is_empty(), "{self:?} does not have the spatial axes of {x:?}");
        require!(!stride.contains(&0), "a stride of {stride:?} never moves the window");
        let size = |axis: usize| {
            let padded = pad[axis].checked_mul(2)?.checked_add(axes[axis])?;
            let steps = padded.checked_sub(window[axis])?.checked_div(stride[axis])?;
            (pad[axis] < window[axis]).then_some(steps + 1)
        };
        let sizes: Option<Vec<u64>> = (0..axes.len()).map(size).collect();
        require!(
            sizes.is_some(),
            "a window of {window:?}, a stride of {stride:?} and a pad of {pad:?} do not fit {x:?}: a window lies within the padded image, and is larger than the pad"
        );
        Ok([&x[..2], &sizes.unwrap_or_default()].concat())
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<std::sync::Arc<Descriptor>> {
        let (mode, padding) = match self.pool {
            Pool::Max => (
                Named(Mode::CUDNN_RESAMPLE_MAXPOOL, "MAXPOOL"),
                Named(Padding::CUDNN_NEG_INF_PAD, "NEG_INF_PAD"),
            ),
            Pool::Average => (
                Named(Mode::CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING, "AVGPOOL_INCLUDE_PADDING"),
                Named(Padding::CUDNN_ZERO_PAD, "ZERO_PAD"),
            ),
        };
        Descriptor::new(cudnn, kind!(RESAMPLE), mode.1)?
            .set_named(attr!(RESAMPLE_MODE), mode)?
            .set_named(attr!(RESAMPLE_PADDING_MODE), padding)?
            .set_named(attr!(RESAMPLE_NAN_PROPAGATION), PROPAGATE_NAN)?
            .set_named(attr!(RESAMPLE_COMP_TYPE), math.raw())?
            .set(attr!(RESAMPLE_SPATIAL_DIMS), &[self.window.len() as i64])?
            .set(attr!(RESAMPLE_WINDOW_DIMS), &signed(&self.window))?
            .set(attr!(RESAMPLE_STRIDES), &signed(&self.stride))?
            .set(attr!(RESAMPLE_PRE_PADDINGS), &signed(&self.pad))?
            .set(attr!(RESAMPLE_POST_PADDINGS), &signed(&self.pad))?
            .finalize()
    }
}

impl GraphBuilder {
    /// Pools x.
    pub fn pool(&mut self, x: Tensor, pooling: &Pooling) -> Tensor {
        self.add::<1>(Forward { pooling: pooling.clone(), has_indices: false }, [x])[0]
    }

    /// Max pooling that also gives, in int8, where in its window each maximum was.
    pub fn pool_with_indices(&mut self, x: Tensor, pooling: &Pooling) -> [Tensor; 2] {
        self.add(Forward { pooling: pooling.clone(), has_indices: true }, [x])
    }

    /// The gradient of an x of these sizes. Max pooling needs the forward pass's indices.
    pub fn pool_backward(
        &mut self,
        dy: Tensor,
        indices: Option<Tensor>,
        pooling: &Pooling,
        x_dims: &[u64],
    ) -> Tensor {
        self.add::<1>(
            Backward { pooling: pooling.clone(), x_dims: x_dims.to_vec() },
            [Some(dy), indices],
        )[0]
    }
}

#[derive(Debug)]
struct Forward {
    pooling: Pooling,
    has_indices: bool,
}

impl Operation for Forward {
    fn described(&self) -> Option<Op> {
        Some(Op::Pool(self.pooling.clone()))
    }

    fn tag(&self) -> &'static str {
        "ResampleFwd"
    }

    fn settings(&self) -> String {
        format!("{:?}", self.pooling)
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let mut written = vec![attr!(OPERATION_RESAMPLE_FWD_YDESC)];
        written.extend(self.has_indices.then_some(attr!(OPERATION_RESAMPLE_FWD_IDXDESC)));
        (vec![attr!(OPERATION_RESAMPLE_FWD_XDESC)], written)
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        require!(
            !self.has_indices || self.pooling.can_be_indexed(),
            "a window of {:?} has more places than a one-byte index can name",
            self.pooling.window
        );
        require!(
            !self.has_indices || self.pooling.pool == Pool::Max,
            "only a maximum has an index"
        );
        let dims = self.pooling.output_dims(inputs[0].spec.dims())?;
        let indices = self.has_indices.then(|| Inferred::from(inputs, &dims).typed(DataType::I8));
        Ok([Inferred::from(inputs, &dims)].into_iter().chain(indices).collect())
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        Descriptor::new(cudnn, kind!(OPERATION_RESAMPLE_FWD), "")?
            .link(attr!(OPERATION_RESAMPLE_FWD_DESC), &[&self.pooling.lower(cudnn, math)?])
    }
}

#[derive(Debug)]
struct Backward {
    pooling: Pooling,
    x_dims: Vec<u64>,
}

impl Operation for Backward {
    fn described(&self) -> Option<Op> {
        Some(Op::PoolBackward(self.pooling.clone()))
    }

    fn tag(&self) -> &'static str {
        "ResampleBwd"
    }

    fn settings(&self) -> String {
        format!("{:?}", self.pooling)
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read =
            vec![attr!(OPERATION_RESAMPLE_BWD_DYDESC), attr!(OPERATION_RESAMPLE_BWD_IDXDESC)];
        (read, vec![attr!(OPERATION_RESAMPLE_BWD_DXDESC)])
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        let (y, dy) = (self.pooling.output_dims(&self.x_dims)?, inputs[0].spec.dims());
        require!(y == dy, "dy is {dy:?}, and must be {y:?}");
        let is_max = self.pooling.pool == Pool::Max;
        require!(is_max == (inputs.len() == 2), "a maximum needs its indices, and a mean has none");
        Ok(vec![Inferred::from(&inputs[..1], &self.x_dims)])
    }

    fn lower(&self, cudnn: Cudnn, math: DataType) -> Result<Descriptor> {
        Descriptor::new(cudnn, kind!(OPERATION_RESAMPLE_BWD), "")?
            .link(attr!(OPERATION_RESAMPLE_BWD_DESC), &[&self.pooling.lower(cudnn, math)?])
    }
}
