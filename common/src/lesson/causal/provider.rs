//! Choosing who computes: cuDNN's direct or FFT calls, its graphs, or our own kernels.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use cudnn::Build;
use cudnn::causal::{self, Calls};
use indicatif::ProgressBar;
use itertools::Itertools;

use crate::device::finding::{Finding, Severity};
use crate::report::output;
use crate::run::Run;
use crate::run::stop::Stop;
use crate::{Invalid, require, say};

/// Who computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Provider {
    /// cuDNN's direct calls where they can run, else its FFT calls, and else its graphs.
    Auto,
    Cudnn,
    Fft,
    Graph,
    /// This project's own kernels.
    Native,
    All,
}

crate::spelled!(Provider {
    Auto: "auto",
    Cudnn: "cudnn",
    Fft: "fft",
    Graph: "graph",
    Native: "native",
    All: "all"
});

#[derive(Debug, Clone, Args)]
#[command(about = None, long_about = None)]
pub struct ProviderFlags {
    /// auto, cudnn (the direct calls), fft (those for long filters), graph (depthwise graphs), native (our kernels), or all
    #[arg(long, default_value = "auto")]
    pub provider: Provider,
    /// Take the direct calls from this libcudnn_ext.so.9
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(std::fs::canonicalize))]
    pub causal_lib: Option<PathBuf>,
    /// Time the benchmark's shapes with cuDNN's calls and our kernels, beside a device copy
    #[arg(long, conflicts_with_all = ["batch", "dim", "seq_len", "dtype", "dump", "load", "widths"])]
    pub bench: bool,
    /// In a process that --bench started: the row that it measures
    #[arg(long, hide = true, requires = "bench")]
    pub(super) bench_row: Option<usize>,
}

/// What decides on the providers that only a plain causal conv1d has.
#[derive(Clone, Copy)]
pub struct Others<'a> {
    pub width: u64,
    /// Why the FFT calls cannot run it.
    pub no_fft: Option<&'a String>,
}

/// A finding if cuDNN's direct calls could not compile here.
pub fn missing_headers(build: Build) -> Option<Finding> {
    let major = build.cuda_major();
    let lack = match causal::cuda_headers() {
        Some(root) => format!("the one in {} {}", root.display(), causal::unfit_headers(&root, major)?),
        None => "no include/cuda_fp16.h was found under CUDA_HOME, CUDA_PATH, CUDA_ROOT, /usr/local/cuda* or /opt/cuda*".into(),
    };
    let message =
        format!("cuDNN's causal conv1d compiles with a CUDA toolkit's headers, and {lack}");
    let fix = format!("Install a whole CUDA {major} toolkit, and set CUDA_HOME to its root.");
    Some(Finding::error("cuda_headers_missing", message, &fix).with_severity(Severity::Warning))
}

/// Runs work in which cuDNN compiles for many seconds, saying so meanwhile.
pub(super) fn while_compiling<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let message = format!("cuDNN is compiling {what}, which takes 6 to 42 s in each process");
    let spinner = ProgressBar::new_spinner().with_message(message.clone());
    if spinner.is_hidden() {
        output::aside(message);
    }
    spinner.enable_steady_tick(Duration::from_millis(100));
    let result = work();
    spinner.finish_and_clear();
    result
}

impl ProviderFlags {
    /// Refuses graphs where there are none to run.
    pub fn require_provider(&self, has_graph: bool) -> Result<(), Invalid> {
        let (provider, wants_graph) =
            (self.provider, [Provider::Graph, Provider::Fft].contains(&self.provider));
        require!(
            !wants_graph || has_graph,
            "--provider {provider}: this block has cudnn and native"
        );
        require!(!wants_graph || !self.bench, "--bench times the providers cudnn and native");
        Ok(())
    }

    /// cuDNN's direct calls, or why they cannot run `supported`'s problem here.
    pub fn direct_calls(
        &self,
        run: &Run,
        supported: impl Fn(&Calls) -> cudnn::Result<()>,
    ) -> Result<Result<Calls, String>> {
        let cudnn = run.device().cudnn();
        let calls = match &self.causal_lib {
            Some(file) => Ok(Calls::open(file)
                .map_err(|error| Invalid(format!("--causal-lib {}: {error}", file.display())))?),
            None => Calls::of(cudnn),
        };
        let calls = match calls.and_then(|calls| supported(&calls).map(|()| calls)) {
            Err(error) if error.is_not_supported() => return Ok(Err(error.to_string())),
            other => other?,
        };
        let missing = missing_headers(cudnn.build())
            .or_else(|| cudnn.nvrtc().is_none().then(|| Finding::nvrtc_missing(cudnn.build())));
        Ok(match missing {
            _ if run.device().handle().is_none() => {
                Err("the direct calls have no planning step, and need a GPU".into())
            }
            Some(Finding { message, fix, .. }) => {
                Err(format!("{message}. {}", fix.trim_end_matches('.')))
            }
            None => Ok(calls),
        })
    }

    /// The providers to run, given why the direct calls cannot. Graphs and the FFT calls are on offer only with `others`.
    pub fn providers(
        &self,
        run: &Run,
        no_direct: Option<&String>,
        others: Option<Others>,
    ) -> Result<Vec<Provider>> {
        let (has_graph, no_fft) = (others.is_some(), others.and_then(|others| others.no_fft));
        let has_fft = has_graph && no_fft.is_none();
        let is_long = others.is_some_and(|others| others.width > causal::MAX_WIDTH);
        let on_gpu = run.device().handle().is_some();
        let asked = if self.bench && self.provider == Provider::Auto {
            Provider::All
        } else {
            self.provider
        };
        let mut providers = match asked {
            Provider::Auto if is_long && has_fft => vec![Provider::Fft],
            Provider::Auto if no_direct.is_some() && has_graph => vec![Provider::Graph],
            Provider::Auto => vec![Provider::Cudnn],
            Provider::All => {
                vec![Provider::Cudnn, Provider::Fft, Provider::Graph, Provider::Native]
            }
            one => vec![one],
        };
        providers.retain(|provider| match provider {
            Provider::Cudnn => no_direct.is_none(),
            Provider::Fft => has_fft,
            Provider::Graph => has_graph,
            _ => on_gpu && !is_long,
        });
        let why_not = if asked == Provider::Fft || is_long { no_fft } else { no_direct };
        let why_not = why_not.filter(|_| !matches!(asked, Provider::Graph | Provider::Native));
        let why_not = why_not.or(no_direct.filter(|_| asked == Provider::Cudnn));
        let build = run.device().cudnn().build();
        let has_unfit_toolkit = on_gpu
            && build.version >= causal::FIRST_VERSION
            && causal::cuda_headers().and(missing_headers(build)).is_some();
        match (why_not, providers.is_empty()) {
            (Some(why), true) => {
                let others = if is_long {
                    "--provider graph does"
                } else if has_graph {
                    "--provider graph and native do"
                } else {
                    "--provider native does"
                };
                anyhow::bail!(Stop::Skipped(format!("{why}. On a GPU, {others} not need that.")));
            }
            (None, true) => anyhow::bail!(Stop::Skipped(format!(
                "--provider {asked} needs a GPU; --device host works anywhere"
            ))),
            (Some(why), false) if has_unfit_toolkit => run.warn(why),
            (Some(why), false) => say!("note     not cuDNN's direct calls: {why}"),
            (None, false) => {}
        }
        say!("provider {}", providers.iter().join(", "));
        run.sheet.report(|report| report.provider = Some(providers.iter().join(",")));
        Ok(providers)
    }
}
