//! The nodes whose own run did not pass, and what that points to.

use common::report::status::Status;
use itertools::Itertools;

use crate::node::{Node, Task};
use crate::outlier::{Kind, Outlier, some_of};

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
        let on = |gpu, kind, message| Outlier::new(&node.host, kind, message).on(gpu);
        let mut found = Vec::new();
        for (gpu, tasks) in by_gpu(Status::Failed) {
            let names = tasks.iter().map(|task| &*task.sample).collect_vec();
            let cause = format!("{}{}", some_of(&names), points_to(&tasks));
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
