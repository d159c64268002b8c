//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args as _, Command, CommandFactory, Parser};
use common::ops::conv::{Op, ShapeFlags};
use common::run::arguments::value_of;
use common::run::flags::{self, Flags};
use tools::problems::{self, Entry};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReferenceOn {
    Host,
    Device,
}

common::spelled!(ReferenceOn { Host: "host", Device: "device" });

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Families {
    Conv,
    Matmul,
    Norm,
    Pooling,
    Attention,
    All,
}

common::spelled!(Families {
    Conv: "conv",
    Matmul: "matmul",
    Norm: "norm",
    Pooling: "pooling",
    Attention: "attention",
    All: "all"
});

impl Families {
    pub fn include(self, family: &str) -> bool {
        self == Families::All || self.to_string() == family
    }

    /// The family, if its flags take the place of a convolution's.
    pub fn with_own_flags(self) -> Option<&'static Entry> {
        problems::family(&self.to_string()).ok().filter(|_| self != Families::Conv)
    }
}

/// The parser, with the flags of the family that the command line names.
pub fn command() -> Command {
    let about = "Check and time every plan for your layers, and say why the best one is best";
    let family =
        value_of("--family").and_then(|name| name.parse().ok()).and_then(Families::with_own_flags);
    // A source's own sizes take the place of a family's flags.
    let family = family.filter(|_| value_of("--problems").or(value_of("--problem")).is_none());
    let (add_flags, shapes): (fn(Command) -> Command, Vec<clap::Id>) = match family {
        Some(family) => (
            family.flags,
            (family.flags)(Command::new(""))
                .get_arguments()
                .map(|flag| flag.get_id().clone())
                .collect(),
        ),
        None => (ConvArgs::augment_args, GEOMETRY.map(Into::into).into()),
    };
    let command =
        add_flags(Args::command()).about(about).mut_arg("trace", |trace| trace.hide(true));
    ["problems", "problem"].iter().fold(command, |command, source| {
        command.mut_arg(source, |source| source.conflicts_with_all(&shapes))
    })
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ConvArgs {
    #[command(flatten)]
    pub shape: ShapeFlags,
    /// fprop, dgrad, wgrad or all [default: fprop, or what the source says]
    #[arg(long, value_parser = operations)]
    pub op: Option<&'static [Op]>,
    /// The batch, where an ONNX model or a config.json leaves it open
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    pub batch: Option<u64>,
    /// The length of a sequence, likewise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 31))]
    pub seq_len: Option<u64>,
}

#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_profile --input 32,3,224,224 --filter 64,3,7,7 --pad 3 --stride 2 --op all --advise
  cudnn_profile --problems step.trace.json.gz --advise --html report.html
  cudnn_profile --problems config.json --batch 4 --seq-len 2048
  cudnn_profile --problems error.txt
  cudnn_profile --problem mb32ic256ih14oc256kh3ph1 --tune 3
  cudnn_profile --family attention --seq-len 2048 --mask causal --op backward")]
pub struct Args {
    /// A PyTorch trace, an ONNX model, a config.json, a log, an HLO dump, a pasted error or a list of problems; - is stdin. It may be repeated
    #[arg(long, value_name = "FILE")]
    pub problems: Vec<PathBuf>,
    /// The same, as text. It may be repeated
    #[arg(long, value_name = "TEXT", conflicts_with = "problems", allow_hyphen_values = true)]
    pub problem: Vec<String>,
    /// conv, matmul, norm, pooling, attention or all. It also decides the problem's flags [default: all, and conv for cuDNN's log]
    #[arg(long)]
    pub family: Option<Families>,
    /// Only print the problems that were read, in a form that --problems reads back
    #[arg(long)]
    pub list: bool,
    /// Go on to search engines and knobs for this long on each problem
    #[arg(long, value_name = "SECONDS", value_parser = flags::duration, allow_negative_numbers = true)]
    pub tune: Option<Duration>,
    /// Also measure equivalent forms: channels last, padded channels, a folded stem, a matmul, a split batch
    #[arg(long)]
    pub advise: bool,
    /// Where the f64 reference is computed: host or device [default: by size]
    #[arg(long)]
    pub reference: Option<ReferenceOn>,
    /// Processes that compile for the coming problems [default: up to 12, by the cores and the free memory]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=32))]
    pub jobs: Option<u8>,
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
    /// Write a self-contained page with a ranking and a roofline plot
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Add to this file the rules of --errata, and the narrowest rules that block each wrong or failed plan
    #[arg(long, value_name = "FILE")]
    pub write_errata: Option<PathBuf>,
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
