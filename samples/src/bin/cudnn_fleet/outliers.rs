//! Which nodes are odd, and why.

use std::collections::{BTreeMap, HashSet};

use common::device::health::Health;
use common::report::output::count;
use common::report::status::Status;
use itertools::Itertools;
use serde::Serialize;

use crate::node::{Node, Task};
use crate::speed::{Peers, Times};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Failed,
    NotTested,
    Missing,
    Unreadable,
    Different,
    Slow,
}

common::spelled!(Kind {
    Failed: "failed",
    NotTested: "not_tested",
    Missing: "missing",
    Unreadable: "unreadable",
    Different: "different",
    Slow: "slow"
});

#[derive(Debug, Serialize)]
pub struct Outlier {
    pub host: String,
    pub gpu: Option<usize>,
    pub kind: Kind,
    pub message: String,
    /// What it shares with others of its kind. The summary groups by this.
    pub cause: String,
}

impl Outlier {
    pub fn new(host: &str, kind: Kind, message: String) -> Outlier {
        Outlier { host: host.into(), gpu: None, kind, cause: message.clone(), message }
    }
}

/// A fleet in which no node was given a GPU only rehearses, and planning is then all that it can do.
pub fn is_rehearsal(nodes: &[Node]) -> bool {
    nodes.iter().any(|node| matches!(node.status, Status::Planned | Status::HostOnly))
        && nodes.iter().all(|node| {
            node.status != Status::Passed && node.results.iter().all(|task| task.gpu().is_none())
        })
}

/// The nodes that failed, or were not tested.
pub fn unpassed(nodes: &[Node]) -> Vec<Outlier> {
    let failed = nodes.iter().flat_map(|node| {
        node.results
            .iter()
            .filter(|task| task.status == Status::Failed)
            .map(|task| &*task.sample)
            .unique()
    });
    let (failures, is_rehearsal) = (failed.counts(), is_rehearsal(nodes));
    let ran = nodes.iter().filter(|node| node.status.code() <= 1).count();
    let points_to = |tasks: &[&Task]| match tasks.iter().map(|task| failures[&*task.sample]).min() {
        _ if ran < 2 => "",
        Some(count) if count == ran => "; it fails on every node, which points to the software",
        Some(1) => "; it fails on no other node, which points to this one",
        _ => "",
    };
    let of_node = |node: &Node| {
        let by_gpu = |status| {
            node.results
                .iter()
                .filter(|task| task.status == status)
                .into_group_map_by(|task| task.gpu())
        };
        let on = |gpu, kind, message| Outlier { gpu, ..Outlier::new(&node.host, kind, message) };
        let mut found = Vec::new();
        for (gpu, tasks) in by_gpu(Status::Failed) {
            let more = if tasks.len() > 3 {
                format!(" and {} more", tasks.len() - 3)
            } else {
                String::new()
            };
            let cause = format!(
                "{}{more}{}",
                tasks.iter().take(3).map(|task| &task.sample).join(", "),
                points_to(&tasks)
            );
            let message =
                format!("{cause}. {}: {}", tasks[0].sample, first_line(tasks[0].reason.as_deref()));
            found.push(Outlier { cause, ..on(gpu, Kind::Failed, message) });
        }
        found.extend(
            node.faults.iter().map(|fault| on(fault.gpu, Kind::Failed, fault.message.clone())),
        );
        let untested = by_gpu(Status::Unavailable);
        let verdict = first_line(node.reason.split(". CUDA sees").next());
        match node.status {
            Status::Failed if found.is_empty() => found.push(on(None, Kind::Failed, verdict)),
            Status::Passed | Status::Failed => {}
            Status::Planned | Status::HostOnly if is_rehearsal => {}
            Status::Planned | Status::HostOnly => {
                found.push(on(None, Kind::NotTested, "the run used no GPU".into()))
            }
            _ if untested.len() >= node.gpus.len() || untested.is_empty() => {
                found.push(on(None, Kind::NotTested, verdict))
            }
            _ => {}
        }
        if untested.len() < node.gpus.len() {
            found.extend(untested.into_iter().map(|(gpu, tasks)| {
                on(gpu, Kind::NotTested, first_line(tasks[0].reason.as_deref()))
            }));
        }
        found
    };
    nodes.iter().flat_map(of_node).collect()
}

fn first_line(text: Option<&str>) -> String {
    text.and_then(|text| text.lines().next()).unwrap_or("no reason was given").to_owned()
}

/// The hosts that left no file. A name with its domain is the same host as one without.
pub fn missing<'a>(hosts: &[String], present: impl Iterator<Item = &'a str>) -> Vec<Outlier> {
    let short = |host: &str| host.split('.').next().unwrap_or(host).to_lowercase();
    let (whole, shortened): (HashSet<_>, HashSet<_>) =
        present.map(|host| (host.to_lowercase(), short(host))).unzip();
    let is_there = |host: &&String| {
        [host.to_lowercase(), short(host)].iter().any(|name| whole.contains(name))
            || shortened.contains(&host.to_lowercase())
    };
    hosts
        .iter()
        .filter(|host| !is_there(host))
        .map(|host| Outlier::new(host, Kind::Missing, "it left no report".into()))
        .collect()
}

/// The nodes that differ from most, and a note for each thing on which the fleet is evenly split.
pub fn different(nodes: &[Node]) -> (Vec<Outlier>, Vec<String>) {
    type Trait = fn(&Node) -> Option<String>;
    let traits: [Trait; 4] = [
        |node| Some(format!("driver {}", node.driver.as_ref()?.version.as_ref()?)),
        |node| Some(format!("cuDNN {}", cudnn::Version(node.cudnn_version?))),
        |node| {
            node.gpus.first().map(|_| {
                format!(
                    "model {}",
                    node.gpus.iter().map(|gpu| &gpu.name).sorted().dedup().join(" and ")
                )
            })
        },
        |node| node.gpus.first().map(|_| count(node.gpus.len(), "GPU")),
    ];
    let (mut found, mut notes) = (Vec::new(), Vec::new());
    for of in traits {
        let values = nodes.iter().filter_map(|node| Some((node, of(node)?))).collect_vec();
        let commonest = values
            .iter()
            .map(|(_, value)| value)
            .counts()
            .into_iter()
            .sorted()
            .max_set_by_key(|(_, count)| *count);
        if let [_, _, ..] = commonest[..] {
            notes.push(format!(
                "the nodes are evenly split between {}",
                commonest.iter().map(|(value, _)| value).join(" and ")
            ));
        }
        for (node, value) in
            values.iter().filter(|(_, value)| commonest.iter().all(|(usual, _)| *usual != value))
        {
            let (usual, most) = commonest[0];
            found.push(Outlier::new(
                &node.host,
                Kind::Different,
                format!("{value}, where {most} of {} have {usual}", values.len()),
            ));
        }
    }
    (found, notes)
}

/// The GPUs that are over their peers' median by more than `limit`, each with its worst task.
pub fn slow(times: &BTreeMap<Peers, Times>, limit: f64) -> Vec<Outlier> {
    let mut worst = Vec::new();
    for (Peers { task, model, .. }, Times { median, each }) in times {
        for &(node, gpu, micros) in
            each.iter().filter(|(.., micros)| *micros > median * (1.0 + limit))
        {
            let (percent, why) =
                ((micros / median - 1.0) * 100.0, Health::why_slow(gpu.health.as_ref()));
            let message = format!(
                "{percent:.0}% slower in {task}: {micros:.1} µs against a median of {median:.1}{why}"
            );
            let cause = format!("more than {:.0}% behind the median {model}", limit * 100.0);
            worst.push((
                percent,
                Outlier {
                    host: node.host.clone(),
                    gpu: Some(gpu.index),
                    kind: Kind::Slow,
                    message,
                    cause,
                },
            ));
        }
    }
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    worst
        .into_iter()
        .map(|(_, outlier)| outlier)
        .unique_by(|outlier| (outlier.host.clone(), outlier.gpu))
        .collect()
}
