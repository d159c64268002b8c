//! The lessons and tools on a real GPU. Each binary checks its own numbers; these check the rest.

use itertools::iproduct;

use crate::support::{Run, Sandbox, in_parallel, run};

fn all_pass(lines: impl IntoIterator<Item = String>) {
    in_parallel(lines, |line| drop(run(&format!("{line} --device 0")).is("passed")));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_the_smoke_test_passes_and_fails_without_a_visible_gpu() {
    run("cudnn_smoke --device 0").is("passed");
    Run::of(Sandbox::new().command("cudnn_smoke").env("CUDA_VISIBLE_DEVICES", ""))
        .is("unavailable")
        .because("no_device");
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_every_kind_of_convolution_passes() {
    let formats = iproduct!(["fprop", "dgrad", "wgrad"], ["f32", "f16"], ["nchw", "nhwc"]);
    let formats =
        formats.map(|(op, dtype, layout)| format!("--op {op} --dtype {dtype} --layout {layout}"));
    let shapes = [
        "--input 2,32,14,14 --filter 64,8,3,3",
        "--dilation 2",
        "--input 4,16,99 --filter 8,16,5",
        "--input 2,8,6,7,8 --filter 8,8,3,3,3",
        "--dtype f64",
    ];
    all_pass(
        formats.chain(shapes.map(Into::into)).map(|flags| format!("run_from_heuristics {flags}")),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_find_executes_the_plan_that_won() {
    for sampling in ["once", "median-of-three", "until-stable"] {
        let ran =
            run(&format!("run_from_cudnn_find --device 0 --sampling {sampling}")).is("passed");
        let least =
            ran.column("plans", "time_us").iter().filter_map(|time| time.as_f64()).reduce(f64::min);
        assert_eq!(ran.json["details"]["winner"], ran.chosen());
        assert_eq!(ran.plan(ran.chosen())["time_us"].as_f64(), least);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_graphs_and_our_kernels_pass_on_awkward_causal_shapes() {
    let shapes = [
        "--width 2 --activation identity",
        "--width 7 --dim 33 --seq-len 101 --dtype f32",
        "--width 128 --seq-len 50",
        "--batch 1 --dim 1 --seq-len 1",
    ];
    let lines = iproduct!(["graph", "native --deterministic"], ["ncw", "nwh"], shapes);
    all_pass(lines.map(|(provider, layout, shape)| {
        format!("run_causal_conv1d --provider {provider} --layout {layout} {shape}")
    }));
    all_pass(["run_b2b_causal_conv1d --provider native --deterministic".into()]);
}

/// Every call in every type, and each width, activation and awkward size with both layouts.
#[test]
#[ignore = "needs a GPU, cuDNN 9.24 and a CUDA toolkit"]
fn on_gpu_direct_causal_calls_pass_on_a_covering_set() {
    let library = std::env::var("CUDNN_TEST_CAUSAL_LIB")
        .map_or(String::new(), |file| format!("--causal-lib '{file}'"));
    let cases = [
        "--dtype f32 --width 2 --activation identity --dim 33 --seq-len 101",
        "--dtype f16 --width 4 --activation silu",
        "--dtype bf16 --width 7 --activation silu --dim 5 --seq-len 3",
        "--dtype f16 --width 128 --activation identity --dim 16 --seq-len 100",
    ];
    let plain = iproduct!(["ncw", "nwh"], cases)
        .map(|(layout, case)| format!("run_causal_conv1d --layout {layout} {case}"));
    let blocks =
        ["f32", "f16", "bf16"].map(|dtype| format!("run_b2b_causal_conv1d --dtype {dtype}"));
    all_pass(plain.chain(blocks).map(|line| format!("{line} --provider cudnn {library}")));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_sweep_and_a_soak_check_many_results() {
    let ran = run("cudnn_smoke --device 0 --level full --soak 2s --only sweep-wgrad-f16-nhwc,soak")
        .is("passed");
    assert!(
        ran.column("results", "status") == ["passed"; 2]
            && ran.json["checked_plans"].as_u64() > Some(10)
    );
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_tuned_winner_runs_from_its_tag_and_is_cached_and_plotted() {
    let (sandbox, problem) =
        (Sandbox::new(), "--device 0 --input 8,3,64,64 --filter 32,3,7,7 --pad 3 --stride 2");
    let ran = sandbox
        .run(&format!("cudnn_profile {problem} --tune 1 --advise --html p.html"))
        .is("passed");
    let result = &ran.json["results"][0];
    assert!(result["advice"][2]["gain"].is_number());
    let (chosen, claimed) =
        (result["chosen"].as_str().unwrap(), result["time_us"].as_f64().unwrap());
    let again = sandbox.run(&format!(
        "run_with_external_config {problem} --op fprop --dtype f16 --layout nhwc --plan {chosen}"
    ));
    assert_eq!(again.is("passed").chosen(), chosen);
    let plans = result["plans"].as_array().unwrap();
    let winner = plans.iter().find(|plan| plan["tag"] == chosen).unwrap();
    assert!(
        winner["outcome"] == "passed" && claimed > 0.0 && result["tuned_plans"].as_u64() > Some(0)
    );
    assert!(sandbox.read("p.html").contains("<circle"));
    assert_eq!(
        sandbox
            .run(&format!("run_from_heuristics {problem} --expect-in-cache"))
            .is("passed")
            .chosen(),
        result["chosen"]
    );
}

/// On these, compiled engines with random knobs hang the GPU or compile for over a minute.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_tuning_keeps_clear_of_knobs_that_never_end() {
    let problems = "--problem mb32ic128ih56oc128kh3sh2ph1 --problem mb1ic256ih14oc256kh3ph1";
    let ran =
        run(&format!("cudnn_profile --device 0 {problems} --op all --tune 2 --time-limit 20"))
            .is("passed");
    assert!(ran.column("results", "tuned_plans").iter().all(|count| count.as_u64() > Some(0)));
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_avoid_compiling_compiles_only_a_main_graph_that_has_no_other_plan() {
    let compiled = |plans: &serde_json::Value| {
        let is_compiled = |plan: &&serde_json::Value| {
            plan["outcome"] == "passed" && plan["notes"].to_string().contains("RUNTIME_COMPILATION")
        };
        plans.as_array().unwrap().iter().filter(is_compiled).count()
    };
    for (lesson, count) in [("run_from_heuristics", 0), ("run_fused_epilogues", 1)] {
        let ran = run(&format!("{lesson} --device 0 --avoid-compiling")).is("passed");
        assert_eq!(compiled(&ran.json["plans"]), count, "{lesson}");
        assert!(ran.column("comparisons", "plans").into_iter().all(|plans| compiled(plans) == 0));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_saved_profile_plans_like_its_gpu() {
    let sandbox = Sandbox::new();
    let doctor = sandbox.run("cudnn_doctor --save-profile mine.json").is("healthy");
    let planned = sandbox.run("run_from_heuristics --device mine.json").is("planned");
    assert_eq!(planned.json["environment"]["device"], doctor.json["gpus"][0]["name"]);
}
