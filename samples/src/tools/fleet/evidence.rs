//! What a report must show before its node counts as passed: that each of its GPUs ran the whole of
//! the fleet's level, lately, on the machine that has that name.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use common::report::output::count;
use common::report::status::Status;
use itertools::Itertools;

use crate::node::{CLOCK_SKEW, Node};
use crate::outlier::{Kind, Outlier, some_of};

/// What every release has run at every level. It stands in where a report does not list its level's tasks.
const ALWAYS_RUN: &str = "run_from_heuristics run_from_cudnn_get run_from_cudnn_find \
    run_from_global_index run_with_external_config block_using_errata run_numerics \
    run_conv_add_bias_activation run_conv_add_bias_activation_with_cudnn_find run_fused_epilogues \
    run_dp4a run_imma run_training_step run_serialized_plan run_parallel_autotune run_causal_conv1d \
    run_b2b_causal_conv1d load";
/// Only some nodes may have been asked for this one.
const SOAK: &str = "soak";

/// The nodes that say that they passed, and left out a GPU or a task, or ran another level.
pub fn incomplete(nodes: &[Node]) -> Vec<Outlier> {
    let passed = nodes.iter().filter(|node| node.status == Status::Passed).collect_vec();
    let levels = passed.iter().map(|node| node.level()).counts();
    // In a tie, the more thorough level is the fleet's.
    let usual = levels.iter().max_by_key(|(level, count)| (**count, **level == "full", **level));
    let (mut run_at, mut passed_on) = (HashMap::<_, BTreeSet<_>>::new(), HashSet::new());
    for node in &passed {
        for task in node.results.iter().filter(|task| task.sample != SOAK) {
            run_at.entry(node.level()).or_default().insert(&*task.sample);
            let model =
                node.gpu(task).filter(|_| task.status == Status::Passed).map(|gpu| &gpu.name);
            passed_on.extend(model.map(|model| (model, node.cudnn_version, &*task.sample)));
        }
    }

    let mut found = Vec::new();
    for node in &passed {
        let mut name =
            |kind, gpu, message| found.push(Outlier::new(&node.host, kind, message).on(gpu));
        if let Some((level, most)) = usual.filter(|(level, _)| **level != node.level()) {
            let message = format!(
                "it ran the {} level, and is not comparable with the {most} of {} that ran the {level} one",
                node.level(),
                passed.len()
            );
            name(Kind::NotComparable, None, message);
        }
        if node.pci_cards > node.gpus.len() || node.gpus.is_empty() {
            let on_bus = count(node.pci_cards, "NVIDIA GPU");
            name(
                Kind::NotTested,
                None,
                format!("its PCI bus has {on_bus}, and CUDA saw {}", node.gpus.len()),
            );
        }
        let listed = node.level_tasks.iter().map(String::as_str);
        let floor = ALWAYS_RUN.split_whitespace().filter(|_| node.level_tasks.is_empty());
        let of_peers = run_at.get(node.level()).into_iter().flatten().copied();
        let wanted = listed.chain(floor).chain(of_peers).unique().collect_vec();
        let by_gpu = node.results.iter().into_group_map_by(|task| task.gpu());
        let gaps = node.gpus.iter().map(|gpu| {
            let Some(tasks) = by_gpu.get(&Some(gpu.index)) else {
                return Some("it has no results".into());
            };
            let ran: HashSet<&str> = tasks.iter().map(|task| &*task.sample).collect();
            let absent = wanted.iter().copied().filter(|task| !ran.contains(task)).collect_vec();
            let skipped = tasks
                .iter()
                .filter(|task| task.status == Status::Skipped)
                .map(|task| &*task.sample);
            let skipped =
                skipped.filter(|task| passed_on.contains(&(&gpu.name, node.cudnn_version, task)));
            match (&absent[..], &skipped.collect_vec()[..]) {
                ([], []) if tasks.iter().any(|task| task.load_micros().is_some()) => None,
                ([], []) => Some("it passed and timed no load task".into()),
                ([], skipped) => {
                    Some(format!("it skipped {}, which others like it passed", some_of(skipped)))
                }
                (absent, _) => Some(format!("it did not run {}", some_of(absent))),
            }
        });
        match gaps.collect_vec() {
            gaps if gaps.iter().all_equal() => {
                gaps.into_iter().flatten().take(1).for_each(|gap| name(Kind::NotTested, None, gap))
            }
            gaps => {
                let each =
                    node.gpus.iter().zip(gaps).filter_map(|(gpu, gap)| Some((gpu.index, gap?)));
                each.for_each(|(index, gap)| name(Kind::NotTested, Some(index), gap));
            }
        }
    }
    found
}

/// The reports that are more than `limit` older than the newest, and a note if that one is old itself.
pub fn stale(nodes: &[Node], limit: Duration) -> (Vec<Outlier>, Option<String>) {
    let now = SystemTime::now();
    let believable = |node: &Node| node.started().filter(|&time| time < now + CLOCK_SKEW);
    let newest = nodes.iter().filter_map(believable).max().unwrap_or(now);
    let is_old = |time: SystemTime, beside: SystemTime| {
        beside.duration_since(time).is_ok_and(|age| age > limit)
    };
    let limit = humantime::format_duration(limit);
    let of_node = |node: &Node| {
        let cause = match believable(node) {
            Some(time) if is_old(time, newest) => {
                format!("its report is stale, more than {limit} older than the newest")
            }
            Some(_) => return None,
            None => "its report may be stale, since it has no time that can be true".to_owned(),
        };
        let message = format!("{cause}. It is dated {:?}", node.time);
        Some(Outlier { message, ..Outlier::new(&node.host, Kind::Stale, cause) })
    };
    let date = humantime::format_rfc3339_seconds(newest);
    let note = is_old(newest, now).then(|| format!("even the newest report is from {date}"));
    (nodes.iter().filter_map(of_node).collect(), note)
}

/// The names under which more than one machine has reported.
pub fn namesakes(nodes: &[Node]) -> Vec<Outlier> {
    let of_one_name = nodes.chunk_by(|a, b| a.host.eq_ignore_ascii_case(&b.host));
    let name = |nodes: &[Node]| {
        let cause = "several machines have reported under this name".to_owned();
        let message =
            format!("{cause}. They wrote {}", nodes.iter().map(|node| &node.file).join(" and "));
        Outlier { message, ..Outlier::new(&nodes[0].host, Kind::Ambiguous, cause) }
    };
    of_one_name.filter(|nodes| nodes.len() > 1).map(name).collect()
}

/// The hosts that left no file. A name with its domain is the same host as one without, unless
/// another in the list could be that one too.
pub fn missing<'a>(hosts: &[String], present: impl Iterator<Item = &'a str>) -> Vec<Outlier> {
    let short = |host: &str| host.split('.').next().unwrap_or(host).to_owned();
    let listed: HashSet<String> = hosts.iter().map(|host| host.to_lowercase()).collect();
    let present: HashSet<String> = present.map(str::to_lowercase).collect();
    let claims = listed.difference(&present).counts_by(|host| short(host));
    let unclaimed: HashSet<&String> = present.difference(&listed).collect();
    let with_domain: HashSet<String> = unclaimed.iter().map(|host| short(host)).collect();
    let of_host = |host: &String| {
        let (whole, short) = (host.to_lowercase(), short(&host.to_lowercase()));
        let has_namesake =
            unclaimed.contains(&short) || (whole == short && with_domain.contains(&short));
        match has_namesake {
            _ if present.contains(&whole) => None,
            true if claims[&short] == 1 => None,
            true => Some(Outlier::new(
                host,
                Kind::Ambiguous,
                format!("the name is ambiguous: the report of {short} may be another host's"),
            )),
            false => Some(Outlier::new(host, Kind::Missing, "it left no report".into())),
        }
    };
    hosts.iter().filter_map(of_host).collect()
}
