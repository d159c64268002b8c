//! Bad arguments and files end in exit 2, with a message that names the value.

use std::io::Write;

use common::catalogue::{LESSONS, TOOLS};
use flate2::{Compression, write::GzEncoder};

use crate::support::{Run, Sandbox, run};

#[test]
fn every_binary_with_a_report_gives_an_unknown_flag_as_json() {
    for name in
        LESSONS.iter().map(|lesson| lesson.name).chain(TOOLS).filter(|name| *name != "cudnn_learn")
    {
        run(&format!("{name} --no-such-flag")).is("invalid").because("--no-such-flag");
    }
}

#[test]
fn bad_values_are_named() {
    for (line, words) in [
        ("run_from_heuristics --input 0,4,9,9 --filter 4,4,3,3", "0,4,9,9"),
        ("run_from_heuristics --input 1,4,9,9", "come together"),
        ("run_from_heuristics --input 1,5,9,9 --filter 4,4,3,3", "5 channels"),
        ("run_from_heuristics --input 1,4,2,2 --filter 4,4,3,3", "larger than the padded image"),
        (
            "run_from_heuristics --input 99999999999999999999,4,9 --filter 4,4,3",
            "99999999999999999999",
        ),
        ("run_from_heuristics --input 4096,4096,4096,4096 --filter 1,4096,1,1", "memory"),
        ("run_from_heuristics --dtype f17", "bf16"),
        ("run_from_heuristics --max-workspace lots", "256MiB"),
        ("run_from_heuristics --errata missing.json", "missing.json"),
        ("run_from_heuristics --load missing", "missing"),
        ("run_from_heuristics --device h1000", "h100"),
        ("run_from_global_index --knob NO_SUCH=1", "NO_SUCH"),
        ("run_with_external_config --plan nonsense", "nonsense"),
        ("cudnn_profile --device h100 --csv same --html same", "named for two things"),
        ("cudnn_profile --time-limit 0", "no time"),
        ("cudnn_profile --tune 1", "--device host"),
        ("cudnn_profile --device h100 --csv /dev/null/plans.csv", "plans.csv: cannot write"),
        ("run_attention --batch 2 --lengths 0,0", "at least one sequence"),
        ("run_dp4a --alpha nan", "alpha"),
        ("run_imma --layout nhwc", "nchw32"),
        ("run_causal_conv1d --width 257", "width is 257"),
        ("run_causal_conv1d --seq-len 0", "seq-len is 0"),
        ("run_causal_conv1d --dtype f64", "f32, f16 and bf16"),
        ("run_causal_conv1d --bench --width 3", "--bench"),
        ("run_causal_conv1d --batch 2000000000 --dim 2000000000 --seq-len 2000000000", "overflow"),
        ("run_b2b_causal_conv1d --proj-width 33", "proj-width is 33"),
    ] {
        let (name, flags) = line.split_once(' ').unwrap();
        run(&format!("{name} --device host {flags}")).is("invalid").because(words);
    }
}

#[test]
fn a_full_disk_or_a_missing_tmpdir_is_no_pass_and_no_wrong_result() {
    let sandbox = Sandbox::new();
    let mut list = sandbox.command("cudnn_profile --list --json");
    assert_eq!(
        list.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap().status.code(),
        Some(2)
    );
    let mut smoke = sandbox.command("cudnn_smoke --device host");
    Run::of(smoke.env("TMPDIR", "missing")).is("unavailable").because("TMPDIR");
}

#[test]
fn errata_are_never_half_applied() {
    let sandbox = Sandbox::new();
    let rules = r#"[{"operation": "ConvFwd", "engine": 1}, {"rule_id": "mine", "operation": "ConvFwd", "engine": 2, "knobs": "k2=1"}]"#;
    sandbox.write("e.json", format!(r#"{{"version": 1, "rules": {rules}}}"#));
    for name in ["block_using_errata", "run_causal_conv1d", "cudnn_profile", "cudnn_smoke"] {
        sandbox
            .run(&format!("{name} --device host --errata e.json"))
            .is("invalid")
            .because("mine")
            .because("knobs");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn a_damaged_profile_or_one_too_small_for_the_problem_is_refused() {
    let sandbox = Sandbox::new();
    let whole = cudnn::DeviceProfile::BUNDLED[0].json;
    for text in ["", "{}", "[1]", &whole[..200], &whole.replace("2147483647", "null")] {
        sandbox.write("gpu.json", text);
        sandbox.run("run_from_heuristics --device gpu.json").is("invalid").because("gpu.json");
    }
    run("run_from_heuristics --device t4 --input 64,1024,512,512 --filter 8,1024,1,1")
        .is("invalid")
        .because("Tesla T4 has");
}

#[test]
fn a_small_file_that_stands_for_gigabytes_is_refused_under_a_memory_limit() {
    let sandbox = Sandbox::new();
    sandbox.write("reports/a.json", "");
    sandbox.write("hosts.txt", format!("{}[1-199000]", "n".repeat(4000)));
    let limited = |line: &str| Run::of(&mut sandbox.shell("ulimit -v 700000;", line)).is("invalid");
    limited("cudnn_fleet reports --hosts hosts.txt").because("longer than");
    for (start, unit) in [("", "\0"), ("", "line\n"), (r#"{"traceEvents": [{"name": ""#, "a")] {
        let packed = |text: &str| {
            let mut packer = GzEncoder::new(Vec::new(), Compression::best());
            packer.write_all(text.as_bytes()).and_then(|()| packer.finish()).unwrap()
        };
        sandbox
            .write("big.gz", [packed(start), packed(&unit.repeat(1 << 20)).repeat(4000)].concat());
        limited("cudnn_profile --list --problems big.gz").because("big.gz");
    }
}

#[test]
fn a_result_that_overflows_or_keeps_no_digit_is_named() {
    run("run_norm --device host --kind layer --input 8,2 --eps 1e-12 --fill extreme")
        .says("keeps no digit");
    run("run_transformer_block --device host --dtype f16 --fill integers")
        .says("results in y overflow f16");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_worker_that_had_no_time_to_start_is_no_failure_of_cudnns() {
    let ran = run("cudnn_stress --hunt 3s --time-limit 0.001 --device h100").is("unavailable");
    assert!(!ran.because("--time-limit").stderr.contains("0.0.0"));
}
