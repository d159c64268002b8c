//! The nodes whose software, hardware or health is not that of the others.

use common::report::output::count;
use itertools::Itertools;

use crate::node::Node;
use crate::outlier::{Kind, Outlier};

/// The nodes that differ from most, and a note for each thing on which the fleet is evenly split.
pub fn different(nodes: &[Node]) -> (Vec<Outlier>, Vec<String>) {
    /// A value, and its merit. In a tie, the one with more merit is the usual one.
    type Trait = fn(&Node) -> Option<(String, usize)>;
    let traits: [Trait; 5] = [
        |node| Some((format!("driver {}", node.driver.as_ref()?.version.as_ref()?), 0)),
        |node| Some((format!("cuDNN {}", cudnn::Version(node.cudnn_version?)), 0)),
        |node| {
            let models = node.gpus.iter().map(|gpu| &gpu.name).sorted().dedup().join(" and ");
            node.gpus.first().map(|_| (format!("model {models}"), 0))
        },
        |node| node.gpus.first().map(|_| (count(node.gpus.len(), "GPU"), node.gpus.len())),
        |node| {
            let healths = node.gpus.iter().filter_map(|gpu| gpu.health.as_ref());
            let (generation, width) = healths
                .filter_map(|health| health.max_pcie_generation.zip(health.max_pcie_width))
                .min()?;
            Some((
                format!("slots of PCIe {generation} x{width}"),
                (width as usize) << generation.min(16),
            ))
        },
    ];
    let (mut found, mut notes) = (Vec::new(), Vec::new());
    for of in traits {
        let values = nodes.iter().filter_map(|node| Some((node, of(node)?))).collect_vec();
        let counts = values.iter().map(|(_, value)| value).counts().into_iter().sorted();
        let commonest = counts.max_set_by_key(|((_, merit), count)| (*count, *merit));
        if let [_, _, ..] = commonest[..] {
            let usual = commonest.iter().map(|((value, _), _)| value).join(" and ");
            notes.push(format!("the nodes are evenly split between {usual}"));
        }
        for (node, value) in
            values.iter().filter(|(_, value)| commonest.iter().all(|(usual, _)| *usual != value))
        {
            let (((usual, _), most), (value, _)) = (commonest[0], value);
            let message = format!("{value}, where {most} of {} have {usual}", values.len());
            found.push(Outlier::new(&node.host, Kind::Different, message));
        }
    }
    (found, notes)
}

/// The GPUs whose PCIe link is slower than their card and slot allow.
pub fn unhealthy(nodes: &[Node]) -> Vec<Outlier> {
    let gpus = nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)));
    let name = |(node, gpu): (&Node, &tools::machine::checkup::GpuInfo)| {
        Some(
            Outlier::new(&node.host, Kind::Unhealthy, gpu.health.as_ref()?.weak_link()?)
                .on(Some(gpu.index)),
        )
    };
    gpus.filter_map(name).collect()
}
