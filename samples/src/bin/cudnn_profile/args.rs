//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use common::ops::conv::{Op, ShapeFlags};
use common::run::flags::{self, Flags};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReferenceOn {
    Host,
    Device,
}

common::spelled!(ReferenceOn { Host: "host", Device: "device" });

/// Check and time every plan for your convolutions, and say why the best one is best.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_profile --input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2 --op all --advise
  cudnn_profile --problem mb32ic256ih14oc256kh3ph1 --tune 3
  cudnn_profile --problems benchmarks/resnet50.txt --html report.html
  CUDNN_LOGLEVEL_DBG=3 CUDNN_LOGDEST_DBG=api.log python3 train.py; cudnn_profile --problems api.log")]
pub struct Args {
    /// A file of benchdnn descriptors, or cuDNN's API log; - is stdin. It may be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = GEOMETRY)]
    pub problems: Vec<PathBuf>,
    /// One benchdnn descriptor. It may be repeated
    #[arg(long, value_name = "TEXT", conflicts_with_all = GEOMETRY, conflicts_with = "problems", allow_hyphen_values = true)]
    pub problem: Vec<String>,
    /// fprop, dgrad, wgrad or all [default: fprop]
    #[arg(long, value_parser = operations)]
    pub op: Option<&'static [Op]>,
    /// Only print the problems that were read
    #[arg(long)]
    pub list: bool,
    /// Go on to search engines and knobs for this long on each problem
    #[arg(long, value_name = "SECONDS", value_parser = flags::duration, allow_negative_numbers = true)]
    pub tune: Option<Duration>,
    /// Also measure equivalent forms: channels last, padded channels, a folded stem
    #[arg(long)]
    pub advise: bool,
    /// Where the f64 reference is computed: host or device [default: by size]
    #[arg(long)]
    pub reference: Option<ReferenceOn>,
    /// Give up on a plan or a step after this long
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = flags::time_limit)]
    pub time_limit: Duration,
    /// The plan cache that winners go to [default: plans.json in the user's cache folder]
    #[arg(long, value_name = "FILE")]
    pub cache: Option<PathBuf>,
    /// Store no winner
    #[arg(long, conflicts_with = "cache")]
    pub no_cache: bool,
    /// Write one line for each plan
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// Write a self-contained page with a roofline plot
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Add to this file the rules of --errata, and the narrowest rules that block each wrong or failed plan
    #[arg(long, value_name = "FILE")]
    pub write_errata: Option<PathBuf>,
    #[command(flatten)]
    pub shape: ShapeFlags,
    #[command(flatten)]
    pub flags: Flags,
}

const GEOMETRY: [&str; 6] = ["input", "filter", "pad", "post_pad", "stride", "dilation"];

fn operations(text: &str) -> Result<&'static [Op], String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Op::ALL);
    }
    let op: Op = text.parse().map_err(|error| format!("{error}, all"))?;
    Ok(std::slice::from_ref(&Op::ALL[op as usize]))
}
