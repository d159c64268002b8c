//! The flags that lessons and tools share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Parser};
use cudnn::errata::Errata;
use cudnn::{NumericalNote, PlanFilter};

use super::device::{Device, search};
use crate::host::data::Fill;
use crate::host::dims::Layout;
use crate::host::dtype::DType;
use crate::host::problem::{Mode, Op, Problem};
use crate::{Invalid, require};

/// Flags that every lesson takes.
#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None, next_help_heading = "Running")]
pub struct Flags {
    /// auto, a GPU's index, host, or a profile to plan for: h100, h200, a100, rtx4090, t4 or a file
    #[arg(long, default_value = "auto", allow_negative_numbers = true)]
    pub device: Device,
    /// cuDNN's library folder or its parent [default: CUDNN_PATH, then a search]
    #[arg(long, value_name = "DIR")]
    pub cudnn: Option<PathBuf>,
    /// The same seed gives the same inputs everywhere
    #[arg(long, default_value_t = 1, value_name = "N", allow_negative_numbers = true)]
    pub seed: u64,
    /// normal, or integers, which makes most checks exact
    #[arg(long, default_value = "normal")]
    pub fill: Fill,
    /// Write the inputs and the result as NumPy files
    #[arg(long, value_name = "DIR")]
    pub dump: Option<PathBuf>,
    /// Read the inputs from NumPy files
    #[arg(long, value_name = "DIR")]
    pub load: Option<PathBuf>,
    /// Print one JSON object on stdout, and everything else on stderr
    #[arg(long)]
    pub json: bool,
    /// Show every plan, not only the best few
    #[arg(long)]
    pub all: bool,
    /// Print each cuDNN backend call on stderr
    #[arg(long)]
    pub trace: bool,

    /// Leave out plans whose result may differ from run to run
    #[arg(long, help_heading = "Plan filters")]
    pub deterministic: bool,
    /// Leave out plans that round f32 inputs to TF32
    #[arg(long, help_heading = "Plan filters")]
    pub no_tf32: bool,
    /// Compile a plan only where cuDNN offers no other, and never for a comparison
    #[arg(long, help_heading = "Plan filters")]
    pub avoid_compiling: bool,
    /// Leave out plans that need more workspace, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true, help_heading = "Plan filters")]
    pub max_workspace: Option<u64>,
    /// Leave out the plans that this file blocks [default: CUDNN_ERRATA_JSON_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Plan filters")]
    pub errata: Option<PathBuf>,
}

fn size(text: &str) -> Result<u64, &'static str> {
    text.trim()
        .parse()
        .map(|ByteSize(bytes)| bytes)
        .map_err(|_| "expected a size such as 0, 4096, 256MiB or 1GB")
}

/// A length of time: seconds, or a number with units.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.filter(|time| time.as_secs() <= 30 * 86_400)
        .ok_or("expected a time of up to 30 days, such as 3, 90s or 10m")
}

/// Like [`duration`], and not zero.
pub fn time_limit(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|time| !time.is_zero()).ok_or("nothing can run in no time")
}

impl Flags {
    pub fn errata_file(&self) -> Option<PathBuf> {
        self.errata
            .clone()
            .or_else(|| search::variable("CUDNN_ERRATA_JSON_FILE").map(PathBuf::from))
    }

    /// The filter that the flags ask for. This reads the errata.
    pub fn filter(&self) -> Result<PlanFilter> {
        let mut filter = PlanFilter::new();
        if self.deterministic {
            filter = filter.without(NumericalNote::NONDETERMINISTIC);
        }
        if self.no_tf32 {
            filter = filter.without_tf32();
        }
        if self.avoid_compiling {
            filter = filter.avoid_compiling();
        }
        if let Some(bytes) = self.max_workspace {
            filter = filter.max_workspace(bytes);
        }
        if let Some(file) = self.errata_file() {
            filter = filter.with_errata(Errata::load(&file)?);
        }
        Ok(filter)
    }
}

/// Whole numbers separated by commas or `x`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sizes(pub Vec<u64>);

impl std::str::FromStr for Sizes {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let size = |part: &str| {
            part.trim().parse().map_err(|_| {
                Invalid(format!("{part:?} is not a size; expected whole numbers like 8,32,28,28"))
            })
        };
        text.split([',', 'x', 'X', '×']).map(size).collect::<Result<_, _>>().map(Sizes)
    }
}

/// Flags that describe a convolution, apart from `--op`.
#[derive(Debug, Clone, Default, Args)]
#[command(about = None, long_about = None, next_help_heading = "The convolution")]
pub struct ShapeFlags {
    /// N, C and one to three spatial sizes, such as 8,32,28,28
    #[arg(long, value_name = "SIZES", allow_hyphen_values = true)]
    pub input: Option<Sizes>,
    /// K, C per group and the spatial sizes, such as 64,32,3,3
    #[arg(long, value_name = "SIZES", allow_hyphen_values = true)]
    pub filter: Option<Sizes>,
    /// Padding: one value, or one for each spatial axis [default with --input: 0]
    #[arg(long, value_name = "SIZES", allow_hyphen_values = true)]
    pub pad: Option<Sizes>,
    /// Padding at the end of each axis [default: --pad]
    #[arg(long, value_name = "SIZES", allow_hyphen_values = true)]
    pub post_pad: Option<Sizes>,
    /// The step between outputs [default with --input: 1]
    #[arg(long, value_name = "SIZES", allow_hyphen_values = true)]
    pub stride: Option<Sizes>,
    /// The step between filter taps [default with --input: 1]
    #[arg(long, value_name = "SIZES", allow_hyphen_values = true)]
    pub dilation: Option<Sizes>,
    /// correlation, or convolution, which flips the filter
    #[arg(long)]
    pub mode: Option<Mode>,
    /// f64, f32, f16, bf16, f8 or i8
    #[arg(long)]
    pub dtype: Option<DType>,
    /// nchw, nhwc, nchw4 or nchw32
    #[arg(long)]
    pub layout: Option<Layout>,
}

impl ShapeFlags {
    /// `base` with these flags applied. A new shape does not inherit the old one's geometry.
    pub fn apply(&self, base: &Problem) -> Result<Problem, Invalid> {
        let ShapeFlags { input, filter, pad, post_pad, stride, dilation, mode, dtype, layout } =
            self.clone();
        require!(
            input.is_some() == filter.is_some(),
            "--input and --filter come together: give both or neither"
        );
        let mut problem = match input.zip(filter) {
            Some((input, filter)) => {
                Problem { op: base.op, alpha: base.alpha, ..Problem::new(&input.0, &filter.0) }
            }
            None => base.clone(),
        };
        problem.mode = mode.unwrap_or(base.mode);
        problem.dtype = dtype.unwrap_or(base.dtype);
        problem.layout = layout.unwrap_or(base.layout);
        for (flag, value) in [
            (post_pad.or(pad.clone()), &mut problem.post_pad),
            (pad, &mut problem.pad),
            (stride, &mut problem.stride),
            (dilation, &mut problem.dilation),
        ] {
            if let Some(Sizes(given)) = flag {
                *value = given;
            }
        }
        problem.checked()
    }
}

#[derive(Debug, Clone, Parser)]
#[command(about = None, long_about = None)]
pub struct ProblemFlags {
    #[command(flatten)]
    pub shape: ShapeFlags,
    /// fprop, dgrad or wgrad
    #[arg(long)]
    pub op: Option<Op>,
}

impl ProblemFlags {
    pub fn apply(&self, base: &Problem) -> Result<Problem, Invalid> {
        self.shape.apply(&Problem { op: self.op.unwrap_or(base.op), ..base.clone() })
    }
}

/// Reads what `Display` writes. What is left out is an f16 channels-last fprop.
impl std::str::FromStr for Problem {
    type Err = Invalid;

    fn from_str(flags: &str) -> Result<Self, Invalid> {
        let flags =
            ProblemFlags::try_parse_from(["preset"].into_iter().chain(flags.split_whitespace()))
                .map_err(|error| Invalid(error.to_string()))?;
        flags.apply(&Problem::new(&[], &[]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn over_preset(flags: &str) -> Result<String, Invalid> {
        let preset =
            "--input 1,4,9,9 --filter 4,4,3,3 --pad 1 --post-pad 0 --stride 2 --mode convolution"
                .parse()?;
        ProblemFlags::parse_from(format!("test {flags}").split_whitespace())
            .apply(&preset)
            .map(|problem| problem.to_string())
    }

    #[test]
    fn flags_override_a_preset() {
        insta::assert_snapshot!(over_preset("--pad 2,1 --dtype BF16").unwrap(), @"--op fprop --input 1,4,9,9 --filter 4,4,3,3 --pad 2,1 --stride 2 --mode convolution --dtype bf16 --layout nhwc");
        insta::assert_snapshot!(over_preset("--input 2x6x9 --filter 4X3X2").unwrap(), @"--op fprop --input 2,6,9 --filter 4,3,2 --mode convolution --dtype f16 --layout nhwc");
    }

    #[test]
    fn bad_problems_name_the_value() {
        for (flags, complaint) in [
            ("--input 1,4,9,9", "come together"),
            ("--input 1,0,9 --filter 4,4,3", "--input 1,0,9: each value must be from 1"),
            ("--input 1,6,9 --filter 4,4,3", "has 6 channels"),
            ("--input 1,6,9 --filter 4,2,3", "the 3 groups"),
            ("--input 1,4,9 --filter 4,4,3,3", "needs 3 sizes"),
            ("--dilation 5", "spans 11 on spatial axis 0, larger than the padded image's 10"),
            ("--stride 1,1,1", "--stride 1,1,1 needs one value"),
            ("--stride 0", "--stride 0"),
            ("--input 2000000000,2000000000,2000000000 --filter 1,2000000000,1", "overflow"),
            ("--layout nchw4", "needs --dtype i8"),
        ] {
            let error = over_preset(flags).unwrap_err().0;
            assert!(error.contains(complaint), "{flags}: {error}");
        }
    }
}
