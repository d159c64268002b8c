//! Running a binary in a home of its own, and reading its report.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use rayon::prelude::*;
use serde_json::Value;
use tempfile::TempDir;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A file that version 0.1.0 wrote on an H100.
pub fn released(name: &str) -> PathBuf {
    root().join("utils/cudnn/tests/data/released").join(name)
}

/// `CUDNN_TEST_BIN_DIR` lets these tests run on a machine that did not build them.
pub fn bin_dir() -> PathBuf {
    let built = || Path::new(env!("CARGO_BIN_EXE_cudnn_smoke")).with_file_name("");
    std::env::var_os("CUDNN_TEST_BIN_DIR").map_or_else(built, PathBuf::from)
}

pub fn folder_in(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} must name a folder")).into()
}

/// An empty folder that is the working directory, the home and the cache of what runs in it.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn script(&self, name: &str, body: &str) {
        // A file that this process had open for writing could be busy in another test's fork.
        self.write(&format!("{name}.text"), format!("#!/bin/sh\n{body}\n"));
        assert!(
            Command::new("cp")
                .args([self.path(&format!("{name}.text")), self.path(name)])
                .status()
                .unwrap()
                .success()
        );
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// `line` starts with the name of a binary, or with a path.
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        let mut command = Command::new(bin_dir().join(&words[0]));
        command.args(&words[1..]).current_dir(self.0.path()).env("HOME", self.0.path());
        for name in ["XDG_CACHE_HOME", "CUDNN_ERRATA_JSON_FILE", "VIRTUAL_ENV", "CONDA_PREFIX"] {
            command.env_remove(name);
        }
        command
    }

    /// Like [`Self::command`], through bash, which first runs `setup`.
    pub fn shell(&self, setup: &str, line: &str) -> Command {
        let mut command = self.command("/bin/bash -c");
        command.arg(format!("{setup} exec \"$0\"/{line} \"$@\"")).arg(bin_dir());
        command
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(&mut self.command(line))
    }
}

pub fn run(line: &str) -> Run {
    Sandbox::new().run(line)
}

#[track_caller]
pub fn wait_until(what: &str, has_happened: impl Fn() -> bool) {
    let mut tries = (0..3000).inspect(|_| std::thread::sleep(Duration::from_millis(20)));
    assert!(tries.any(|_| has_happened()), "waited in vain until {what}");
}

/// The global pool's threads would send a failure's message to whichever test started them.
pub fn in_parallel<T: Send>(items: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    let (items, pool): (Vec<T>, _) =
        (items.into_iter().collect(), rayon::ThreadPoolBuilder::new().build().unwrap());
    pool.install(|| items.into_par_iter().with_max_len(1).for_each(&test));
}

/// A run under `--json`.
pub struct Run {
    pub json: Value,
    pub stderr: String,
    line: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Run {
        let output = command.arg("--json").output().unwrap();
        Run::from_output(format!("{command:?}"), output)
    }

    /// Every run must print one object, whose status agrees with its exit code.
    pub fn from_output(line: String, output: Output) -> Run {
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        let json: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|error| panic!("{line}: {error}\n{stderr}"));
        let code = match json["status"].as_str() {
            Some("failed") => 1,
            Some("invalid") => 2,
            Some("unavailable") => 3,
            Some("skipped") => 77,
            _ => 0,
        };
        assert_eq!(
            (output.status.code(), &json["schema"]),
            (Some(code), &1.into()),
            "{line}\n{stderr}"
        );
        Run { json, stderr, line }
    }

    #[track_caller]
    pub fn is(self, status: &str) -> Run {
        assert_eq!(self.json["status"], status, "{}\n{}", self.line, self.stderr);
        self
    }

    #[track_caller]
    pub fn because(self, words: &str) -> Run {
        let reason = self.json["reason"].as_str().unwrap_or_default();
        assert!(reason.contains(words), "{}: {reason:?} lacks {words:?}", self.line);
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Run {
        assert!(
            self.stderr.contains(words),
            "{} does not say {words:?}:\n{}",
            self.line,
            self.stderr
        );
        self
    }

    pub fn list(&self, key: &str) -> &[Value] {
        self.json[key].as_array().unwrap()
    }

    /// One field of every element of a list.
    pub fn column(&self, key: &str, field: &str) -> Vec<&Value> {
        self.list(key).iter().map(|element| &element[field]).collect()
    }

    pub fn chosen(&self) -> &str {
        self.json["chosen"].as_str().unwrap()
    }

    pub fn plan(&self, tag: &str) -> &Value {
        let found = self.list("plans").iter().find(|plan| plan["tag"] == tag);
        found.unwrap_or_else(|| panic!("{} does not list {tag}", self.line))
    }
}
