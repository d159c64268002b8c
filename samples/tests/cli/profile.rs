//! `cudnn_profile`: its two notations, and its files.

use serde_json::json;

use crate::support::{Run, Sandbox, root, run};

#[test]
fn logs_of_two_versions_give_the_same_three_problems() {
    for log in [include_str!("../data/cudnn-9.19.log"), include_str!("../data/cudnn-9.29.log")] {
        let sandbox = Sandbox::new();
        sandbox.write("api.log", format!("the program's own output\n{log}").replace('\n', "\r\n"));
        let ran = sandbox.run("cudnn_profile --problems api.log --list");
        assert_eq!(ran.column("problems", "op"), ["fprop", "wgrad", "dgrad"]);
        assert_eq!(ran.column("problems", "dtype"), ["f16", "f32", "bf16"]);
        assert_eq!(ran.column("problems", "layout"), ["nhwc", "nchw", "nhwc"]);
        assert_eq!(ran.column("problems", "count"), [2, 1, 1]);
        assert_eq!(ran.column("problems", "groups"), [1, 2, 1]);
        assert_eq!(
            [&ran.json["problems"][2]["pad"], &ran.json["problems"][2]["post_pad"]],
            [&json!([1, 1]), &json!([0, 0])]
        );

        sandbox.write("cut.log", &log[..log.rfind("\"nodes\"").unwrap()]);
        assert_eq!(
            sandbox
                .run("cudnn_profile --problems cut.log --list")
                .says("cut.log: line")
                .list("problems")
                .len(),
            2
        );
    }
}

#[test]
fn descriptors_come_from_a_file_stdin_or_a_flag() {
    let (sandbox, shapes) = (Sandbox::new(), root().join("benchmarks/resnet50.txt"));
    let listed = run(&format!("cudnn_profile --list --op all --problems '{}'", shapes.display()));
    assert_eq!(listed.list("problems").len(), 24);
    assert_eq!(listed.json["problems"][0]["output"], json!([32, 64, 112, 112]));

    sandbox.write(
        "typed.txt",
        "\u{feff}\r\n\r\n# mine\r  MB32_IC3_IH224_OC64_KH7_SH2_PH3_n\"stem\"  \r\n",
    );
    let piped = Run::of(
        sandbox
            .command("cudnn_profile --list --problems -")
            .stdin(std::fs::File::open(sandbox.path("typed.txt")).unwrap()),
    );
    let flagged = run("cudnn_profile --list --problem mb32ic3ih224oc64kh7sh2ph3nstem");
    assert!(
        [piped, flagged].iter().all(|ran| ran.list("problems") == &listed.list("problems")[..1])
    );

    sandbox.write("bad.txt", "ic3ih8oc4kh3\n\n--dir=BWD_D\n");
    sandbox.run("cudnn_profile --list --problems bad.txt").is("invalid").because("line 3");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_log_that_cudnn_writes_now_replays_and_counts_other_graphs() {
    let sandbox = Sandbox::new();
    let mut lesson = sandbox.command(
        "run_conv_add_bias_activation --device h100 --pad 2,1 --post-pad 0,1 --stride 2,1",
    );
    let logged = Run::of(lesson.env("CUDNN_LOGLEVEL_DBG", "3").env("CUDNN_LOGDEST_DBG", "api.log"))
        .is("planned");
    let replayed = sandbox.run("cudnn_profile --problems api.log --list");
    assert!(
        replayed.list("problems").len() == 1 && replayed.json["other_graphs"].as_u64() > Some(0)
    );
    for key in ["op", "dtype", "layout", "input", "filter", "pad", "post_pad", "stride"] {
        assert_eq!(replayed.json["problems"][0][key], logged.json["problem"][key], "{key}");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn a_profile_lists_engines_and_names_stay_text_in_every_file() {
    let sandbox = Sandbox::new();
    sandbox.write("shapes.txt", "ic8ih8oc8kh3n\"=1+1,<script>x</script>\"\n");
    let ran = sandbox.run("cudnn_profile --device h100 --problems shapes.txt --csv p.csv --html p.html --write-errata e.json").is("planned");
    let result = &ran.json["results"][0];
    assert!(result["engines"][0]["engine"].is_number() && result["time_us"].is_null());

    let rows: Vec<_> = csv::Reader::from_path(sandbox.path("p.csv"))
        .unwrap()
        .records()
        .map(Result::unwrap)
        .collect();
    assert_eq!(
        (rows.len(), &rows[0][1]),
        (result["plans"].as_array().unwrap().len(), "'=1+1,<script>x</script>")
    );
    assert!(
        sandbox.read("p.html").contains("&lt;script&gt;x")
            && !sandbox.read("p.html").contains("<script>x")
    );
    sandbox.run("run_from_heuristics --device h100 --errata e.json").is("planned");
}
