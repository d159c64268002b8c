//! No file is dropped or overwritten in silence, and no limit ends a run without a report.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;

use common::numbers::dims::Layout;
use common::numbers::dtype::DType;
use itertools::iproduct;
use serde_json::json;
use verify::npy;

use crate::support::{Run, Sandbox, in_parallel, released, run};

fn rule(engine: &serde_json::Value) -> String {
    let rule = json!({"rule_id": "mine", "operation": "ConvFwd", "engine": engine});
    json!({"version": 1, "rules": [rule]}).to_string()
}

#[test]
fn an_output_is_never_an_input_or_another_output() {
    let sandbox = Sandbox::new();
    fs::copy(released("report.json"), sandbox.path("mine")).unwrap();
    fs::hard_link(sandbox.path("mine"), sandbox.path("link")).unwrap();
    let before = sandbox.read("mine");
    for line in [
        "cudnn_smoke --baseline mine --junit ./mine",
        "cudnn_smoke --errata=link --junit=mine",
        "cudnn_profile --device mine --html mine",
        "cudnn_profile --problems mine --write-errata link",
        "cudnn_profile --csv new --cache ./new",
        "run_from_heuristics --errata mine --cache mine",
        "run_with_external_config --config mine --save-config mine",
        "run_serialized_plan --device mine --save-plan mine",
    ] {
        sandbox.run(line).is("invalid").because("named for two things");
        assert_eq!(sandbox.read("mine"), before, "{line}");
    }
}

#[test]
fn an_output_is_never_what_stdin_reads() {
    let sandbox = Sandbox::new();
    sandbox.write("in.txt", "--input 1,4,9,9 --filter 4,4,3,3\n");
    for (input, output) in [("-", "--csv"), ("-", "--html"), ("/dev/stdin", "--csv")] {
        let line =
            format!("cudnn_profile --device host --problems {input} {output} in.txt <in.txt");
        Run::of(&mut sandbox.shell("", &line)).is("invalid");
        assert!(sandbox.read("in.txt").starts_with("--input"));
    }
}

#[test]
fn a_run_that_does_not_start_leaves_no_green_report() {
    for flags in ["--no-such-flag", "--only nothing", "--errata missing.json"] {
        let sandbox = Sandbox::new();
        sandbox.write("j.xml", "<testsuites failures=\"0\" errors=\"0\"/>");
        sandbox.run(&format!("cudnn_smoke --junit j.xml {flags}")).is("invalid");
        assert!(sandbox.read("j.xml").contains("errors=\"1\""), "{flags}");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn the_profiler_withdraws_its_own_reports_and_no_other_file() {
    let (sandbox, line) = (Sandbox::new(), "cudnn_profile --device h100 --html p.html --csv p.csv");
    sandbox.run(line).is("planned");
    sandbox.run(&format!("{line} --load missing")).is("invalid").because("missing");
    assert!(
        sandbox.read("p.html").contains("invalid") && sandbox.read("p.csv").lines().count() == 1
    );
    sandbox.write("p.csv", "my,own");
    sandbox.run(&format!("{line} --dtype f17")).is("invalid");
    assert_eq!(sandbox.read("p.csv"), "my,own");
}

#[test]
fn text_that_cannot_be_written_is_exit_2() {
    let lines = ["run_dp4a --device host", "run_imma --help", "cudnn_smoke --list"];
    for line in lines.into_iter().chain(["cudnn_profile --list", "cudnn_doctor --cudnn ."]) {
        let (sandbox, full) = (Sandbox::new(), File::create("/dev/full").unwrap());
        let ended = sandbox.command(line).stdout(full).output().unwrap();
        assert_eq!(ended.status.code(), Some(2), "{line}");
    }
}

#[test]
fn every_file_of_problems_is_read() {
    let sandbox = Sandbox::new();
    sandbox.write("a.txt", "ic1oc1ih8kh3");
    sandbox.write("api.log", include_str!("../data/cudnn-9.29.log"));
    let ran =
        sandbox.run("cudnn_profile --list --problems a.txt --problems api.log --problems api.log");
    assert_eq!(ran.column("problems", "count"), [1, 4, 2, 2]);
    run("run_dp4a --device host --load a --load b").says("--load is repeated");
}

#[test]
#[ignore = "needs cuDNN"]
fn every_errata_file_applies_and_written_errata_keep_their_rules() {
    let (sandbox, line) = (Sandbox::new(), "--device h100 --dtype f32 --layout nchw");
    let first = sandbox.run(&format!("run_from_cudnn_get {line}"));
    let engines = first.column("plans", "engine");
    let other = engines.iter().find(|engine| **engine != engines[0]).unwrap();
    sandbox.write("a.json", rule(engines[0]));
    sandbox.write("b.json", rule(other));
    let ran = sandbox.run(&format!("run_from_cudnn_get {line} --errata a.json --errata b.json"));
    for plan in ran.list("plans") {
        let is_named = [engines[0], other].contains(&&plan["engine"]);
        assert_eq!(plan["outcome"] == "blocked", is_named, "{plan}");
    }

    sandbox.run(&format!("cudnn_profile {line} --write-errata a.json")).is("planned");
    assert_eq!(sandbox.read("a.json"), rule(engines[0]));
    for _ in 0..2 {
        sandbox
            .run(&format!("cudnn_profile {line} --errata b.json --write-errata a.json"))
            .is("planned");
        assert_eq!(sandbox.read("a.json").matches("\"mine\"").count(), 2);
    }
    sandbox.write("thesis.txt", "Chapter 1");
    sandbox.run(&format!("cudnn_profile {line} --write-errata thesis.txt")).is("invalid");
    assert_eq!(sandbox.read("thesis.txt"), "Chapter 1");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_pipe_serves_the_children_too() {
    let inputs = format!(
        "--errata <(echo '{}') --device <(cat {:?})",
        rule(&json!(999)),
        released("profile.json")
    );
    in_parallel(
        ["cudnn_smoke --only run_dp4a,run_imma", "cudnn_profile", "run_serialized_plan"],
        |line| {
            Run::of(&mut Sandbox::new().shell("", &format!("{line} {inputs}"))).is("planned");
        },
    );
}

#[test]
#[ignore = "needs cuDNN"]
fn a_cache_that_another_process_has_locked_costs_a_warning() {
    let sandbox = Sandbox::new();
    let lock = File::create(sandbox.path("plans.json.lock")).unwrap();
    lock.lock().unwrap();
    sandbox
        .run("run_from_heuristics --device h100 --cache plans.json")
        .is("planned")
        .says("keeps it locked");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_files_name_need_not_be_utf_8() {
    let (sandbox, name) = (Sandbox::new(), OsStr::from_bytes(b"pl\xE4ne.json"));
    for line in [
        "run_serialized_plan --device h100 --save-plan",
        "run_with_external_config --device h100 --save-config",
        "run_with_external_config --device h100 --config",
    ] {
        Run::of(sandbox.command(line).arg(name)).is("planned");
    }
}

#[test]
fn loaded_values_that_do_not_fit_their_type_are_counted() {
    for (dtype, [x, w], warning) in [
        ("f16", [300.0, 300.0], "results in y overflow f16"),
        ("f16", [1e-9, 1.0], "16 of 16 values of x are too small"),
        ("f16", [1e-5, 1e-5], "results in y are too small for f16"),
        ("i8", [1.5, 1.0], "16 of 16 values of x have fractions"),
    ] {
        let sandbox = Sandbox::new();
        for (name, value) in [("x", x), ("w", w)] {
            let storage = Layout::Nchw.spec(DType::F32, &[4, 4, 1, 1]).into();
            npy::write(&sandbox.path(&format!("in/{name}.npy")), &storage, &[value; 16]).unwrap();
        }
        let problem = format!("--input 4,4,1,1 --filter 4,4,1,1 --dtype {dtype}");
        let ran = sandbox.run(&format!("run_from_heuristics --device host --load in {problem}"));
        assert!(ran.is("host_only").json["warnings"].to_string().contains(warning), "{warning}");
    }
}

/// An abort would print no JSON. Somewhere in these steps each lesson starts to fit.
#[test]
fn under_any_memory_limit_a_lesson_runs_or_is_refused() {
    let lessons = [
        "run_b2b_causal_conv1d --batch 4",
        "run_training_step --input 8,8,128,128 --filter 8,8,1,1",
        "run_conv_add_bias_activation --input 16,8,128,128 --filter 16,8,1,1",
    ];
    for line in lessons {
        let status = |mebibytes: u64| {
            let sandbox = Sandbox::new();
            let limit = format!("ulimit -d {};", mebibytes << 10);
            let mut command = sandbox.shell(&limit, &format!("{line} --device host"));
            Run::of(command.env("RAYON_NUM_THREADS", "2")).json["status"].take()
        };
        let first_fit = (100..1500).step_by(25).map(status).position(|status| status != "invalid");
        assert!(first_fit > Some(0) && status(1500) == "host_only", "{line}");
    }
    let large = "run_from_heuristics --device host --input 256,64,112,112 --filter 64,64,1,1";
    Run::of(&mut Sandbox::new().shell("ulimit -v 2000000;", large))
        .is("invalid")
        .because("ulimit -v");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_library_that_does_not_fit_under_a_limit_is_not_called_damaged() {
    in_parallel(
        iproduct!(["cudnn_doctor --no-gpu", "run_dp4a --device h100"], [500_000, 900_000]),
        |(line, kib)| {
            let ran = Run::of(&mut Sandbox::new().shell(&format!("ulimit -v {kib};"), line));
            ran.is("unavailable").because("memory_limit");
        },
    );
}
