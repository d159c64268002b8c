//! The flags of both causal problems, and what else makes them a family.

use clap::Args;
use itertools::iproduct;

use super::back_to_back::BackToBack;
use super::conv1d::Causal;
use super::sequence::{FAMILY, Sequence};
use crate::numbers::activation::Activation;
use crate::numbers::dims::Layout;
use crate::numbers::dtype::DType;
use crate::ops::family::Family;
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
    /// K, from 1 to 256, or a larger power of two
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
}

impl Family for BackToBack {
    const NAME: &str = FAMILY;

    type Flags = BackToBackFlags;

    fn from_flags(flags: BackToBackFlags, _: Option<&BackToBack>) -> Result<BackToBack, Invalid> {
        let BackToBackFlags { sequence, proj_width, mixer_width } = flags;
        BackToBack { sequence: sequence.checked()?, proj_width, mixer_width }.checked()
    }
}
