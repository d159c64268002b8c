//! What is kept of one node's report.

use std::path::{Path, PathBuf};

use common::catalogue::LOAD;
use common::device::checkup::{DriverInfo, GpuInfo};
use common::report::json::SCHEMA;
use common::report::status::Status;
use itertools::Itertools;
use rayon::prelude::*;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Node {
    schema: u32,
    #[serde(default)]
    pub host: String,
    #[serde(default)]
    pub time: String,
    pub status: Status,
    pub reason: String,
    pub level: Option<String>,
    pub cudnn_version: Option<u32>,
    pub driver: Option<DriverInfo>,
    #[serde(default)]
    pub gpus: Vec<GpuInfo>,
    /// Only the load tasks, and those that did not end well.
    pub results: Vec<Task>,
    #[serde(default)]
    pub faults: Vec<Fault>,
}

#[derive(Deserialize)]
pub struct Task {
    pub sample: String,
    device: serde_json::Value,
    pub status: Status,
    pub reason: Option<String>,
    pub time_us: Option<f64>,
}

#[derive(Deserialize)]
pub struct Fault {
    pub gpu: Option<usize>,
    pub message: String,
}

impl Task {
    pub fn gpu(&self) -> Option<usize> {
        self.device.as_u64().map(|index| index as usize)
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

/// The newest report of each host, and the name and fault of each file that is no report.
pub fn read_all(files: &[PathBuf]) -> (Vec<Node>, Vec<(String, String)>) {
    let read: Vec<_> =
        files.par_iter().map(|file| read(file).map_err(|cause| (stem(file), cause))).collect();
    let (mut nodes, unreadable): (Vec<Node>, Vec<_>) = read.into_iter().partition_result();
    nodes.sort_by(|a, b| a.host.cmp(&b.host).then(b.time.cmp(&a.time)));
    nodes.dedup_by(|older, newer| older.host == newer.host);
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
    if node.status == Status::Passed && (has(Status::Failed) || !has(Status::Passed)) {
        node.status = if has(Status::Failed) { Status::Failed } else { Status::Unavailable };
        node.reason = "its report says passed, and its results do not".into();
    }
    if node.host.is_empty() {
        node.host = stem(file);
    }
    node.results.retain(|task| task.load_micros().is_some() || task.status.code() != 0);
    node.results.shrink_to_fit();
    Ok(node)
}
