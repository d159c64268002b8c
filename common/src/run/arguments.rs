//! The rules for files on any binary's command line: an input is read once, and is never an output.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use itertools::Itertools;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::report::output;
use crate::{Invalid, require};

pub const ERRATA_VARIABLE: &str = "CUDNN_ERRATA_JSON_FILE";

/// Inputs that a child process reads again.
const SHARED_INPUTS: [&str; 4] = ["--errata", "--device", "--config", "--load-plan"];
const OTHER_INPUTS: [&str; 5] = ["--baseline", "--hosts", "--problems", "--causal-lib", "--load"];
const OUTPUTS: [&str; 11] = [
    "--draw",
    "--report-dir",
    "--prometheus",
    "--junit",
    "--csv",
    "--html",
    "--write-errata",
    "--save-config",
    "--save-plan",
    "--save-profile",
    "--cache",
];
/// Flags that may be repeated, or whose value is usually no file.
const REPEATABLE: [&str; 3] = ["--errata", "--problems", "--device"];

/// The words, and the files in memory that they name.
static SETTLED: OnceLock<(Vec<OsString>, Vec<File>)> = OnceLock::new();

/// This process's arguments, in which a pipe has become a copy of what it held.
pub fn words() -> Vec<OsString> {
    SETTLED.get().map_or_else(|| std::env::args_os().collect(), |(words, _)| words.clone())
}

/// Like [`words`], for a child that is to write no file.
pub fn without_outputs() -> Vec<OsString> {
    let mut words = words();
    while let Some(at) = words.iter().position(|word| OUTPUTS.iter().any(|flag| word == flag)) {
        words.drain(at..words.len().min(at + 2));
    }
    words
}

/// The errata file that the environment names.
pub fn errata_from_variable() -> Option<PathBuf> {
    std::env::var_os(ERRATA_VARIABLE).filter(|file| !file.is_empty()).map(PathBuf::from)
}

/// Applies the rules, and returns [`words`].
pub fn settle(takes_errata_variable: bool) -> Result<Vec<OsString>, Invalid> {
    let mut words = split(std::env::args_os());
    if takes_errata_variable && values(&words, "--errata").next().is_none() {
        let pipe = errata_from_variable().filter(|file| is_pipe(file));
        words.extend(pipe.into_iter().flat_map(|pipe| ["--errata".into(), pipe.into()]));
    }
    let flags = SHARED_INPUTS.iter().chain(&OTHER_INPUTS).chain(&OUTPUTS);
    for flag in flags.filter(|flag| !REPEATABLE.contains(flag)) {
        if values(&words, flag).unique().count() > 1 {
            output::aside(format_args!("warning: {flag} is repeated, and only the last is used"));
        }
    }
    OUTPUTS.iter().try_for_each(|flag| output_of(flag).map(drop))?;

    let mut copies = Vec::new();
    for at in 1..words.len() {
        if SHARED_INPUTS.iter().any(|flag| words[at - 1] == *flag) && is_pipe(words[at].as_ref()) {
            let copy = copy_of(words[at].as_ref())?;
            words[at] = format!("/dev/fd/{}", copy.as_raw_fd()).into();
            copies.push(copy);
        }
    }
    Ok(SETTLED.get_or_init(|| (words, copies)).0.clone())
}

/// The file that an output flag names, unless writing it would replace another of the run's files.
///
/// It needs no parser, so a run that is refused can still say so in its reports.
pub fn output_of(flag: &str) -> Result<Option<PathBuf>, Invalid> {
    output_within(flag, None)
}

/// Like [`output_of`], where the flag names a folder and the file has this `name`.
pub fn output_within(flag: &str, name: Option<&str>) -> Result<Option<PathBuf>, Invalid> {
    let words = split(std::env::args_os());
    let Some(named) = values(&words, flag).last() else { return Ok(None) };
    let file = &name.map_or(named.to_owned(), |name| named.join(name));
    let flags = SHARED_INPUTS.iter().chain(&OTHER_INPUTS).chain(&OUTPUTS).copied();
    let variable = errata_from_variable();
    let others = flags.flat_map(|other| values(&words, other).map(move |file| (other, file)));
    for (other, theirs) in others.chain(variable.as_deref().map(|file| (ERRATA_VARIABLE, file))) {
        // Errata are added to, so writing them where they came from loses nothing.
        let adds = flag == "--write-errata" && ["--errata", ERRATA_VARIABLE].contains(&other);
        let theirs = if theirs.as_os_str() == "-" && other == "--problems" {
            Path::new("/dev/stdin")
        } else {
            theirs
        };
        let is_a_name = other == "--device" && !theirs.exists();
        require!(
            other == flag || adds || is_a_name || !is_same(file, theirs),
            "{} is named for two things, {flag} and {other}, and one would replace the other",
            file.display()
        );
    }
    Ok(Some(file.to_owned()))
}

/// The words, with a file's `--flag=value` as two.
fn split(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let in_two = |word: OsString| {
        let mut flags = SHARED_INPUTS.iter().chain(&OTHER_INPUTS).chain(&OUTPUTS);
        let parts = flags.find_map(|flag| {
            let value = word.as_bytes().strip_prefix(flag.as_bytes())?.strip_prefix(b"=")?;
            // On its own, a value with a dash in front would read as a flag.
            let is_dashed = value.starts_with(b"-") && value != b"-" && *flag != "--device";
            let value = [if is_dashed { &b"./"[..] } else { b"" }, value].concat();
            Some(vec![flag.into(), OsStr::from_bytes(&value).to_owned()])
        });
        parts.unwrap_or_else(|| vec![word])
    };
    words.flat_map(in_two).collect()
}

fn values<'a>(words: &'a [OsString], flag: &'a str) -> impl Iterator<Item = &'a Path> {
    let is_pair =
        move |pair: &&[OsString]| pair[0] == flag && !pair[1].as_bytes().starts_with(b"--");
    words.windows(2).filter(is_pair).map(|pair| Path::new(&pair[1]))
}

fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// Whether two names are one ordinary file, now or once it is written.
pub fn is_same(a: &Path, b: &Path) -> bool {
    let future = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        let folder = path.parent()?.canonicalize().ok();
        Some(
            folder.map_or(path.clone(), |folder| folder.join(path.file_name().unwrap_or_default())),
        )
    };
    match (a.metadata(), b.metadata()) {
        (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
        (Err(_), Err(_)) => future(a) == future(b),
        _ => false,
    }
}

/// A file in memory that children inherit.
fn copy_of(pipe: &Path) -> Result<File, Invalid> {
    let text = files::read_text(pipe).map_err(|error| Invalid(error.to_string()))?;
    let copy = || {
        let mut file = File::from(memfd_create("input", MemfdFlags::empty())?);
        file.write_all(text.as_bytes()).map(|()| file)
    };
    copy().map_err(|cause| Invalid(format!("{}: {cause}", pipe.display())))
}

/// A flag's value, ahead of the parser, for a flag that decides which others there are.
pub fn value_of(wanted: &str) -> Option<String> {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect_vec();
    let words = words.iter().flat_map(|word| word.splitn(2, '='));
    words.tuple_windows().filter(|(flag, _)| *flag == wanted).last().map(|(_, value)| value.into())
}
