//! Compiling one exercise with its grader. Cargo never sees the file, so a broken one breaks no build.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use common::run::folders;
use exercises::{ALL, Answer, NO_CUDNN};
use serde_json::Value;

const CRATES: [&str; 2] = ["cudnn", "exercises"];
const SECONDS: &str = "30";
const TIMED_OUT: i32 = 124;

pub struct Compiler {
    root: PathBuf,
    /// One for each of [`CRATES`].
    libraries: Vec<PathBuf>,
}

impl Compiler {
    /// Asks Cargo for the libraries that it built for this program.
    pub fn new(root: &Path) -> Result<Compiler> {
        let mut cargo = Command::new("cargo");
        cargo.args([
            "build",
            "--quiet",
            "--bin",
            "cudnn_learn",
            "--message-format=json-render-diagnostics",
        ]);
        let built =
            cargo.current_dir(root).stderr(Stdio::inherit()).output().context("starting cargo")?;
        ensure!(built.status.success(), "the workspace does not build");
        let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter();
        let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
        let library = |name: &str| {
            let is_it = |message: &&Value| message["target"]["name"] == name;
            let file =
                messages.iter().filter(is_it).find_map(|message| message["filenames"][0].as_str());
            file.map(PathBuf::from).with_context(|| format!("cargo built no {name}"))
        };
        Ok(Compiler {
            root: root.into(),
            libraries: CRATES.into_iter().map(library).collect::<Result<_>>()?,
        })
    }

    /// The exit code, and what the compiler or the grader says.
    pub fn grade(&self, index: usize, file: &Path) -> Result<(u8, String)> {
        let folder = folders::scratch_folder()?;
        let (main, program) = (folder.path().join("main.rs"), folder.path().join("exercise"));
        let kind = if matches!(ALL[index].model, Answer::Graph(_)) { "Graph" } else { "Keep" };
        let call =
            format!("exercises::grade({index}, exercises::Answer::{kind}(exercise::answer))");
        files::write(
            &main,
            format!(
                "#[path = {file:?}] mod exercise;\nfn main() -> std::process::ExitCode {{ {call} }}"
            ),
        )?;

        let mut rustc = Command::new("rustc");
        rustc
            .args(["--edition=2024", "--cap-lints=allow", "-Cstrip=debuginfo", "-o"])
            .args([&program, &main]);
        rustc.arg(format!("--remap-path-prefix={}=", self.root.display()));
        for (name, library) in CRATES.iter().zip(&self.libraries) {
            rustc
                .arg(format!("--extern={name}={}", library.display()))
                .arg("-L")
                .arg(library.with_file_name(""));
        }
        let compiled = rustc.current_dir(&self.root).output().context("starting rustc")?;
        let complaint = String::from_utf8_lossy(&compiled.stderr);
        if complaint.contains(&*main.to_string_lossy()) {
            let lost = "The file needs its `pub fn answer`, with the arguments and result that it came with.";
            return Ok((1, format!("{lost}\n`git restore` on the file starts it again.\n")));
        }
        if !compiled.status.success() {
            return Ok((1, format!("{complaint}\nThe file does not compile.")));
        }
        let graded = Command::new("timeout")
            .args(["--foreground", SECONDS])
            .arg(program)
            .env("RUST_BACKTRACE", "0")
            .output()?;
        let text = String::from_utf8_lossy(&[graded.stdout, graded.stderr].concat()).into_owned();
        Ok(match graded.status.code() {
            Some(0) => (0, text),
            Some(code) if code == i32::from(NO_CUDNN) => (NO_CUDNN, text),
            Some(TIMED_OUT) => (1, format!("Your code did not end within {SECONDS} s.\n")),
            _ if text.contains("not yet implemented") => {
                (1, "Your code still has a `todo!()`.\n".into())
            }
            _ => (1, text),
        })
    }
}
