//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use common::device::open::Device;
use common::run::flags;

use crate::expected::Expected;
use crate::tasks::Level;

/// Check that cuDNN computes correctly on every GPU. Exits 0 only if it does.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_smoke
  cudnn_smoke --level full --expect-gpus 8 --json > before.json
  cudnn_smoke --baseline before.json --junit smoke.xml
  cudnn_smoke --report-dir /shared/reports --expect-model H100 --expect-driver 580
  cudnn_smoke --soak 10m --only soak --device 3
  cudnn_smoke --device h100")]
pub struct Args {
    /// quick runs every sample; full adds every engine's plans for each operation, type and layout
    #[arg(long, default_value = "quick")]
    pub level: Level,
    /// Also keep each GPU under checked load for this long, such as 10m
    #[arg(long, value_name = "TIME", value_parser = flags::duration)]
    pub soak: Option<Duration>,
    /// GPUs, such as 0,2; or one profile or host, which tests no GPU [default: every GPU]
    #[arg(long, value_delimiter = ',')]
    pub device: Vec<Device>,
    /// cuDNN's library folder or its parent [default: CUDNN_PATH, then a search]
    #[arg(long, value_name = "DIR")]
    pub cudnn: Option<PathBuf>,
    /// Run only these, by the names that --list prints or the start of one
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Print what would run, and stop
    #[arg(long)]
    pub list: bool,
    #[command(flatten)]
    pub expected: Expected,
    /// Compare with an earlier --json report
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Fail a GPU whose load tasks take this much longer than its neighbours' or the baseline's
    #[arg(long, value_name = "PERCENT", value_parser = flags::percent, allow_negative_numbers = true)]
    pub max_slowdown: Option<f64>,
    /// Block these plans in every sample. It may be repeated
    #[arg(long, value_name = "FILE")]
    pub errata: Vec<PathBuf>,
    /// Print one JSON object on stdout, and everything else on stderr
    #[arg(long)]
    json: bool,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write the JSON report there as HOST.json, however the run ends
    #[arg(long, value_name = "DIR")]
    report_dir: Option<PathBuf>,
    /// Write the results as metrics, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
    /// Stop a sample that runs for longer than this
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = flags::time_limit)]
    pub time_limit: Duration,
    /// Samples at a time on each GPU [default: up to 9, or 16 at the full level, by the free memory and the cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    pub jobs: Option<u8>,
    /// Where the binaries are [default: beside this one]
    #[arg(long, value_name = "DIR")]
    pub bin_dir: Option<PathBuf>,
}
