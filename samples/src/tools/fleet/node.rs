//! What is kept of one node's report.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::catalogue::LOAD;
use common::report::json::SCHEMA;
use common::report::status::Status;
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Deserializer};
use tools::machine::checkup::{DriverInfo, GpuInfo};

/// How far ahead a node's clock may be.
pub const CLOCK_SKEW: Duration = Duration::from_secs(86_400);

#[derive(Deserialize)]
pub struct Node {
    schema: u32,
    #[serde(default)]
    pub host: String,
    #[serde(default)]
    pub time: String,
    #[serde(default)]
    seconds: f64,
    #[serde(skip)]
    pub file: String,
    pub status: Status,
    pub reason: String,
    level: Option<String>,
    /// All that its level has, whether it ran them or not. The first releases did not say.
    #[serde(default)]
    pub level_tasks: Vec<String>,
    #[serde(default)]
    pub pci_cards: usize,
    pub cudnn_version: Option<u32>,
    pub driver: Option<DriverInfo>,
    #[serde(default)]
    pub gpus: Vec<GpuInfo>,
    pub results: Vec<Task>,
    #[serde(default)]
    pub faults: Vec<Fault>,
}

#[derive(Deserialize)]
pub struct Task {
    pub sample: String,
    #[serde(deserialize_with = "gpu_index")]
    device: Option<usize>,
    pub status: Status,
    pub reason: Option<String>,
    pub time_us: Option<f64>,
}

#[derive(Deserialize)]
pub struct Fault {
    pub gpu: Option<usize>,
    pub message: String,
}

/// A device profile or the host has a name in place of an index.
fn gpu_index<'de, D: Deserializer<'de>>(device: D) -> Result<Option<usize>, D::Error> {
    Ok(serde_json::Value::deserialize(device)?.as_u64().map(|index| index as usize))
}

impl Node {
    pub fn level(&self) -> &str {
        self.level.as_deref().unwrap_or("unknown")
    }

    pub fn started(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339_weak(&self.time).ok()
    }

    /// The GPU that a task ran on.
    pub fn gpu(&self, task: &Task) -> Option<&GpuInfo> {
        self.gpus.iter().find(|gpu| Some(gpu.index) == task.gpu())
    }

    /// Whether this report stands in for another of the same name, which is no newer.
    fn supersedes(&self, older: &Node) -> bool {
        let shares_gpu =
            self.gpus.iter().any(|ours| older.gpus.iter().any(|gpu| gpu.uuid == ours.uuid));
        let may_be_same = shares_gpu || self.gpus.is_empty() || older.gpus.is_empty();
        let gap =
            self.started().zip(older.started()).and_then(|(new, old)| new.duration_since(old).ok());
        // Runs that overlapped, with no GPU to tell by, were on two machines. Times are in whole seconds.
        let came_after =
            gap.is_some_and(|gap| !gap.is_zero() && gap.as_secs_f64() + 1.0 > older.seconds);
        (shares_gpu && gap.is_some()) || (may_be_same && came_after)
    }
}

impl Task {
    pub fn gpu(&self) -> Option<usize> {
        self.device
    }

    /// The time of a load task that passed.
    pub fn load_micros(&self) -> Option<f64> {
        self.time_us.filter(|&micros| {
            micros > 0.0 && self.status == Status::Passed && self.sample.starts_with(LOAD)
        })
    }
}

/// The folder's JSON files.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>, files::Error> {
    let listed = std::fs::read_dir(folder)
        .and_then(|entries| entries.map_ok(|entry| entry.path()).collect());
    let all: Vec<PathBuf> = listed.map_err(|cause| files::Error::new(folder, cause))?;
    let is_report = |file: &PathBuf| {
        file.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"))
            && !stem(file).starts_with('.')
    };
    Ok(all.into_iter().filter(is_report).sorted().collect())
}

fn stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whose report a file is, or was meant to be.
pub fn host_of(file: &Path) -> String {
    read(file).map_or_else(|_| stem(file), |node| node.host)
}

/// The newest report of each machine, and the name and fault of each file that is no report.
pub fn read_all(files: &[PathBuf]) -> (Vec<Node>, Vec<(String, String)>) {
    let read: Vec<_> =
        files.par_iter().map(|file| read(file).map_err(|cause| (stem(file), cause))).collect();
    let (mut all, unreadable): (Vec<Node>, Vec<_>) = read.into_iter().partition_result();
    // Of two from the same second, the worse comes first. A time that has not yet come is no newer.
    let latest = SystemTime::now() + CLOCK_SKEW;
    all.sort_by_cached_key(|node| {
        let time = node.started().filter(|&time| time < latest);
        (
            node.host.to_lowercase(),
            Reverse(time),
            node.status != Status::Failed,
            node.status.code() == 0,
        )
    });
    let mut nodes: Vec<Node> = Vec::new();
    for node in all {
        let mut namesakes =
            nodes.iter().rev().take_while(|kept| kept.host.eq_ignore_ascii_case(&node.host));
        if !namesakes.any(|newer| newer.supersedes(&node)) {
            nodes.push(node);
        }
    }
    (nodes, unreadable)
}

fn read(file: &Path) -> Result<Node, String> {
    // Opening a pipe would wait for ever.
    let text = match file.is_file() {
        true => files::read_text(file).map_err(|error| error.cause)?,
        false => return Err("it is not a regular file".into()),
    };
    let mut node: Node = serde_json::from_str(&text)
        .map_err(|error| format!("it is no whole report of cudnn_smoke ({error})"))?;
    if node.schema != SCHEMA {
        return Err(format!("it has schema {}, and this build reads {SCHEMA}", node.schema));
    }
    let has = |status| node.results.iter().any(|task| task.status == status);
    let has_failed = has(Status::Failed) || !node.faults.is_empty();
    let is_odd = |task: &Task| !matches!(task.status, Status::Passed | Status::Skipped);
    if node.status == Status::Passed
        && (has_failed || !has(Status::Passed) || node.results.iter().any(is_odd))
    {
        node.status = if has_failed { Status::Failed } else { Status::Unavailable };
        node.reason = "its report says passed, and its results do not".into();
    }
    if node.host.is_empty() {
        node.host = stem(file);
    }
    node.file = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    node.results.shrink_to_fit();
    Ok(node)
}
