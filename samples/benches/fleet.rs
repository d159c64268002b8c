//! The time and memory that `cudnn_fleet` takes over 2,000 full-level reports of eight GPUs.

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const NODES: usize = 2000;
const GPUS: usize = 8;
/// A full run has about five times the tasks of this quick one.
const REPEATS: usize = 5;
const ONE_GPU: &str = include_str!("../../utils/cudnn/tests/data/released/report.json");

fn main() -> Result<()> {
    let mut report: Value = serde_json::from_str(ONE_GPU)?;
    for (list, key, repeats) in [("gpus", "index", 1), ("results", "device", REPEATS)] {
        let items = report[list].as_array().context("the report has no such list")?.clone();
        let on_gpu = |(gpu, mut item): (usize, Value)| {
            item[key] = gpu.into();
            item
        };
        report[list] = itertools::iproduct!(0..GPUS * repeats, items)
            .map(|(at, item)| on_gpu((at % GPUS, item)))
            .collect();
    }
    let (folder, text) = (tempfile::tempdir()?, report.to_string());
    for node in 0..NODES {
        std::fs::write(
            folder.path().join(format!("gpu{node:04}.json")),
            text.replace("node-001", &format!("gpu{node:04}")),
        )?;
    }

    // GNU time knows a child's peak memory.
    let (mut fleet, started) = (Command::new("time"), Instant::now());
    fleet
        .args(["--format", "%M kB at the peak", env!("CARGO_BIN_EXE_cudnn_fleet")])
        .arg(folder.path());
    fleet.arg("--html").arg(folder.path().join("fleet.html")).stdout(Stdio::null());
    ensure!(fleet.status().context("it needs GNU time")?.success(), "cudnn_fleet failed");
    println!("{NODES} reports of {} kB in {:.2?}", text.len() / 1000, started.elapsed());
    Ok(())
}
