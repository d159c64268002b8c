//! Reads the smoke test's reports of many nodes, and names the odd ones.

mod hostlist;
mod html;
mod node;
mod outliers;
mod speed;
mod summary;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use common::report::json::SCHEMA;
use common::report::output::{self, count};
use common::report::status::Status;
use common::run::{arguments, entry, flags, stop};
use common::{require, say};
use itertools::Itertools;

use crate::outliers::{Kind, Outlier};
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
    /// A GPU is slow if a load task takes this much longer than the median of its model
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = flags::percent, allow_negative_numbers = true)]
    max_slowdown: f64,
    /// Write a self-contained page with every GPU, and the spread of times
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print only the nodes that did not pass their own run, one on each line
    #[arg(long, conflicts_with = "json")]
    unpassed: bool,
    /// Print one JSON object on stdout, and everything else on stderr
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let summary = run().unwrap_or_else(|error| {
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

fn run() -> Result<Summary> {
    let args = Args::from_arg_matches(&entry::parse(env!("CARGO_BIN_NAME"), Args::command())?)?;
    let mut hosts = Vec::new();
    if let Some(file) = &args.hosts {
        hosts = hostlist::expand(&files::read_text(file)?)
            .map_err(|cause| files::Error::new(file, cause))?;
        require!(!hosts.is_empty(), "--hosts {} names no host", file.display());
    }
    let reports = node::files_in(&args.folder)?;
    require!(
        !reports.is_empty() || !hosts.is_empty(),
        "{} has no .json file: cudnn_smoke --report-dir writes them",
        args.folder.display()
    );
    for (page, report) in args.html.iter().cartesian_product(&reports) {
        require!(
            !arguments::is_same(page, report),
            "--html {} would replace a report",
            page.display()
        );
    }

    let (nodes, unreadable) = node::read_all(&reports);
    let times = speed::times(&nodes);
    let present = || {
        nodes
            .iter()
            .map(|node| &*node.host)
            .chain(unreadable.iter().map(|(name, _)| &**name))
            .unique()
    };
    let (missing, (different, mut notes)) =
        (outliers::missing(&hosts, present()), outliers::different(&nodes));
    let (all, older) =
        (present().count() + missing.len(), reports.len() - nodes.len() - unreadable.len());
    notes.extend((older > 0).then(|| {
        format!("left out, for a newer one of the same host: {}", count(older, "report"))
    }));
    let unreadable = unreadable
        .iter()
        .map(|(name, cause)| Outlier::new(name, Kind::Unreadable, cause.clone()))
        .collect();
    let found = [
        outliers::unpassed(&nodes),
        missing,
        unreadable,
        different,
        outliers::slow(&times, args.max_slowdown),
    ];
    let outliers = found
        .into_iter()
        .flatten()
        .sorted_by(|a, b| (a.kind, &a.host, a.gpu).cmp(&(b.kind, &b.host, b.gpu)))
        .collect_vec();

    let passed = nodes.iter().filter(|node| node.status == Status::Passed).count();
    let odd = outliers.iter().map(|outlier| &outlier.host).unique().count();
    let (status, how_many) = match outliers::is_rehearsal(&nodes) {
        true => {
            let well = nodes.iter().filter(|node| node.status.code() == 0).count();
            (
                Status::Planned,
                format!("No GPU was tested. {well} of {} ended well", count(all, "node")),
            )
        }
        false => (Status::Passed, format!("{passed} of {} passed", count(all, "node"))),
    };
    let summary = Summary {
        schema: SCHEMA,
        status: if odd > 0 { Status::Failed } else { status },
        reason: format!(
            "{how_many}, and {} odd.",
            match odd {
                0 => "none is".into(),
                1 => "1 is".into(),
                _ => format!("{odd} are"),
            }
        ),
        nodes: all,
        passed,
        gpus: nodes.iter().map(|node| node.gpus.len()).sum(),
        outliers,
        notes,
    };
    if args.unpassed {
        let unpassed = summary.outliers.iter().filter(|outlier| outlier.kind < Kind::Different);
        unpassed
            .map(|outlier| outlier.host.replace(char::is_control, " "))
            .unique()
            .for_each(|host| say!("{host}"));
    } else {
        summary.print();
    }
    if let Some(file) = &args.html {
        files::write(file, html::page(&summary, &nodes, &times, args.max_slowdown)?)?;
    }
    Ok(summary)
}
