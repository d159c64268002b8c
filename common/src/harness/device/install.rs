//! Choosing one cuDNN among those on the machine.

use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cudnn::{Build, Cudnn};
use serde::de::DeserializeOwned;

use super::finding::Finding;
use super::search::{self, Location};
use crate::harness::child;

const IDENTIFY: &str = "CUDNN_SAMPLES_IDENTIFY";
const LOADS: &str = "CUDNN_SAMPLES_LOADS";

/// A cold network file system can take this long to read cuDNN.
const PROBE_LIMIT: Duration = Duration::from_secs(60);

/// Whether a child may see the GPUs. One that loads cuDNN would start CUDA on the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gpus {
    Visible,
    Hidden,
}

/// The install to use, or why there is none, and the installs that were passed over.
pub struct Choice {
    pub location: Result<Location, Finding>,
    pub passed_over: Vec<Finding>,
}

/// Takes the named install, or else the first cuDNN 9 that `driver`'s CUDA version can run.
///
/// A broken install is still chosen: using another in silence would hide the fault.
pub fn choose(flag: Option<&Path>, driver: Option<u32>) -> Choice {
    if let Some(location) = search::named(flag) {
        return Choice { location: Ok(location), passed_over: Vec::new() };
    }
    let (mut searched, mut passed_over) = (Vec::new(), Vec::new());
    for location in search::folders() {
        if !location.has_cudnn() {
            searched.push(location);
            continue;
        }
        let is_nine = ["libcudnn.so.9", "libcudnn_graph.so.9"]
            .iter()
            .any(|name| location.folder.join(name).exists());
        let objection = match driver {
            _ if !is_nine => identify(&location).err(),
            Some(driver) => identify(&location)
                .ok()
                .and_then(|build| Finding::driver_too_old(driver, build, &location.folder)),
            None => None,
        };
        match objection {
            Some(finding) => passed_over.push(finding),
            None => return Choice { location: Ok(location), passed_over },
        }
    }
    let reason = passed_over.pop().unwrap_or_else(|| Finding::cudnn_missing(&searched));
    Choice { location: Err(reason), passed_over }
}

/// Opens an install in this process.
pub fn open(location: &Location) -> Result<Cudnn, Finding> {
    Cudnn::open_with(&location.folder, search::companion_folders)
        .map_err(|error| Finding::of_install(&error, location))
}

/// Reads an install's version in a child process, because a library cannot be unloaded.
pub fn identify(location: &Location) -> Result<Build, Finding> {
    // A program that did not answer at its start would otherwise start itself without end.
    answer_parent();
    ask_child(IDENTIFY, location.folder.as_os_str(), Gpus::Visible)
        .unwrap_or_else(|how| Err(Finding::cudnn_crashed(&location.folder, how)))
}

/// Whether an install loads. A child finds that out, because here it would start CUDA on GPU 0.
pub fn loads(location: &Location) -> bool {
    answer_parent();
    ask_child(LOADS, location.folder.as_os_str(), Gpus::Hidden).unwrap_or(false)
}

/// In the child of [`identify`] or [`loads`], answers and exits. Every `main` calls this first.
pub fn answer_parent() {
    child::die_with_parent();
    let at = |folder: &OsStr| Location { folder: folder.into(), source: "the search" };
    answer(IDENTIFY, |folder| {
        Cudnn::identify(folder.as_ref()).map_err(|error| Finding::of_install(&error, &at(folder)))
    });
    answer(LOADS, |folder| open(&at(folder)).is_ok());
}

/// Starts this program again with `question` set, and reads its answer. An error says how it died.
pub fn ask_child<T: DeserializeOwned>(
    question: &str,
    subject: &OsStr,
    gpus: Gpus,
) -> Result<T, String> {
    let hide = (gpus == Gpus::Hidden).then_some(("CUDA_VISIBLE_DEVICES", ""));
    let run = || {
        let mut command = Command::new(std::env::current_exe()?);
        child::run(command.env(question, subject).envs(hide), PROBE_LIMIT)
    };
    let finished = run().map_err(|error| format!("could not start: {error}"))?;
    // cuDNN may log to stdout too, so the answer is the last line.
    serde_json::from_str(finished.stdout.lines().last().unwrap_or_default()).map_err(|_| {
        format!(
            "{}: {}",
            finished.ending,
            finished.stderr.trim().lines().last().unwrap_or("it printed nothing")
        )
    })
}

/// If this process was started by [`ask_child`] with `question`, prints the answer and exits.
pub fn answer<T: serde::Serialize>(question: &str, find_out: impl FnOnce(&OsStr) -> T) {
    if let Some(subject) = std::env::var_os(question) {
        writeln!(std::io::stdout(), "\n{}", serde_json::json!(find_out(&subject))).ok();
        std::process::exit(0);
    }
}
