//! The flags of both causal workloads, and what else makes them a family.

use std::sync::Arc;

use clap::Args;
use cudnn::Build;
use cudnn::causal::FIRST_VERSION;
use itertools::iproduct;

use super::back_to_back::BackToBack;
use super::conv1d::Causal;
use super::provider::missing_headers;
use super::sequence::{FAMILY, Sequence};
use super::streamed::Streamed;
use crate::device::finding::{Finding, Severity};
use crate::numbers::activation::Activation;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::dice::Dice;
use crate::ops::family::{self, Family};
use crate::ops::workload::Workload;
use crate::{Invalid, require};

const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::Bf16];

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None, next_help_heading = "The problem")]
pub struct SequenceFlags {
    /// B
    #[arg(long, default_value_t = 2, allow_negative_numbers = true)]
    pub batch: u64,
    /// D, the channels
    #[arg(long, default_value_t = 256, allow_negative_numbers = true)]
    pub dim: u64,
    /// L
    #[arg(long, default_value_t = 1024, allow_negative_numbers = true)]
    pub seq_len: u64,
    /// f32, f16 or bf16
    #[arg(long, default_value = "f16")]
    pub dtype: DType,
}

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
#[group(id = "widths", args = ["width", "layout", "activation"])]
pub struct CausalFlags {
    #[command(flatten)]
    sequence: SequenceFlags,
    /// K, from 1 to 256
    #[arg(long, default_value_t = 4, allow_negative_numbers = true)]
    width: u64,
    /// ncw (time last) or nwh (channels last)
    #[arg(long, default_value = "ncw")]
    layout: Layout,
    /// identity or silu
    #[arg(long, default_value = "silu")]
    activation: Activation,
}

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
#[group(id = "widths", args = ["proj_width", "mixer_width"])]
pub struct BackToBackFlags {
    #[command(flatten)]
    sequence: SequenceFlags,
    /// Kp, from 1 to 32
    #[arg(long, default_value_t = 3, allow_negative_numbers = true)]
    proj_width: u64,
    /// Km, from 1 to 256
    #[arg(long, default_value_t = 7, allow_negative_numbers = true)]
    mixer_width: u64,
}

impl SequenceFlags {
    fn checked(self) -> Result<Sequence, Invalid> {
        let SequenceFlags { batch, dim, seq_len, dtype } = self;
        require!(TYPES.contains(&dtype), "--dtype {dtype}: the types are f32, f16 and bf16");
        Ok(Sequence { batch, dim, seq_len, dtype })
    }
}

impl Family for Causal {
    const NAME: &str = FAMILY;

    type Flags = CausalFlags;

    fn from_flags(flags: CausalFlags, _: Option<&Causal>) -> Result<Causal, Invalid> {
        let CausalFlags { sequence, width, layout, activation } = flags;
        Causal { sequence: sequence.checked()?, width, layout, activation }.checked()
    }

    /// The same convolution in the other layout, and in the types that every GPU has.
    fn neighbours(&self) -> Vec<Causal> {
        let formats = iproduct!(
            [self.sequence.dtype, DType::F16, DType::F32],
            [self.layout, Layout::Nchw, Layout::Nhwc]
        );
        let all = formats.map(|(dtype, layout)| Causal {
            sequence: Sequence { dtype, ..self.sequence },
            layout,
            ..*self
        });
        all.filter(|other| other != self).collect()
    }

    fn random(dice: &mut Dice) -> String {
        format!(
            "--batch {} --dim {} --seq-len {} --width {} --dtype {} --layout {} --activation {}",
            dice.size(5),
            dice.aligned(72),
            dice.size(300),
            dice.pick(&[1, 2, 3, 4, 4, 7, 8, 33]),
            dice.pick(&TYPES),
            dice.pick(&["ncw", "nwh"]),
            dice.pick(&["identity", "silu"])
        )
    }

    fn examples() -> Vec<Arc<dyn Workload>> {
        let mut examples: Vec<Arc<dyn Workload>> = Vec::new();
        for dtype in TYPES {
            let sequence = Sequence { batch: 2, dim: 16, seq_len: 700, dtype };
            for (width, activation) in [(4, Activation::Swish), (40, Activation::Identity)] {
                examples.push(Arc::new(Causal {
                    sequence,
                    width,
                    layout: Layout::Nchw,
                    activation,
                }));
            }
            examples.push(Arc::new(BackToBack { sequence, proj_width: 3, mixer_width: 7 }));
        }
        let streams = iproduct!(TYPES, ["--steps 3", "--steps 0 --op backward"]);
        let streams =
            streams.map(|(dtype, more)| format!("--lengths 40,40 --dim 16 --dtype {dtype} {more}"));
        [examples, family::parsed::<Streamed>(streams)].concat()
    }

    fn findings(build @ Build { version, .. }: Build) -> Vec<Finding> {
        if version >= FIRST_VERSION {
            return missing_headers(build).into_iter().collect();
        }
        let message =
            format!("cuDNN {version} has no causal conv1d calls, which came with {FIRST_VERSION}");
        let fix = "None is needed: run_causal_conv1d uses graphs instead. For the calls, install cuDNN 9.24 or newer.";
        vec![Finding::error("feature_too_new", message, fix).with_severity(Severity::Note)]
    }
}

impl Family for BackToBack {
    const NAME: &str = FAMILY;

    type Flags = BackToBackFlags;

    fn from_flags(flags: BackToBackFlags, _: Option<&BackToBack>) -> Result<BackToBack, Invalid> {
        let BackToBackFlags { sequence, proj_width, mixer_width } = flags;
        BackToBack { sequence: sequence.checked()?, proj_width, mixer_width }.checked()
    }
}
