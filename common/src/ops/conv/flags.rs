//! The flags that describe a convolution.

use clap::Args;

use super::problem::{Mode, Op, Problem};
use crate::numbers::dims::{Layout, Sizes};
use crate::numbers::dtype::DType;
use crate::{Invalid, require};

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

#[derive(Debug, Clone, Args)]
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

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;
    use crate::ops::family::Family;

    fn over_preset(flags: &str) -> Result<String, Invalid> {
        let preset =
            "--input 1,4,9,9 --filter 4,4,3,3 --pad 1 --post-pad 0 --stride 2 --mode convolution";
        let command = ProblemFlags::augment_args(Command::new("test"));
        let matches = command.get_matches_from(format!("test {flags}").split_whitespace());
        let flags = ProblemFlags::from_arg_matches(&matches).unwrap();
        flags.apply(&Problem::parse(preset)?).map(|problem| problem.to_string())
    }

    #[test]
    fn flags_override_a_preset() {
        assert_eq!(
            over_preset("--pad 2,1 --dtype BF16").unwrap(),
            "--op fprop --input 1,4,9,9 --filter 4,4,3,3 --pad 2,1 --stride 2 --mode convolution --dtype bf16 --layout nhwc"
        );
        assert_eq!(
            over_preset("--input 2x6x9 --filter 4X3X2").unwrap(),
            "--op fprop --input 2,6,9 --filter 4,3,2 --mode convolution --dtype f16 --layout nhwc"
        );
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
