//! Each GPU's time over the load tasks, beside that of its peers in the fleet.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use tools::machine::checkup::GpuInfo;
use tools::machine::health::Health;
use tools::machine::usual_times::usual_micros;

use crate::hostlist;
use crate::node::Node;
use crate::outlier::{Kind, Outlier};

/// What must be the same for two times to be compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peers<'a> {
    pub model: &'a str,
    pub cudnn: Option<u32>,
    pub task: &'a str,
}

pub struct Times<'a> {
    /// Of the nodes' own medians.
    pub median: f64,
    pub each: Vec<(&'a Node, &'a GpuInfo, f64)>,
}

pub fn times(nodes: &[Node]) -> BTreeMap<Peers<'_>, Times<'_>> {
    let mut groups = BTreeMap::new();
    for (node, task) in
        nodes.iter().flat_map(|node| node.results.iter().map(move |task| (node, task)))
    {
        if let Some((gpu, micros)) = node.gpu(task).zip(task.load_micros()) {
            let peers = Peers { model: &gpu.name, cudnn: node.cudnn_version, task: &task.sample };
            groups
                .entry(peers)
                .or_insert(Times { median: 0.0, each: Vec::new() })
                .each
                .push((node, gpu, micros));
        }
    }
    for times in groups.values_mut() {
        let by_node = times.each.chunk_by(|a, b| std::ptr::eq(a.0, b.0));
        times.median = lower_median(by_node.map(|gpus| lower_median(gpus.iter().map(|gpu| gpu.2))));
    }
    groups
}

/// Of two, it is the faster, so that the slower one is measured by that alone.
fn lower_median(times: impl Iterator<Item = f64>) -> f64 {
    let times = times.sorted_by(f64::total_cmp).collect_vec();
    times[(times.len() - 1) / 2]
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
            let outlier = Outlier::new(&node.host, Kind::Slow, cause).on(Some(gpu.index));
            worst.push((percent, Outlier { message, ..outlier }));
        }
    }
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    let outliers = worst.into_iter().map(|(_, outlier)| outlier);
    outliers.unique_by(|outlier| (outlier.host.clone(), outlier.gpu)).collect()
}

/// The nodes whose speed no other can be set against, unless they are `named` already or the only one.
pub fn without_peers(times: &BTreeMap<Peers, Times>, named: &[Outlier]) -> Vec<Outlier> {
    let timed = times.iter().flat_map(|(peers, times)| {
        times.each.iter().map(move |(node, ..)| ((peers.model, peers.cudnn), &*node.host))
    });
    let (is_fleet, named) = (
        !timed.clone().map(|(_, host)| host).all_equal(),
        named.iter().map(|odd| &*odd.host).collect::<HashSet<_>>(),
    );
    let alone = timed
        .unique()
        .into_group_map()
        .into_values()
        .filter_map(|hosts| hosts.into_iter().exactly_one().ok());
    let message = "no other node has its model and cuDNN, so its speed is not comparable";
    let alone = alone.filter(|host| is_fleet && !named.contains(host)).unique();
    alone.map(|host| Outlier::new(host, Kind::Different, message.into())).collect()
}

/// A note for each model of which most are slow, so that their median shows nothing.
pub fn behind_expected(times: &BTreeMap<Peers, Times>, limit: f64) -> Vec<String> {
    let behind = times.iter().filter_map(|(Peers { model, task, .. }, Times { median, each })| {
        let usual = usual_micros(model, task).filter(|usual| *median > usual * (1.0 + limit))?;
        let slow = each.iter().filter(|(.., micros)| *micros > usual * (1.0 + limit));
        let hosts = hostlist::compress(slow.map(|(node, ..)| &*node.host));
        Some((model, format!("{hosts}: the median {model} takes {median:.1} µs over {task}, and a sound one {usual:.1}")))
    });
    behind.unique_by(|(model, _)| *model).map(|(_, note)| note).collect()
}
