//! Choosing one cuDNN among those on the machine.

use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cudnn::search::{self, Location};
use cudnn::{Build, Cudnn, Needs};
use serde::de::DeserializeOwned;

use super::finding::Finding;
use crate::child;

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

/// The folder given by `--cudnn` or `CUDNN_PATH`. It is final: nothing else is searched.
pub fn named(flag: Option<&Path>) -> Option<Location> {
    flag.map(|path| Location::given(path, "--cudnn")).or_else(Location::from_variable)
}

/// Takes the named install, or else the first that meets the needs.
pub fn choose(flag: Option<&Path>, needs: Needs) -> Choice {
    if let Some(location) = named(flag) {
        // What keeps a broken one from telling its version shows when it is opened.
        let tested =
            identify(&location).map_or(Ok(()), |build| needs.test(build, &location.folder));
        let location =
            tested.map_err(|error| Finding::of_install(&error, &location)).map(|()| location);
        return Choice { location, passed_over: Vec::new() };
    }
    let cudnn::Choice { chosen, passed_over, empty, .. } = needs.search();
    let explain = |(location, error): &(Location, _)| Finding::of_install(error, location);
    let mut passed_over: Vec<_> = passed_over.iter().map(explain).collect();
    let location =
        chosen.ok_or_else(|| passed_over.pop().unwrap_or_else(|| Finding::cudnn_missing(&empty)));
    Choice { location, passed_over }
}

/// Opens an install in this process.
pub fn open(location: &Location) -> Result<Cudnn, Finding> {
    Cudnn::open_with(&location.folder, search::companion_folders)
        .map_err(|error| Finding::of_install(&error, location))
}

/// Reads an install's version, without loading it here.
pub fn identify(location: &Location) -> Result<Build, Finding> {
    Cudnn::probe(&location.folder).map_err(|error| Finding::of_install(&error, location))
}

/// Whether an install loads. A child finds that out, because here it would start CUDA on GPU 0.
pub fn loads(location: &Location) -> bool {
    // A program that did not answer at its start would otherwise start itself without end.
    answer_parent();
    ask_child(LOADS, location.folder.as_os_str(), Gpus::Hidden).unwrap_or(false)
}

/// In the child of [`loads`], answers and exits. Every `main` calls this first.
pub fn answer_parent() {
    child::die_with_parent();
    child::mind_company();
    answer(LOADS, |folder| open(&Location { folder: folder.into(), source: "the search" }).is_ok());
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
        child::exit_now(0);
    }
}
