//! Each GPU's time over the load tasks, beside that of its peers in the fleet.

use std::collections::BTreeMap;

use common::device::checkup::GpuInfo;
use gpu::Timing;

use crate::node::Node;

/// What must be the same for two times to be compared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peers<'a> {
    pub model: &'a str,
    pub cudnn: Option<u32>,
    pub level: Option<&'a str>,
    pub task: &'a str,
}

pub struct Times<'a> {
    pub median: f64,
    pub each: Vec<(&'a Node, &'a GpuInfo, f64)>,
}

pub fn times(nodes: &[Node]) -> BTreeMap<Peers<'_>, Times<'_>> {
    let mut groups = BTreeMap::new();
    for (node, task) in
        nodes.iter().flat_map(|node| node.results.iter().map(move |task| (node, task)))
    {
        let gpu = node.gpus.iter().find(|gpu| Some(gpu.index) == task.gpu());
        if let Some((gpu, micros)) = gpu.zip(task.load_micros()) {
            let peers = Peers {
                model: &gpu.name,
                cudnn: node.cudnn_version,
                level: node.level.as_deref(),
                task: &task.sample,
            };
            groups
                .entry(peers)
                .or_insert(Times { median: 0.0, each: Vec::new() })
                .each
                .push((node, gpu, micros));
        }
    }
    for times in groups.values_mut() {
        times.median = Timing::of(times.each.iter().map(|(.., micros)| *micros).collect())
            .map_or(0.0, |timing| timing.micros);
    }
    groups
}
