//! The fleet as one self-contained page.

use std::collections::BTreeMap;

use common::report::status::Status;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::hostlist;
use crate::node::Node;
use crate::outlier::{Kind, Outlier};
use crate::speed::{Peers, Times};
use crate::summary::Summary;

const BINS: usize = 60;

pub fn page(
    summary: &Summary,
    nodes: &[Node],
    times: &BTreeMap<Peers, Times>,
    limit: f64,
) -> anyhow::Result<String> {
    let odd = summary.outliers.iter().into_group_map_by(|outlier| &*outlier.host);
    let mut hosts: BTreeMap<&str, Option<&Node>> = odd.keys().map(|&host| (host, None)).collect();
    hosts.extend(nodes.iter().map(|node| (&*node.host, Some(node))));
    let row = |(host, node): (&str, Option<&Node>)| {
        let cell = |gpu: Option<usize>| {
            let applies =
                |outlier: &&&Outlier| outlier.gpu.is_none() || gpu.is_none() || outlier.gpu == gpu;
            let found = odd.get(host).into_iter().flatten().filter(applies).collect_vec();
            let is_planned =
                node.is_some_and(|node| matches!(node.status, Status::Planned | Status::HostOnly));
            let kind = found
                .first()
                .map_or(if is_planned { "planned" } else { "passed" }.into(), |first| {
                    first.kind.to_string()
                });
            let place = gpu.map_or(String::new(), |gpu| format!("GPU {gpu}: "));
            json!([
                kind,
                format!(
                    "{place}{}",
                    [&kind]
                        .into_iter()
                        .chain(found.iter().map(|outlier| &outlier.message))
                        .join("\n")
                )
            ])
        };
        let gpus = node
            .iter()
            .flat_map(|node| &node.gpus)
            .map(|gpu| Some(gpu.index))
            .pad_using(1, |_| None);
        json!([host, gpus.map(cell).collect_vec()])
    };
    let in_order = hosts.into_iter().sorted_by_cached_key(|(host, _)| hostlist::order(host));
    let context = minijinja::context! {
        summary, groups => summary.groups(), odd_hosts => summary.odd_hosts(),
        kinds => Kind::ALL,
        rows => in_order.map(row).collect_vec(),
        spreads => times.iter().map(|(peers, times)| histogram(peers, times, limit)).collect_vec(),
    };
    // The name's extension turns HTML escaping on.
    Ok(minijinja::Environment::new().render_named_str(
        "page.html",
        include_str!("page.html"),
        context,
    )?)
}

/// Positions are percentages of the plot. Heights are logarithmic, so that one GPU among thousands shows.
fn histogram(
    Peers { model, cudnn, task }: &Peers,
    Times { median, each }: &Times,
    limit: f64,
) -> Value {
    let (line, micros) = (median * (1.0 + limit), || each.iter().map(|(.., micros)| *micros));
    let (least, most) =
        (micros().fold(0.9 * median, f64::min), micros().fold(1.05 * line, f64::max));
    let share = |value: f64| (value - least) / (most - least);
    let counts = micros()
        .counts_by(|value| (((share(value) * BINS as f64) as usize).min(BINS - 1), value > line));
    let tallest = counts.values().copied().max().unwrap_or(1) as f64;
    let bars = counts.into_iter().sorted().map(|((bin, is_slow), count)| {
        json!({"x": 100.0 * bin as f64 / BINS as f64, "height": 100.0 * (count as f64).ln_1p() / tallest.ln_1p(), "count": count, "is_slow": is_slow})
    });
    let cudnn = cudnn.map_or("unknown".into(), |version| cudnn::Version(version).to_string());
    json!({
        "title": format!("{task} on {model}, cuDNN {cudnn}"),
        "caption": format!("{}. The median is {median:.1} µs, and the limit {line:.1} µs.", common::report::output::count(each.len(), "GPU")),
        "least": format!("{least:.1} µs"), "most": format!("{most:.1} µs"),
        "limit": 100.0 * share(line), "width": 100.0 / BINS as f64, "bars": bars.collect_vec(),
    })
}
