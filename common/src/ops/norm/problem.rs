//! A norm: its flags, and the shapes of its tensors.

use clap::Args;
use cudnn::TensorSpec;
use serde::Serialize;

use crate::numbers::dims::{Layout, Sizes, element_count};
use crate::numbers::dtype::DType;
use crate::ops::family::{Pass, require_float};
use crate::{Invalid, require};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Layer,
    Rms,
    Batch,
    Instance,
    Adaptive,
}

crate::spelled!(Kind { Layer: "layer", Rms: "rms", Batch: "batch", Instance: "instance", Adaptive: "adaptive" "adaln" });

/// y = (x − mean) / √(variance + eps) · scale + bias, and the gradients for a given dy.
#[derive(Debug, Clone, PartialEq, Serialize, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct Normalisation {
    /// layer or rms, along the last axis; batch or instance, for each channel of N,C,…; adaptive, a layer norm of B,S,E with a scale and bias for each sequence
    #[arg(long, default_value = "layer")]
    pub kind: Kind,
    /// The sizes of x [default: 512,1024 for layer and rms, and else 8,64,28,28]
    #[arg(long, value_name = "SIZES")]
    pub input: Option<Sizes>,
    /// What is added to the variance
    #[arg(long, default_value_t = 1e-5, allow_negative_numbers = true)]
    pub eps: f32,
    /// f32, f16 or bf16. Statistics are f32, and so are the scale and bias of batch and instance norm
    #[arg(long, default_value = "f16")]
    pub dtype: DType,
    /// nchw or nhwc, for batch and instance norm [default: nhwc for batch]
    #[arg(long)]
    pub layout: Option<Layout>,
    /// forward, or backward, which runs both passes
    #[arg(long, default_value = "backward")]
    pub op: Pass,
    /// Run only a forward pass that saves nothing. A batch norm uses its running statistics
    #[arg(long)]
    pub inference: bool,
}

impl Normalisation {
    /// How far a batch norm's running statistics move towards each batch's.
    pub const MOMENTUM: f32 = 0.1;

    /// Tests it, and fills in the defaults.
    pub(super) fn checked(mut self) -> Result<Self, Invalid> {
        let usual = if self.kind == Kind::Adaptive {
            vec![4, 128, 1024]
        } else if self.is_along_rows() {
            vec![512, 1024]
        } else {
            vec![8, 64, 28, 28]
        };
        let least_rank =
            if self.is_along_rows() { 1 } else { 2 + usize::from(self.kind == Kind::Instance) };
        let (kind, input) = (self.kind, self.input.get_or_insert(Sizes(usual)));
        require!(
            (least_rank..=5).contains(&input.0.len()),
            "--input {input}: a {kind} norm takes {least_rank} to 5 sizes"
        );
        require!(
            kind != Kind::Adaptive || input.0.len() == 3,
            "--input {input}: an adaptive norm takes 3 sizes"
        );
        let count = element_count(&input.0).filter(|count| (1..1 << 40).contains(count));
        require!(
            count.is_some(),
            "--input {input}: each size is at least 1, and all together under 2⁴⁰"
        );
        require!(
            self.eps.is_normal() && self.eps > 0.0,
            "--eps {} must be above 0, and finite",
            self.eps
        );
        require_float(self.dtype, self.layout())?;
        let (input, sharing) =
            (Sizes(self.dims().into()), self.x().elements() / self.statistics().elements());
        require!(
            sharing > 1 || self.inference,
            "--input {input}: one element alone has no variance"
        );
        self.op = if self.inference { Pass::Forward } else { self.op };
        self.layout = Some(if self.is_along_rows() { Layout::Nchw } else { self.layout() });
        Ok(self)
    }

    /// With channels last, an instance norm's first choice has the defect instance-norm-dscale.
    fn layout(&self) -> Layout {
        self.layout.unwrap_or(if self.kind == Kind::Batch { Layout::Nhwc } else { Layout::Nchw })
    }

    pub(super) fn is_along_rows(&self) -> bool {
        matches!(self.kind, Kind::Layer | Kind::Rms | Kind::Adaptive)
    }

    pub(super) fn dims(&self) -> &[u64] {
        self.input.as_ref().map_or(&[], |sizes| &sizes.0)
    }

    /// x as images, channels and pixels. Along rows, each row is an image of one pixel.
    pub(super) fn folded(&self) -> [u64; 3] {
        let (dims, product) = (self.dims(), |dims: &[u64]| dims.iter().product());
        let channels = if self.is_along_rows() { dims.len() - 1 } else { 1 };
        [product(&dims[..channels]), dims[channels], product(&dims[channels + 1..])]
    }

    pub fn norm(&self) -> cudnn::Norm {
        match self.kind {
            Kind::Layer => cudnn::Norm::Layer,
            Kind::Rms => cudnn::Norm::Rms,
            Kind::Adaptive => cudnn::Norm::AdaptiveLayer,
            Kind::Batch => cudnn::Norm::Batch,
            Kind::Instance => cudnn::Norm::Instance,
        }
    }

    pub(super) fn x(&self) -> TensorSpec {
        self.layout().spec(self.dtype, self.dims())
    }

    pub(super) fn channels(&self) -> TensorSpec {
        // cuDNN's fast kernels for rows take no scale that is wider than x.
        let dtype = if self.is_along_rows() { self.dtype } else { DType::F32 };
        match (self.kind, self.dims()) {
            (Kind::Adaptive, &[sequences, _, width]) => {
                self.layout().spec(dtype, &[sequences, 1, width])
            }
            _ => self.layout().spec(dtype, &self.folded()[1..2]),
        }
    }

    pub(super) fn statistics(&self) -> TensorSpec {
        let [images, channels, _] = self.folded();
        let dims = self.norm().statistics_dims(&[images, channels], &[1, channels]);
        let count = if self.is_along_rows() { images } else { dims.iter().product() };
        self.layout().spec(DType::F32, &[count])
    }

    /// How cuDNN is told of x, of a value for each channel, and of the statistics: with four axes,
    /// or for an adaptive norm with its own three.
    pub fn specs(&self) -> [TensorSpec; 3] {
        if let (Kind::Adaptive, &[sequences, tokens, _]) = (self.kind, self.dims()) {
            return [
                self.x(),
                self.channels(),
                Layout::Nchw.spec(DType::F32, &[sequences, tokens, 1]),
            ];
        }
        let [images, channels, pixels] = self.folded();
        let (x, scale) = ([images, channels, pixels, 1], [1, channels, 1, 1]);
        let saved = self.norm().statistics_dims(&x, &scale);
        let layout = self.layout().spec(self.dtype, &x).layout();
        let like = |other: TensorSpec, dims: &[u64]| TensorSpec::new(other.dtype(), dims, layout);
        [like(self.x(), &x), like(self.channels(), &scale), like(self.statistics(), &saved)]
    }
}
