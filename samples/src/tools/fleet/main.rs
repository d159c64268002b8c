//! Reads the smoke test's reports of many nodes, and names the odd ones.

mod differences;
mod evidence;
mod failures;
mod hostlist;
mod html;
mod judge;
mod launch;
mod node;
mod outlier;
mod run;
mod slurm;
mod speed;
mod summary;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use common::report::json::SCHEMA;
use common::report::output;
use common::run::{arguments, entry, stop};
use common::{require, say};
use itertools::Itertools;

use crate::judge::Limits;
use crate::summary::Summary;

/// Compare the reports that cudnn_smoke --report-dir wrote. Exits 1 if any node is odd.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_fleet /shared/reports
  cudnn_fleet /shared/reports --hosts hosts.txt --max-slowdown 10 --html fleet.html")]
struct Args {
    /// The folder of reports
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The nodes that should have reported: names, or ranges such as gpu[001-200]
    #[arg(long, value_name = "FILE")]
    hosts: Option<PathBuf>,
    #[command(flatten)]
    limits: Limits,
    /// Write a self-contained page with every GPU, and the spread of times
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print only the nodes that have not passed, one on each line
    #[arg(long, conflicts_with = "json")]
    unpassed: bool,
    /// Print one JSON object on stdout, and everything else on stderr
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    launch::become_tied_command();
    let summary = match &std::env::args_os().collect_vec()[..] {
        [_, first, words @ ..] if first == "--run" => run::run(words),
        _ => compare(),
    };
    let summary = summary.unwrap_or_else(|error| {
        let (status, reason) = (stop::classify(&error).0, format!("{error:#}"));
        output::aside(format_args!("{status}: {reason}"));
        let summary = Summary { schema: SCHEMA, status, reason, ..Summary::default() };
        withdraw_page(&summary).unwrap_or_else(output::aside);
        summary
    });
    output::finish(&summary);
    summary.status.into()
}

/// An earlier run's page would pass for this one's. Any other file is left alone.
fn withdraw_page(summary: &Summary) -> Result<()> {
    let file = arguments::output_of("--html").unwrap_or_default().filter(|file| file.is_file());
    match file
        .filter(|file| files::read_text(file).is_ok_and(|old| old.contains("<title>cudnn_fleet:")))
    {
        Some(file) => Ok(files::write(&file, html::page(summary, &[], &BTreeMap::new(), 0.0)?)?),
        None => Ok(()),
    }
}

fn compare() -> Result<Summary> {
    let args = Args::from_arg_matches(&entry::parse(env!("CARGO_BIN_NAME"), Args::command())?)?;
    let mut hosts = Vec::new();
    if let Some(file) = &args.hosts {
        hosts = hostlist::read(file)?;
        require!(!hosts.is_empty(), "--hosts {} names no host", file.display());
    }
    let summary = judge::judge(&args.folder, &hosts, &args.limits, args.html.as_ref())?;
    match args.unpassed {
        true => summary
            .unpassed()
            .iter()
            .for_each(|host| say!("{}", host.replace(char::is_control, " "))),
        false => summary.print(),
    }
    Ok(summary)
}
