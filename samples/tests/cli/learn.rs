//! The exercises, and the pictures of graphs.

use std::process::Command;

use exercises::ALL;

use crate::support::{Sandbox, bin_dir, in_parallel, root};

/// It needs the real home, where Cargo lives.
fn learn(argument: &str) -> (Option<i32>, String) {
    let output = Command::new(bin_dir().join("cudnn_learn"))
        .arg(argument)
        .current_dir(root())
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
#[ignore = "needs cuDNN"]
fn every_model_answer_is_solved() {
    let (code, text) = learn("--solutions");
    assert_eq!((code, text.matches("H100").count()), (Some(0), ALL.len()), "{text}");
}

#[test]
#[ignore = "needs cuDNN, and exercises that nobody has begun"]
fn as_given_every_exercise_fails_and_says_what_differs() {
    let differences = [
        "x[0, 1, 0, 0] at element 30",
        "Your y is 2×16×8×10",
        "Your y is 2×16×20×20",
        "Your w is 16×32×3×3",
        "bias is never read",
        "object to the layout",
        "todo!()",
        "w[0, 1, 0] at element 64",
        "kind Layer",
        "see 64 of the 64 keys",
        "NONDETERMINISTIC",
        "wgrad-uneven-padding",
    ];
    in_parallel(itertools::zip_eq(ALL, differences), |(exercise, difference)| {
        let (code, text) = learn(exercise.name);
        assert!(code == Some(1) && text.contains(difference), "{text}");
    });
}

#[test]
fn an_unknown_exercise_is_refused_and_the_list_has_all() {
    assert_eq!(learn("13").0, Some(2));
    let (code, text) = learn("--list");
    assert!(code == Some(0) && ALL.iter().all(|exercise| text.contains(exercise.name)), "{text}");
}

#[test]
fn a_lesson_draws_its_graph_with_what_is_virtual() {
    let sandbox = Sandbox::new();
    let draw = |file: &str| {
        sandbox
            .command(&format!("run_conv_add_bias_activation --device host --draw {file}"))
            .output()
            .unwrap()
            .status
            .code()
    };
    assert_eq!([draw("graph.svg"), draw("graph.svg/inside.svg")], [Some(0), Some(2)]);
    let picture = sandbox.read("graph.svg");
    assert_eq!(
        ["input", "virtual", "output"]
            .map(|class| picture.matches(&format!("<rect class=\"{class}\"")).count()),
        [4, 3, 1]
    );
}

#[test]
fn the_courses_pictures_are_what_the_code_draws() {
    let sandbox = Sandbox::new();
    let script = format!("{} .", root().join("scripts/draw_course.py").display());
    for line in [&script, "run_conv_add_bias_activation --device host --draw fusion.svg"] {
        assert!(sandbox.command(line).output().unwrap().status.success(), "{line}");
    }
    for file in std::fs::read_dir(root().join("docs/course/pictures")).unwrap().map(Result::unwrap)
    {
        let name = file.file_name().into_string().unwrap();
        assert!(sandbox.read(&name) == files::read_text(&file.path()).unwrap(), "{name} is stale");
    }
}
