//! Leaving a report in a folder that other machines share, some of them perhaps under the same name.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

/// Writes `file`. What another machine left there moves to a name of its own, for the fleet to see.
pub fn leave(file: &Path, report: &Value) -> Result<()> {
    // Where the file system has no locks, only two writers of the same instant can still collide.
    let lock = file.parent().and_then(|folder| File::open(folder).ok());
    lock.iter().for_each(|folder| drop(folder.lock()));
    let old =
        files::read_text(file).ok().and_then(|text| serde_json::from_str::<Value>(&text).ok());
    let ours = names_aside(file, report);
    let theirs =
        old.filter(|old| old["schema"].is_number()).and_then(|old| names_aside(file, &old).pop());
    if let Some(theirs) = theirs.filter(|theirs| !ours.contains(theirs)) {
        fs::rename(file, theirs).map_err(|cause| files::Error::new(file, cause))?;
    }
    files::write(file, format!("{report}\n"))?;
    // This machine's earlier report went aside while it was not yet known whose GPUs it names.
    ours.iter().for_each(|earlier| drop(fs::remove_file(earlier)));
    Ok(())
}

/// Names that only this report's machine has: by its boot, and better by its GPUs, which outlast that.
fn names_aside(file: &Path, report: &Value) -> Vec<PathBuf> {
    let marks = [&report["boot"], &report["gpus"][0]["uuid"]].into_iter().filter_map(Value::as_str);
    let name = |mark: &str| {
        let plain: String = mark.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
        file.with_extension(format!("{plain}.json"))
    };
    marks.map(name).collect()
}
