//! Normalisation, forward and backward.

use cudnn_sys::{cudnnBackendNormFwdPhase_t as Phase, cudnnBackendNormMode_t as Mode};

use super::builder::GraphBuilder;
use super::node::{Inferred, Operation, Port};
use super::op::{Norm, Op};
use super::tensor::{Tensor, TensorInfo};
use crate::descriptor::{Descriptor, Named, attr, kind};
use crate::error::require;
use crate::{Cudnn, DataType, Result, Version};

/// What y = (x − mean) / √(variance + `eps`) · scale + bias reads.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct NormInputs {
    pub x: Tensor,
    pub scale: Tensor,
    /// Only an RMS norm may have none.
    pub bias: Option<Tensor>,
    pub eps: f32,
}

/// What a forward pass saves for the backward one, in f32.
#[derive(Debug, Clone, Copy)]
pub struct Statistics {
    /// An RMS norm has none.
    pub mean: Option<Tensor>,
    /// 1 / √(variance + eps).
    pub inv_std: Tensor,
}

/// The results of a norm's backward pass.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct NormGradients {
    pub dx: Tensor,
    pub dscale: Tensor,
    /// An RMS norm has none.
    pub dbias: Option<Tensor>,
}

impl Norm {
    fn raw(self) -> Named<Mode> {
        match self {
            Norm::Layer => Named(Mode::CUDNN_LAYER_NORM, "LAYER_NORM"),
            Norm::Rms => Named(Mode::CUDNN_RMS_NORM, "RMS_NORM"),
            Norm::AdaptiveLayer => Named(Mode::CUDNN_ADA_LAYER_NORM, "ADA_LAYER_NORM"),
            Norm::Batch => Named(Mode::CUDNN_BATCH_NORM, "BATCH_NORM"),
            Norm::Instance => Named(Mode::CUDNN_INSTANCE_NORM, "INSTANCE_NORM"),
        }
    }

    /// The sizes of its [`Statistics`], given those of x and of the scale.
    pub fn statistics_dims(self, x: &[u64], scale: &[u64]) -> Vec<u64> {
        let is_kept = |axis: usize| match self {
            Norm::Layer | Norm::Rms => scale.get(axis) == Some(&1),
            Norm::Batch => axis == 1,
            Norm::Instance | Norm::AdaptiveLayer => axis < 2,
        };
        x.iter().enumerate().map(|(axis, &size)| if is_kept(axis) { size } else { 1 }).collect()
    }
}

impl GraphBuilder {
    /// Normalises x, and saves nothing. Batch and instance norms have only [`Self::norm_training`].
    pub fn norm(&mut self, norm: Norm, inputs: NormInputs) -> Tensor {
        self.norm_forward(Forward { norm, saves: false, runs: false }, inputs, [None; 3])[0]
    }

    /// Normalises x, and also gives the statistics that it found.
    pub fn norm_training(&mut self, norm: Norm, inputs: NormInputs) -> (Tensor, Statistics) {
        let results =
            self.norm_forward(Forward { norm, saves: true, runs: false }, inputs, [None; 3]);
        (results[0], Statistics { inv_std: results[1], mean: results.get(2).copied() })
    }

    /// A batch norm that also moves a running mean and variance, in place, `momentum` of the way to
    /// the batch's. That variance is the unbiased one.
    pub fn batch_norm_running(
        &mut self,
        inputs: NormInputs,
        [mean, variance]: [Tensor; 2],
        momentum: f32,
    ) -> (Tensor, Statistics) {
        let momentum = self.constant_like(inputs.x, momentum.into(), DataType::F32);
        let forward = Forward { norm: Norm::Batch, saves: true, runs: true };
        let results = self.norm_forward(forward, inputs, [mean, variance, momentum].map(Some));
        self.update(mean, results[3]).update(variance, results[4]);
        (results[0], Statistics { inv_std: results[1], mean: Some(results[2]) })
    }

    /// The gradients, from dy and from what the forward pass read and saved.
    pub fn norm_backward(
        &mut self,
        norm: Norm,
        [x, scale, dy]: [Tensor; 3],
        Statistics { mean, inv_std }: Statistics,
    ) -> NormGradients {
        let results =
            self.add_all(Backward(norm), [Some(x), Some(scale), Some(dy), Some(inv_std), mean]);
        NormGradients { dx: results[0], dscale: results[1], dbias: results.get(2).copied() }
    }

    fn norm_forward(
        &mut self,
        forward: Forward,
        inputs: NormInputs,
        running: [Option<Tensor>; 3],
    ) -> Vec<Tensor> {
        let NormInputs { x, scale, bias, eps } = inputs;
        let eps = self.constant_like(x, eps.into(), DataType::F32);
        self.add_all(forward, [Some(x), Some(scale), Some(eps), bias].into_iter().chain(running))
    }
}

fn require_mode(cudnn: Cudnn, norm: Norm) -> Result<()> {
    cudnn
        .require_version(Version(if norm == Norm::AdaptiveLayer { 90900 } else { 0 }), norm.raw().1)
}

fn require_broadcast(inputs: &[&TensorInfo]) -> Result<()> {
    let (x, scale) = (inputs[0].spec.dims(), inputs[1].spec.dims());
    let axes_fit = x.iter().zip(scale).all(|(x, scale)| x == scale || *scale == 1);
    require!(x.len() == scale.len() && axes_fit, "{scale:?} does not broadcast to {x:?}");
    Ok(())
}

#[derive(Debug)]
struct Forward {
    norm: Norm,
    saves: bool,
    runs: bool,
}

impl Operation for Forward {
    fn described(&self) -> Option<Op> {
        Some(Op::Norm(self.norm))
    }

    fn tag(&self) -> &'static str {
        "NormFwd"
    }

    fn settings(&self) -> String {
        self.norm.raw().1.into()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_NORM_FWD_XDESC),
            attr!(OPERATION_NORM_FWD_SCALE_DESC),
            attr!(OPERATION_NORM_FWD_EPSILON_DESC),
            attr!(OPERATION_NORM_FWD_BIAS_DESC),
            attr!(OPERATION_NORM_FWD_INPUT_RUNNING_MEAN_DESC),
            attr!(OPERATION_NORM_FWD_INPUT_RUNNING_VAR_DESC),
            attr!(OPERATION_NORM_FWD_EXP_AVG_FACTOR_DESC),
        ];
        let written = [
            (true, attr!(OPERATION_NORM_FWD_YDESC)),
            (self.saves, attr!(OPERATION_NORM_FWD_INV_VARIANCE_DESC)),
            (self.saves && self.norm != Norm::Rms, attr!(OPERATION_NORM_FWD_MEAN_DESC)),
            (self.runs, attr!(OPERATION_NORM_FWD_OUTPUT_RUNNING_MEAN_DESC)),
            (self.runs, attr!(OPERATION_NORM_FWD_OUTPUT_RUNNING_VAR_DESC)),
        ];
        (read, written.into_iter().filter_map(|(is_used, port)| is_used.then_some(port)).collect())
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        require_broadcast(inputs)?;
        let x = inputs[0].spec.dims();
        let dims = self.norm.statistics_dims(x, inputs[1].spec.dims());
        let saved = self.ports().1.into_iter().skip(1);
        let saved = saved.map(|_| Inferred::from(&inputs[..1], &dims).typed(DataType::F32));
        Ok([Inferred::from(&inputs[..1], x)].into_iter().chain(saved).collect())
    }

    fn lower(&self, cudnn: Cudnn, _: DataType) -> Result<Descriptor> {
        require_mode(cudnn, self.norm)?;
        let phase = match self.saves {
            true => Named(Phase::CUDNN_NORM_FWD_TRAINING, "TRAINING"),
            false => Named(Phase::CUDNN_NORM_FWD_INFERENCE, "INFERENCE"),
        };
        Descriptor::new(cudnn, kind!(OPERATION_NORM_FORWARD), self.norm.raw().1)?
            .set_named(attr!(OPERATION_NORM_FWD_MODE), self.norm.raw())?
            .set_named(attr!(OPERATION_NORM_FWD_PHASE), phase)
    }
}

#[derive(Debug)]
struct Backward(Norm);

impl Operation for Backward {
    fn described(&self) -> Option<Op> {
        Some(Op::NormBackward(self.0))
    }

    fn tag(&self) -> &'static str {
        "NormBwd"
    }

    fn settings(&self) -> String {
        self.0.raw().1.into()
    }

    fn ports(&self) -> (Vec<Port>, Vec<Port>) {
        let read = vec![
            attr!(OPERATION_NORM_BWD_XDESC),
            attr!(OPERATION_NORM_BWD_SCALE_DESC),
            attr!(OPERATION_NORM_BWD_DYDESC),
            attr!(OPERATION_NORM_BWD_INV_VARIANCE_DESC),
            attr!(OPERATION_NORM_BWD_MEAN_DESC),
        ];
        let mut written =
            vec![attr!(OPERATION_NORM_BWD_DXDESC), attr!(OPERATION_NORM_BWD_DSCALE_DESC)];
        written.extend((self.0 != Norm::Rms).then_some(attr!(OPERATION_NORM_BWD_DBIAS_DESC)));
        (read, written)
    }

    fn infer(&self, inputs: &[&TensorInfo]) -> Result<Vec<Inferred>> {
        require_broadcast(inputs)?;
        let like = |at: usize| Inferred::from(&inputs[at..=at], inputs[at].spec.dims());
        Ok((0..self.ports().1.len()).map(|result| like(result.min(1))).collect())
    }

    fn lower(&self, cudnn: Cudnn, _: DataType) -> Result<Descriptor> {
        require_mode(cudnn, self.0)?;
        Descriptor::new(cudnn, kind!(OPERATION_NORM_BACKWARD), self.0.raw().1)?
            .set_named(attr!(OPERATION_NORM_BWD_MODE), self.0.raw())
    }
}
