//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use common::run::flags;
use tools::problems::{self, Entry};

/// Check every plan of one problem, run its first plan under sustained load, or hunt for faults in cuDNN.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_stress --op wgrad --dtype bf16
  cudnn_stress --family causal --width 7
  cudnn_stress --input 32,256,28,28 --filter 256,256,3,3 --pad 1 --soak 10m
  cudnn_stress --hunt 2m --write-errata errata.json")]
pub struct Args {
    /// The family of operation, which decides the problem's flags [default: conv, and all in a hunt]
    #[arg(long, value_parser = family)]
    pub family: Option<&'static [Entry]>,
    /// The problem that the other flags change
    #[arg(long, value_name = "NAME", value_parser = ["default"], ignore_case = true, hide = true)]
    preset: Option<String>,
    /// Check and time only the first plan
    #[arg(long)]
    pub first: bool,
    /// Check only this engine's plans: its number for the last graph, or a name such as NormFwd_eng3.
    /// A dump then has its first wrong result
    #[arg(long, conflicts_with_all = ["first", "soak", "hunt"])]
    pub engine: Option<String>,
    /// Compile at most this many plans of each engine
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub compile_limit: Option<u16>,
    /// Run the first plan for this long, such as 90s or 10m, checking every result
    #[arg(long, value_name = "TIME", value_parser = flags::duration)]
    pub soak: Option<Duration>,
    /// With --first or --soak, also report the GPU's clocks, power limit and temperature under load
    #[arg(long)]
    pub health: bool,
    /// Make each operation a graph of its own, with f32 tensors between them
    #[arg(long)]
    pub unfused: bool,
    /// Check every plan of random problems for this long, and shrink each new failure
    #[arg(long, value_name = "TIME", value_parser = flags::time_limit, conflicts_with_all = ["first", "soak", "unfused", "dump", "load", "trace"])]
    pub hunt: Option<Duration>,
    /// The hunt's worker processes [default: one for each core, up to 16]
    #[arg(long, value_name = "N", requires = "hunt", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub jobs: Option<u8>,
    /// In a hunt, a plan that takes longer than this has hung
    #[arg(long, value_name = "TIME", default_value = "60", requires = "hunt", value_parser = flags::time_limit)]
    pub time_limit: Duration,
    /// Add to this file the rules of --errata, and the narrowest rules that block each wrong or failed plan
    #[arg(long, value_name = "FILE")]
    pub write_errata: Option<PathBuf>,
}

fn family(name: &str) -> Result<&'static [Entry], common::Invalid> {
    match name.eq_ignore_ascii_case("all") {
        true => Ok(problems::FAMILIES),
        false => problems::family(name).map(std::slice::from_ref),
    }
}
