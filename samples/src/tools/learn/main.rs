//! Grades the exercises, and keeps track of which are solved.

mod compiler;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches, Parser};
use common::report::output;
use common::run::{entry, stop};
use common::{Invalid, say};
use exercises::{ALL, NO_CUDNN};
use rayon::prelude::*;

use crate::compiler::Compiler;

/// Grade an exercise in the folder `exercises`. It needs no GPU. Exits 0 if it is solved, and 1 if not.
#[derive(Parser)]
#[command(after_help = "Examples:
  cudnn_learn
  cudnn_learn 05_bias_and_relu
  cudnn_learn --list")]
struct Args {
    /// An exercise's name, number or file [default: the first that is not solved]
    exercise: Option<PathBuf>,
    /// List the exercises, and which are solved
    #[arg(long, conflicts_with_all = ["exercise", "solutions"])]
    list: bool,
    /// Grade the model answers in exercises/answers, and not your own
    #[arg(long)]
    solutions: bool,
}

/// The checkout that holds the working directory, or else the one that this was built from.
struct Checkout(PathBuf);

impl Checkout {
    fn find() -> Result<Checkout> {
        let starts = [std::env::current_dir()?, env!("CARGO_MANIFEST_DIR").into()];
        let mut folders = starts.iter().flat_map(|start| start.ancestors());
        let found = folders.find(|folder| folder.join("exercises/answers").is_dir());
        let lost =
            || Invalid("run this in a checkout of cudnn-samples, which has the exercises".into());
        Ok(Checkout(found.ok_or_else(lost)?.into()))
    }

    fn file(&self, folder: &str, index: usize) -> PathBuf {
        self.0.join(folder).join(ALL[index].name).with_extension("rs")
    }

    /// Each solved file is copied here, so that one which has changed since is not solved.
    fn record(&self, index: usize) -> PathBuf {
        self.file("target/solved", index)
    }

    fn is_solved(&self, index: usize) -> bool {
        let [now, then] = [self.file("exercises", index), self.record(index)]
            .map(|file| files::read_text(&file).ok());
        now.is_some() && now == then
    }

    fn next(&self) -> Option<usize> {
        (0..ALL.len()).find(|&index| !self.is_solved(index))
    }

    fn show_progress(&self) {
        let bar: String =
            (0..ALL.len()).map(|index| if self.is_solved(index) { '#' } else { '.' }).collect();
        say!("\n[{bar}] {} of {} solved.", bar.matches('#').count(), ALL.len());
        match self.next() {
            Some(next) => say!(
                "Next: edit exercises/{}.rs, and run `cargo run --bin cudnn_learn`.",
                ALL[next].name
            ),
            None => say!("That is all of them. The course goes on at docs/course/README.md."),
        }
    }
}

fn index_of(given: &Path) -> Result<usize, Invalid> {
    let word =
        given.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().replace('-', "_");
    let is_it = |&index: &usize| {
        [ALL[index].name, &ALL[index].name[3..]].contains(&&*word) || word.parse() == Ok(index + 1)
    };
    (0..ALL.len())
        .find(is_it)
        .ok_or_else(|| Invalid(format!("there is no exercise {word}: --list shows them")))
}

fn learn() -> Result<u8> {
    let args = Args::from_arg_matches(&entry::parse(env!("CARGO_BIN_NAME"), Args::command())?)?;
    let (named, checkout) =
        (args.exercise.as_deref().map(index_of).transpose()?, Checkout::find()?);
    if args.solutions {
        let compiler = Compiler::new(&checkout.0)?;
        let indices = named.map_or(0..ALL.len(), |index| index..index + 1).into_par_iter();
        let grade = |index| {
            compiler.grade(index, &checkout.file("exercises/answers", index)).map(|it| (index, it))
        };
        let grades = indices.map(grade).collect::<Result<Vec<_>>>()?;
        grades.iter().for_each(|(index, (_, text))| say!("{}\n{text}", ALL[*index].name));
        return Ok(grades.iter().map(|(_, (code, _))| *code).max().unwrap_or(0));
    }
    for (index, exercise) in ALL.iter().enumerate().filter(|_| args.list) {
        say!(
            "{:24} {:7} {}",
            exercise.name,
            if checkout.is_solved(index) { "solved" } else { "" },
            exercise.title
        );
    }
    let Some(index) = named.or(checkout.next()).filter(|_| !args.list) else {
        checkout.show_progress();
        return Ok(0);
    };
    let (file, name) = (checkout.file("exercises", index), ALL[index].name);
    let source = files::read_text(&file).map_err(|error| {
        Invalid(format!("{error}. `git restore exercises/{name}.rs` brings it back"))
    })?;
    say!("{name}: {}\n", ALL[index].title);
    let (code, text) = Compiler::new(&checkout.0)?.grade(index, &file)?;
    say!("{text}");
    match code {
        0 => {
            say!("Solved.");
            std::fs::create_dir_all(checkout.record(index).with_file_name(""))
                .context("keeping your progress")?;
            files::write(&checkout.record(index), source)?;
        }
        NO_CUDNN => return Ok(code),
        _ => say!(
            "Not solved yet. The task is at the top of exercises/{name}.rs, and a hint is at its end."
        ),
    }
    checkout.show_progress();
    Ok(code)
}

fn main() -> ExitCode {
    learn().map(ExitCode::from).unwrap_or_else(|error| {
        let status = stop::classify(&error).0;
        output::aside(format_args!("{status}: {error:#}"));
        status.into()
    })
}
