//! The binaries, the smoke test and the documents stay in step.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use common::catalogue::{LESSONS, TOOLS};
use itertools::Itertools;

use crate::support::{Sandbox, in_parallel, root, run};

fn files_in(folder: &str) -> Vec<PathBuf> {
    fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn pages() -> Vec<(PathBuf, String)> {
    let files = ["", "docs", "docs/course"]
        .into_iter()
        .flat_map(files_in)
        .filter(|file| file.extension().is_some_and(|end| end == "md"));
    files.map(|file| (file.clone(), fs::read_to_string(file).unwrap())).collect()
}

fn links(text: &str) -> impl Iterator<Item = &str> {
    text.split("](")
        .skip(1)
        .filter_map(|rest| rest.split([')', '#']).next())
        .filter(|link| !link.starts_with("http"))
}

#[test]
fn every_binary_is_in_the_catalogue_and_has_examples_in_its_help() {
    let stem = |file: &PathBuf| file.file_stem().unwrap().to_str().unwrap().to_owned();
    let names: BTreeSet<String> =
        LESSONS.iter().map(|lesson| lesson.name).chain(TOOLS).map(Into::into).collect();
    let mut tools = files_in("samples/src/tools");
    tools.retain(|folder| folder.join("main.rs").exists());
    let tools = tools.iter().map(|folder| format!("cudnn_{}", stem(folder)));
    assert_eq!(
        BTreeSet::from_iter(files_in("samples/src/bin").iter().map(stem).chain(tools)),
        names
    );
    for name in names {
        let help = Sandbox::new().command(&format!("{name} --help")).output().unwrap().stdout;
        assert!(
            String::from_utf8(help).unwrap().contains(&format!("Examples:\n  {name}")),
            "{name}"
        );
    }
}

#[test]
fn the_course_and_the_smoke_test_have_every_lesson_in_order() {
    let names = LESSONS.iter().map(|lesson| lesson.name).collect_vec();
    assert_eq!(run("cudnn_smoke --list").list("samples")[..names.len()], names);
    let index = fs::read_to_string(root().join("docs/course/README.md")).unwrap();
    assert_eq!(
        links(&index)
            .filter_map(|link| link.strip_suffix(".md"))
            .filter(|page| names.contains(page))
            .unique()
            .collect_vec(),
        names
    );
    for name in names {
        let page = fs::read_to_string(root().join(format!("docs/course/{name}.md"))).unwrap();
        assert!(
            page.contains(&format!("cargo run --bin {name}"))
                && page.matches("<details>").count() == 2,
            "{name}"
        );
    }
}

#[test]
fn every_link_leads_to_a_file() {
    for (file, text) in pages() {
        links(&text).for_each(|link| {
            assert!(
                file.parent().map(|folder| folder.join(link)).as_deref().is_some_and(Path::exists),
                "{file:?}: {link}"
            )
        });
    }
}

/// A command that is meant to end badly says so, with a comment such as `# exit 77`.
#[test]
#[ignore = "needs cuDNN"]
fn the_documents_commands_end_as_they_say() {
    let count = AtomicUsize::new(0);
    in_parallel(pages(), |(file, text)| {
        let sandbox = Sandbox::new();
        std::os::unix::fs::symlink(root().join("benchmarks"), sandbox.path("benchmarks")).unwrap();
        let commands = text.lines().filter_map(|line| line.trim().strip_prefix("cargo run --bin "));
        let without_gpu = commands
            .filter(|command| !command.contains("# needs") && !command.contains("my_lesson"));
        let run = |command: &str| {
            let (command, comment) = command.split_once(" # ").unwrap_or((command, ""));
            // The end of a pipeline only picks from the output.
            let command = command.split(" 2>&1 | ").next().unwrap();
            let device = if command.contains("--device")
                || ["cudnn_doctor", "cudnn_learn"].iter().any(|name| command.contains(name))
            {
                ""
            } else {
                " --device h100"
            };
            let output =
                sandbox.command(&(command.replace(" -- ", " ") + device)).output().unwrap();
            let expected = comment
                .strip_prefix("exit ")
                .map_or(0, |rest| rest.split(' ').next().unwrap().parse().unwrap());
            assert_eq!(
                output.status.code(),
                Some(expected),
                "{file:?}: {command}\n{}",
                String::from_utf8_lossy(&output.stderr)
            );
        };
        count.fetch_add(without_gpu.map(run).count(), Ordering::Relaxed);
    });
    assert!(count.into_inner() > 2 * LESSONS.len());
}
