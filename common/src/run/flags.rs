//! The flags that lessons and tools share.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use cudnn::errata::Errata;
use cudnn::{NumericalNote, PlanFilter};
use itertools::Itertools;

use super::arguments;
use crate::device::open::Device;
use verify::Fill;
use verify::Source;

/// Flags that every lesson takes.
#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None, next_help_heading = "Running")]
pub struct Flags {
    /// auto, a GPU's index, host, or a device profile to plan for: h100, h200, b200, a100, rtx4090, rtx5090, t4 or a file
    #[arg(long, default_value = "auto", allow_negative_numbers = true)]
    pub device: Device,
    /// cuDNN's library folder or its parent [default: CUDNN_PATH, then a search]
    #[arg(long, value_name = "DIR")]
    pub cudnn: Option<PathBuf>,
    /// The same seed gives the same inputs everywhere
    #[arg(long, default_value_t = 1, value_name = "N", allow_negative_numbers = true)]
    pub seed: u64,
    /// normal; integers, from -2 to 2; or extreme, with many zeros and a few very large values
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
    /// Use plans that match a known defect of cuDNN's. It is the default only in cudnn_stress
    #[arg(long, overrides_with = "avoid_defects", help_heading = "Plan filters")]
    pub allow_defects: bool,
    /// Leave those plans out. It is the default everywhere else
    #[arg(long, overrides_with = "allow_defects", help_heading = "Plan filters")]
    pub avoid_defects: bool,
    /// Leave out plans that need more workspace, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true, help_heading = "Plan filters")]
    pub max_workspace: Option<u64>,
    /// Leave out the plans that this file blocks. It may be repeated [default: CUDNN_ERRATA_JSON_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Plan filters")]
    pub errata: Vec<PathBuf>,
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

/// A percentage, as a share: 20 and 20% are 0.2.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    number
        .filter(|number| (0.0..=1e6).contains(number))
        .map(|number| number / 100.0)
        .ok_or("expected a percentage of 0 or more, such as 20")
}

/// The rules of all these files.
pub fn read_errata(files: &[PathBuf]) -> Result<Errata> {
    let rules = files.iter().map(|file| Errata::load(file).map(|errata| errata.rules));
    Ok(Errata { rules: rules.flatten_ok().try_collect()? })
}

impl Flags {
    /// The same for a tool that looks for defects, and so allows them unless it is told not to.
    pub fn seeing_defects(self) -> Flags {
        Flags { allow_defects: !self.avoid_defects, ..self }
    }

    pub fn errata_files(&self) -> Vec<PathBuf> {
        let named = arguments::errata_from_variable().filter(|_| self.errata.is_empty());
        self.errata.iter().cloned().chain(named).collect()
    }

    /// Where the inputs come from.
    pub fn source(&self) -> Source {
        Source { seed: self.seed, fill: self.fill, load: self.load.clone() }
    }

    /// The filter that the flags ask for. This reads the errata.
    pub fn filter(&self) -> Result<PlanFilter> {
        let mut filter = PlanFilter::new().without_compiling_for_profiles();
        if self.deterministic {
            filter = filter.without(NumericalNote::NONDETERMINISTIC);
        }
        if self.no_tf32 {
            filter = filter.without_tf32();
        }
        if self.avoid_compiling {
            filter = filter.avoid_compiling();
        }
        if self.allow_defects {
            filter = filter.allow_defects();
        }
        if let Some(bytes) = self.max_workspace {
            filter = filter.max_workspace(bytes);
        }
        Ok(filter.with_errata(read_errata(&self.errata_files())?))
    }
}
