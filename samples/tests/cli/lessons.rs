//! What each lesson does on the host and on device profiles.

use std::fs::File;
use std::process::Stdio;

use common::catalogue::{Entry, LESSONS, Least};
use cudnn::DeviceProfile;
use itertools::{Itertools, iproduct};
use serde_json::json;

use crate::support::{Run, Sandbox, in_parallel, run};

const KEYS: [&str; 9] = [
    "schema",
    "sample",
    "status",
    "reason",
    "environment",
    "problem",
    "plans",
    "chosen",
    "comparisons",
];

/// They run cuDNN's direct calls or our own kernels, which need a GPU.
const WITHOUT_PLANS: [&str; 2] = ["run_b2b_causal_conv1d", "run_causal_conv1d_stream"];

#[test]
fn every_lesson_runs_on_the_host_and_says_that_no_gpu_was_tested() {
    in_parallel(LESSONS, |lesson| {
        let ran = run(&format!("{} --device host", lesson.name)).is("host_only");
        assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
        assert!(ran.stderr.trim_end().ends_with("No GPU was tested."), "{}", ran.stderr);
        assert!(
            KEYS.iter().all(|key| ran.json.get(key).is_some()) && ran.json["sample"] == lesson.name
        );
        assert_eq!((&ran.json["verified"], &ran.json["time_us"]), (&json!(0), &json!(null)));
    });
}

#[test]
fn flags_are_read_as_people_type_them() {
    let ran = run(
        "run_from_heuristics --device HOST --input 2x6x9x8 --filter 4,3,3,2 --pad 2,1 --post-pad 0 --stride 2 --dtype Half --layout NCHW --op wgrad",
    );
    let expected = json!({"op": "wgrad", "dtype": "f16", "layout": "nchw", "mode": "correlation", "groups": 2,
        "input": [2, 6, 9, 8], "filter": [4, 3, 3, 2], "output": [2, 4, 5, 4],
        "pad": [2, 1], "post_pad": [0, 0], "stride": [2, 2], "dilation": [1, 1]});
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&ran.json["problem"][key], value, "{key}");
    }
}

#[test]
fn pytorchs_names_are_understood() {
    let ran = run("run_from_cudnn_get --device cpu --dtype torch.bfloat16 --layout channels_last")
        .is("host_only");
    assert_eq!([&ran.json["problem"]["dtype"], &ran.json["problem"]["layout"]], ["bf16", "nhwc"]);
}

#[test]
fn a_dump_is_the_same_in_every_layout_and_loads_again() {
    let sandbox = Sandbox::new();
    let lesson = "run_from_heuristics --device host --input 2,3,6,5 --filter 4,3,3,3";
    for flags in [
        "--dump first --seed 7",
        "--dump other --seed 7 --layout nchw",
        "--dump loaded --load first",
        "--dump fresh",
    ] {
        sandbox.run(&format!("{lesson} {flags}")).is("host_only");
    }
    let [first, other, loaded, fresh] = ["first", "other", "loaded", "fresh"]
        .map(|folder| std::fs::read(sandbox.path(folder).join("y.npy")).unwrap());
    assert!(first == other && first == loaded && first != fresh);
    sandbox.run("run_from_heuristics --device host --load first").is("invalid").because("x.npy");
}

/// The lessons that are one graph of cuDNN's precompiled engines, and have a problem of NVIDIA's.
fn of_nvidias() -> impl Iterator<Item = &'static Entry> {
    let ours = ["run_numerics", "run_serialized_plan"];
    LESSONS.iter().filter(move |lesson| lesson.least == Least::ANY && !ours.contains(&lesson.name))
}

#[test]
#[ignore = "needs cuDNN"]
fn every_lesson_plans_on_every_profile_or_the_catalogue_says_why_not() {
    in_parallel(iproduct!(LESSONS, DeviceProfile::BUNDLED), |(lesson, profile)| {
        let line = format!("{} --device {}", lesson.name, profile.name);
        let ran = run(&line).says("No GPU was tested.");
        if WITHOUT_PLANS.contains(&lesson.name) {
            return drop(ran.is("host_only"));
        }
        let is_below = ran.json["environment"]["arch"].as_u64().unwrap() < lesson.least.arch.into();
        if is_below && ran.json["status"] != "planned" {
            return drop(ran.is("skipped").because("cuDNN has no plan"));
        }
        let ran = ran.is("planned").says(lesson.gpu_adds);
        let outcome = &ran.plan(ran.chosen())["outcome"];
        assert!(outcome == "built" || outcome == "offered", "{line}: {outcome}");
        assert!(ran.column("plans", "time_us").iter().all(|time| time.is_null()));
    });
}

#[test]
#[ignore = "needs cuDNN"]
fn a_compiled_config_is_offered_and_a_refused_graph_has_cudnns_reasons() {
    let ran = run("run_fused_epilogues --device h100").is("planned");
    assert_eq!(ran.plan(ran.chosen())["outcome"], "offered");
    let refused = run("run_fused_epilogues --device a100 --dtype f8").is("skipped");
    assert!(refused.json["reason"].as_str().unwrap().lines().count() > 2);
    refused.because("with a plan is: ");
}

#[test]
#[ignore = "needs cuDNN"]
fn nvidias_problems_plan_with_a_flipped_filter() {
    let scenarios = of_nvidias().collect_vec();
    assert_eq!(scenarios.len(), 10);
    in_parallel(scenarios, |lesson| {
        let ran = run(&format!("{} --device a100 --preset nvidia", lesson.name)).is("planned");
        assert_eq!(ran.json["problem"]["mode"], "convolution");
    });
}

#[test]
#[ignore = "needs cuDNN"]
fn a_graph_with_no_plan_names_the_nearest_that_has_one() {
    for name in ["run_from_heuristics", "run_causal_conv1d", "cudnn_profile"] {
        let skipped = run(&format!("{name} --device t4 --dtype bf16")).is("skipped");
        let (_, nearest) =
            skipped.json["reason"].as_str().unwrap().split_once("with a plan is: ").unwrap();
        run(&format!("{name} --device t4 {}", nearest.lines().next().unwrap())).is("planned");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn an_engine_and_its_knobs_are_chosen_or_refused_with_what_is_allowed() {
    let lesson = "run_from_global_index --device h100";
    let first = run(lesson).is("planned");
    let plan = first.plan(first.chosen());
    let (engine, (knob, value)) =
        (&plan["engine"], plan["knobs"].as_object().unwrap().iter().next().unwrap());
    assert_eq!(
        run(&format!("{lesson} --engine {engine} --knob k{knob}={value}")).chosen(),
        first.chosen()
    );
    run(&format!("{lesson} --engine {engine} --knob k{knob}=99999")).is("invalid").because("..");
    let compiled = first.json["details"]["engines"]
        .as_array()
        .unwrap()
        .iter()
        .find(|engine| engine["notes"].to_string().contains("RUNTIME_COMPILATION"));
    run(&format!("{lesson} --engine {}", compiled.unwrap()["engine"]))
        .is("skipped")
        .because("other values from: ");
    run(&format!("{lesson} --engine 99999")).is("invalid").because("These accept it");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_saved_config_runs_again_and_is_flagged_elsewhere() {
    let sandbox = Sandbox::new();
    let lesson = |flags: &str| sandbox.run(&format!("run_with_external_config {flags}"));
    let saved = lesson("--device h100 --save-config c.json").is("planned");
    let again = lesson("--device h100 --config c.json").is("planned");
    assert!(again.chosen() == saved.chosen() && again.list("warnings").is_empty());
    assert_eq!(
        lesson(&format!("--device h100 --plan {}", saved.chosen())).chosen(),
        saved.chosen()
    );
    lesson("--device h200 --config c.json").says("it was made for a device profile of NVIDIA H100");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_saved_plan_is_refused_when_damaged_or_foreign() {
    let sandbox = Sandbox::new();
    let lesson = |flags: &str| sandbox.run(&format!("run_serialized_plan {flags}"));
    let saved = lesson("--device h100 --save-plan p.json").is("planned");
    assert_eq!(lesson("--device h100 --load-plan p.json").is("planned").chosen(), saved.chosen());
    lesson("--device a100 --load-plan p.json").is("invalid").because("it was made for");
    lesson("--device h100 --load-plan p.json --pad 0").is("invalid").because("another problem");
    sandbox.write("p.json", sandbox.read("p.json").replace("CUDNN_DATA_HALF", "CUDNN_DATA_INT8"));
    lesson("--device h100 --load-plan p.json").is("invalid").because("checksum");
}

#[test]
#[ignore = "needs cuDNN"]
fn errata_apply_in_every_lesson_by_flag_or_variable() {
    in_parallel(LESSONS, |lesson| {
        let (sandbox, line) = (Sandbox::new(), format!("{} --device h100", lesson.name));
        sandbox.write("none.json", r#"{"version": 1, "rules": []}"#);
        sandbox.write("cut.json", r#"{"version": 1, "rules": ["#);
        sandbox.run(&format!("{line} --errata cut.json")).is("invalid").because("cut.json");
        let first = sandbox.run(&format!("{line} --errata none.json"));
        if WITHOUT_PLANS.contains(&lesson.name) {
            return assert!(first.list("plans").is_empty());
        }
        let (operation, _) = first.chosen().rsplit_once("_eng").unwrap();
        let rule = json!({"operation": operation, "engine": first.plan(first.chosen())["engine"]});
        sandbox.write(
            "e.json",
            format!("\u{feff}{:#}", json!({"version": 1, "rules": [rule]})).replace('\n', "\r\n"),
        );
        let mut by_variable = sandbox.command(&line);
        let by_variable = Run::of(
            by_variable
                .env("CUDNN_ERRATA_JSON_FILE", "e.json")
                .env("XDG_CACHE_HOME", sandbox.path("other")),
        );
        for ran in [by_variable, sandbox.run(&format!("{line} --errata e.json"))] {
            assert_ne!(ran.json["chosen"], first.chosen(), "{line}");
            assert_eq!(ran.plan(first.chosen())["outcome"], "blocked", "{line}");
        }
    });
}

#[test]
#[ignore = "needs cuDNN"]
fn a_workspace_limit_filters_and_says_so() {
    let ran =
        run("run_from_heuristics --device h100 --layout nchw --max-workspace 0").is("planned");
    let (over, within): (Vec<_>, Vec<_>) =
        ran.list("plans").iter().partition(|plan| plan["workspace_bytes"].as_u64() > Some(0));
    assert!(
        !over.is_empty()
            && over.iter().all(|plan| plan["outcome"] == "filtered" && plan["reason"].is_string())
    );
    assert!(within.contains(&ran.plan(ran.chosen())));
}

#[test]
#[ignore = "needs cuDNN"]
fn a_trace_names_calls_attributes_and_tensors() {
    run("run_from_heuristics --device h100 --trace")
        .is("planned")
        .says("cudnnBackendFinalize")
        .says("TENSOR_STRIDES")
        .says("TENSOR x");
    let mut unheard = Sandbox::new().command("run_dp4a --device h100 --trace");
    assert!(
        unheard
            .current_dir("/")
            .stdout(Stdio::null())
            .stderr(File::create("/dev/full").unwrap())
            .status()
            .unwrap()
            .success()
    );
}

#[test]
#[ignore = "needs cuDNN"]
fn causal_providers_that_need_a_gpu_are_skipped_on_a_profile() {
    assert_eq!(
        run("run_causal_conv1d --device h100 --layout nwh").is("planned").json["provider"],
        "graph"
    );
    run("run_causal_conv1d --device h100 --provider cudnn").is("skipped").because("native");
    run("run_causal_conv1d --device h100 --provider native").is("skipped").because("needs a GPU");
    run("run_b2b_causal_conv1d --device h100 --bench").is("skipped").because("needs a GPU");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_profile_shows_each_formats_error_and_no_misleading_time() {
    let shown = run("run_numerics --device h100").is("planned").stderr;
    for (format, expected) in
        [("f32", 4e-7), ("tf32", 2.9e-4), ("f16", 2.1e-4), ("bf16", 1.7e-3), ("f8", 2.6e-2)]
    {
        let row = shown.lines().find(|line| line.split(' ').next() == Some(format)).unwrap();
        let error: f64 = row.rsplit(' ').next().unwrap().parse().unwrap();
        assert!((0.3..1.2).contains(&(error / expected)), "{row}");
    }
    let saved = run("run_serialized_plan --device h100").says("gains no time").stderr;
    assert!(!saved.contains(" ms") && !saved.contains("µs"), "{saved}");
}

#[test]
#[ignore = "needs cuDNN"]
fn outputs_are_short_and_a_cache_hit_explains_its_table() {
    for line in
        ["run_conv_add_bias_activation_with_cudnn_find --max-workspace 0", "run_from_global_index"]
    {
        assert!(run(&format!("{line} --device h100")).stderr.lines().count() < 40, "{line}");
    }
    let sandbox = Sandbox::new();
    sandbox.run("run_from_heuristics --device h100").says("look-up: miss");
    sandbox.run("run_from_heuristics --device h100").says("so the table has no other");
}

#[test]
fn a_bad_stream_is_named() {
    for (flags, words) in [
        ("--width 9", "--width"),
        ("--lengths 0,0 --steps 0", "0 tokens"),
        ("--lengths 18446744073709551615,5", "tokens"),
        ("--steps 99999999", "--steps 99999999"),
        ("--op backward", "--steps 0"),
        ("--dim 0", "dim"),
        ("--dtype i8", "i8"),
    ] {
        run(&format!("run_causal_conv1d_stream --device host {flags}"))
            .is("invalid")
            .because(words);
    }
}
