//! From a folder of reports to the fleet's verdict.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use common::report::json::SCHEMA;
use common::report::output::count;
use common::report::status::Status;
use common::require;
use common::run::{arguments, flags};
use itertools::Itertools;

use crate::outlier::{Kind, Outlier};
use crate::summary::Summary;
use crate::{differences, evidence, failures, html, node, speed};

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Limits {
    /// A GPU is slow if a load task takes this much longer than the median of its model
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = flags::percent, allow_negative_numbers = true)]
    max_slowdown: f64,
    /// A report is stale if it is this much older than the newest
    #[arg(long, value_name = "TIME", default_value = "3d", value_parser = flags::time_limit)]
    max_age: Duration,
}

/// Compares the reports in `folder`, of which there should be one for each of `hosts`.
pub fn judge(
    folder: &Path,
    hosts: &[String],
    limits: &Limits,
    page: Option<&PathBuf>,
) -> Result<Summary> {
    let reports = node::files_in(folder)?;
    require!(
        !reports.is_empty() || !hosts.is_empty(),
        "{} has no .json file: cudnn_smoke --report-dir writes them",
        folder.display()
    );
    for (page, report) in page.iter().cartesian_product(&reports) {
        require!(
            !arguments::is_same(page, report),
            "--html {} would replace a report",
            page.display()
        );
    }

    let (nodes, unreadable) = node::read_all(&reports);
    let times = speed::times(&nodes);
    let present =
        nodes.iter().map(|node| &*node.host).chain(unreadable.iter().map(|(name, _)| &**name));
    let missing = evidence::missing(hosts, present.clone());
    let all = present.unique().count() + missing.len();
    let (different, mut notes) = differences::different(&nodes);
    let (stale, of_age) = evidence::stale(&nodes, limits.max_age);
    let older = reports.len() - nodes.len() - unreadable.len();
    notes.extend((older > 0).then(|| {
        format!("left out, for a newer one of the same machine: {}", count(older, "report"))
    }));
    notes.extend(of_age.into_iter().chain(speed::behind_expected(&times, limits.max_slowdown)));
    let alone = speed::without_peers(&times, &different);
    let found = [
        failures::unpassed(&nodes),
        evidence::incomplete(&nodes),
        missing,
        unreadable
            .iter()
            .map(|(name, cause)| Outlier::new(name, Kind::Unreadable, cause.clone()))
            .collect(),
        stale,
        evidence::namesakes(&nodes),
        differences::unhealthy(&nodes),
        different,
        alone,
        speed::slow(&times, limits.max_slowdown),
    ];
    let in_order =
        |a: &Outlier, b: &Outlier| (a.kind, &a.host, a.gpu).cmp(&(b.kind, &b.host, b.gpu));
    let outliers = found.into_iter().flatten().sorted_by(in_order).collect_vec();

    let unproven: HashSet<_> = outliers
        .iter()
        .filter(|odd| odd.calls_for_another_run())
        .map(|odd| odd.host.to_lowercase())
        .collect();
    let proven = nodes.iter().filter(|node| !unproven.contains(&node.host.to_lowercase()));
    let passed = proven.clone().filter(|node| node.status == Status::Passed).count();
    let (status, how_many) = match failures::is_rehearsal(&nodes) {
        true => (
            Status::Planned,
            format!("No GPU was tested. {} of {} ended well", proven.count(), count(all, "node")),
        ),
        false => (Status::Passed, format!("{passed} of {} passed", count(all, "node"))),
    };
    let odd = match outliers.iter().map(|outlier| &outlier.host).unique().count() {
        0 => "none is".to_owned(),
        1 => "1 is".to_owned(),
        many => format!("{many} are"),
    };
    let summary = Summary {
        schema: SCHEMA,
        status: if outliers.is_empty() { status } else { Status::Failed },
        reason: format!("{how_many}, and {odd} odd."),
        nodes: all,
        passed,
        gpus: nodes.iter().map(|node| node.gpus.len()).sum(),
        outliers,
        notes,
    };
    if let Some(file) = page {
        files::write(file, html::page(&summary, &nodes, &times, limits.max_slowdown)?)?;
    }
    Ok(summary)
}
