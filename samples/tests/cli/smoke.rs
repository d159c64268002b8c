//! The smoke test's judgement of its children, with scripts in place of the doctor and the samples.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use common::catalogue::LESSONS;
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Run, Sandbox, released, run};

/// `report STATUS OUTCOME MICROS EXIT` ends a child.
const REPORT: &str = r#"report() {
    echo '{"status": "'$1'", "reason": "why", "verified": 1, "provider": "'${PROVIDER:-cudnn}'", "chosen": "ConvFwd_eng'${ENGINE:-1}'",
           "time_us": '$3', "plans": [{"tag": "ConvFwd_eng1", "outcome": "'$2'"}]}'
    exit $4
}"#;
pub const PASS: &str = "report passed passed 10 0";
const TWO: &str = "--only run_dp4a,run_imma";
const SKIP: &str = "report skipped built null 77";
const B2B: &str = "run_b2b_causal_conv1d";

fn too_old_for_b2b(checkup: &mut Value) {
    checkup["installs"] = json!([{"version": 91900, "in_use": true}]);
}

pub struct Machine(pub Sandbox);

impl Machine {
    pub fn with(gpus: usize, change: impl FnOnce(&mut Value)) -> Machine {
        let gpu = |index| json!({"index": index, "name": "Test GPU", "arch": 90, "uuid": format!("GPU-{index}"), "pci_address": format!("0000:0{index}:00.0")});
        let mut checkup = json!({"gpus": (0..gpus).map(gpu).collect_vec(), "pci_cards": gpus});
        change(&mut checkup);
        let machine = Machine(Sandbox::new());
        machine.0.script("bin/cudnn_doctor", &format!("echo '{checkup}'"));
        for name in LESSONS.iter().map(|lesson| lesson.name).chain(["cudnn_stress"]) {
            machine.child(name, PASS);
        }
        machine
    }

    pub fn new(gpus: usize) -> Machine {
        Machine::with(gpus, |_| ())
    }

    pub fn child(&self, name: &str, body: &str) {
        self.0.script(&format!("bin/{name}"), &format!("{REPORT}\n{body}"));
    }

    fn assert_never_together(&self, names: [&str; 2]) {
        for name in names {
            self.child(name, &format!("mkdir held || exit 9; sleep 0.5; rmdir held; {PASS}"));
        }
        self.smoke(&format!("--only {}", names.join(","))).is("passed");
    }

    pub fn smoke(&self, flags: &str) -> Run {
        self.0.run(&format!("cudnn_smoke --bin-dir bin {flags}"))
    }
}

#[test]
fn a_good_machine_passes_with_its_identity_in_both_reports() {
    let machine = Machine::new(2);
    let ran =
        machine.smoke("--expect-gpus 2 --junit smoke.xml").is("passed").because("2 of 2 GPUs");
    assert_eq!(ran.list("results").len(), 2 * (LESSONS.len() + 3));
    let (xml, host) = (machine.0.read("smoke.xml"), ran.json["host"].as_str().unwrap());
    assert!(
        ["GPU-1", "0000:01:00.0", host, "failures=\"0\""].iter().all(|text| xml.contains(text)),
        "{xml}"
    );
    let one =
        machine.smoke("--device 1 --only run_dp4a").because("gave 1 passed, with 1 plan verified");
    assert_eq!(one.column("results", "device"), [1]);
    machine
        .smoke("--expect-gpus 8 --only run_dp4a")
        .is("failed")
        .because("--expect-gpus is 8, and the number found is 2");
}

#[test]
fn only_the_quick_level_avoids_compiling() {
    for (level, avoids) in [("quick", true), ("full", false)] {
        let ran = Machine::new(1).smoke(&format!("--level {level} --only run_dp4a")).is("passed");
        assert_eq!(
            ran.json["results"][0]["command"].to_string().contains("--avoid-compiling"),
            avoids
        );
    }
}

#[test]
fn the_streaming_lesson_may_pass_on_our_own_kernels_and_the_verdict_counts_its_rows() {
    let machine = Machine::new(1);
    machine.child("run_causal_conv1d_stream", "PROVIDER=native report passed passed 10 0");
    machine
        .smoke("--only run_causal_conv1d_stream,run_dp4a,load")
        .is("passed")
        .because("2 lessons and 1 other task gave 3 passed");
}

#[test]
fn each_way_for_a_child_to_go_wrong_fails_it_and_the_rest_still_run() {
    for (body, reason) in [
        ("echo 'last <words> & \x1b[0m' >&2; kill -SEGV $$", "SIGSEGV"),
        ("sleep 600", "hung"),
        ("report failed incorrect 10 1", "why"),
        ("report passed incorrect 10 0", "lists a wrong"),
        ("report passed passed 10 9", "exit status: 9"),
        ("echo fine", "no report"),
        ("report planned built null 0", "did not use the GPU"),
        ("PROVIDER=native report passed passed 10 0", "no result that cuDNN computed"),
        ("report skipped built null 77", "every supported GPU can run this"),
    ] {
        let machine = Machine::new(1);
        machine.child("run_dp4a", body);
        let ran = machine
            .smoke(&format!("{TWO} --time-limit 3s --junit smoke.xml"))
            .is("failed")
            .says(reason)
            .says("To reproduce");
        assert_eq!(ran.column("results", "status"), ["failed", "passed"], "{body}");
        let xml = machine.0.read("smoke.xml");
        assert!(
            xml.contains("failures=\"1\"") && !xml.contains("<words>") && !xml.contains('\x1b'),
            "{xml}"
        );
    }
}

#[test]
fn one_bad_and_one_slow_gpu_in_eight_are_singled_out() {
    let machine = Machine::new(8);
    machine.child(
        "run_dp4a",
        &format!("case \"$*\" in *'--device 5'*) report failed incorrect 10 1;; esac; {PASS}"),
    );
    machine.child(
        "cudnn_stress",
        &format!("case \"$*\" in *'--device 2'*) report passed passed 12.5 0;; esac; {PASS}"),
    );
    let ran =
        machine.smoke("--only run_dp4a,load").is("failed").because("failures on GPU 5 (run_dp4a).");
    let [warning] = ran.list("warnings") else { panic!("{}", ran.stderr) };
    assert!(warning.as_str().unwrap().starts_with("GPU 2 (0000:02:00.0) is 25% slower"));
}

#[test]
fn skips_and_busy_gpus_are_never_a_pass() {
    let machine = Machine::new(1);
    machine.child(B2B, SKIP);
    machine.smoke(&format!("--only {B2B}")).is("failed").says("can run this with this cuDNN");
    let machine = Machine::with(1, too_old_for_b2b);
    machine.child(B2B, SKIP);
    machine.smoke(&format!("--only {B2B},run_dp4a")).is("passed");
    machine.smoke(&format!("--only {B2B}")).is("skipped").because("nothing was verified");
    Machine::new(0).smoke(TWO).is("unavailable").because("No GPU was tested");

    let busy =
        json!([{"code": "gpu_busy", "severity": "error", "message": "m", "fix": "f", "gpu": 1}]);
    let ran = Machine::with(2, |checkup| checkup["findings"] = busy).smoke("--only run_dp4a");
    assert_eq!(
        ran.is("unavailable").because("GPU 1 not tested").column("results", "status"),
        ["passed", "unavailable"]
    );
}

#[test]
fn a_fetched_cudnn_does_not_cover_for_the_machines_own() {
    for code in ["arch_unsupported", "driver_too_old"] {
        let machine = Machine::with(1, |checkup| {
            checkup["installs"] = json!([{"source": "fetch_cudnn.sh", "in_use": true}]);
            checkup["findings"] =
                json!([{"code": code, "severity": "note", "message": "m", "fix": "f"}]);
        });
        machine.smoke(TWO).is("unavailable").because(code);
    }
}

#[test]
fn the_verdict_tells_of_gpus_that_cuda_does_not_see() {
    let hidden = |checkup: &mut Value| {
        (checkup["pci_cards"], checkup["cuda_visible_devices"]) = (4.into(), "3".into())
    };
    Machine::with(1, hidden)
        .smoke(TWO)
        .is("passed")
        .because("CUDA_VISIBLE_DEVICES=\"3\"")
        .says("the PCI bus has 4");
}

#[test]
fn an_exclusive_gpu_gets_one_process_at_a_time() {
    let machine = Machine::with(1, |checkup| checkup["gpus"][0]["exclusive"] = true.into());
    machine.assert_never_together(["run_dp4a", "run_imma"]);
}

#[test]
fn the_lesson_with_two_processes_has_a_small_gpu_to_itself() {
    Machine::new(1).assert_never_together(["run_dp4a", "run_serialized_plan"]);
}

#[test]
fn children_get_a_private_cache_and_no_stray_errata() {
    let machine = Machine::new(1);
    machine.child(
        "run_dp4a",
        &format!("[ -z \"$CUDNN_ERRATA_JSON_FILE\" -a \"$XDG_CACHE_HOME\" != mine ] && {PASS}"),
    );
    let mut smoke = machine.0.command("cudnn_smoke --bin-dir bin --only run_dp4a");
    Run::of(smoke.env("CUDNN_ERRATA_JSON_FILE", "e.json").env("XDG_CACHE_HOME", "mine"))
        .is("passed");
}

#[test]
fn a_baseline_fails_new_skips_and_lists_slowdowns_and_changed_plans() {
    let (machine, only) = (Machine::with(1, too_old_for_b2b), "--only run_b2b,run_dp4a --jobs 1");
    let side_by_side = machine.smoke("--only run_b2b,run_dp4a");
    assert!(side_by_side.column("results", "time_us").iter().all(|time| time.is_null()));
    machine.0.write("before.json", format!("\u{feff}{}\r\n", machine.smoke(only).json));
    let compare = || machine.smoke(&format!("{only} --baseline before.json"));
    machine.child("run_dp4a", "ENGINE=2 report passed passed 30 0");
    compare().is("passed").says("took 10.0 µs, and now takes 30.0").says("now runs ConvFwd_eng2");
    machine.child(B2B, SKIP);
    compare().is("failed").says("was passed, and is now skipped");
    machine
        .smoke("--only run_imma --baseline before.json")
        .is("invalid")
        .because("nothing could be compared");
    machine.0.write("before.json", "{}");
    compare().is("invalid").because("before.json");
}

#[test]
fn a_released_report_serves_as_a_baseline() {
    let before: Value =
        serde_json::from_slice(&fs::read(released("report.json")).unwrap()).unwrap();
    let machine = Machine::with(1, |checkup| checkup["gpus"] = before["gpus"].clone());
    machine.child("run_dp4a", "report passed passed 9000 0");
    let ran = machine.smoke(&format!("--only run_dp4a --baseline {:?}", released("report.json")));
    ran.is("passed").says("and now takes 9000.0").says("now runs ConvFwd_eng1");
}

#[test]
fn ctrl_c_leaves_no_child_behind() {
    ["run_dp4a", "cudnn_doctor"].into_iter().for_each(interrupt_during);
}

fn interrupt_during(child: &str) {
    let machine = Machine::new(1);
    machine.child(child, "sleep 600 & echo $! > pid.new; mv pid.new pid; wait");
    let mut smoke = machine.0.command("cudnn_smoke --bin-dir bin --only run_dp4a --json");
    let running = smoke.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let comes_true = |condition: &dyn Fn() -> bool| {
        (0..3000).inspect(|_| std::thread::sleep(Duration::from_millis(10))).any(|_| condition())
    };
    assert!(comes_true(&|| machine.0.path("pid").exists()));
    kill_process(Pid::from_child(&running), Signal::INT).unwrap();
    Run::from_output("Ctrl-C".into(), running.wait_with_output().unwrap())
        .is("unavailable")
        .because("interrupted");
    let status = format!("/proc/{}/status", machine.0.read("pid").trim());
    assert!(comes_true(
        &|| !std::fs::read_to_string(&status).is_ok_and(|text| !text.contains("zombie"))
    ));
}

#[test]
fn the_list_follows_the_level_and_only() {
    let count = |flags: &str| run(&format!("cudnn_smoke --list {flags}")).list("samples").len();
    assert_eq!(count("--level full --only reported"), 7);
    assert_eq!(count("--only run_conv_add_bias_activation"), 1);
    run("cudnn_smoke --only nothing").is("invalid").because("run_dp4a");
    run("cudnn_smoke --device host --only run_dp4a").is("host_only").because("No GPU was tested");
}

#[test]
#[ignore = "needs cuDNN"]
fn the_real_samples_plan_on_a_profile() {
    run("cudnn_smoke --device h100 --level full --only run_from,load,sweep-wgrad,reported")
        .is("planned")
        .because("No GPU was tested");
}

#[test]
fn each_expectation_fails_on_a_difference() {
    let machine = Machine::with(2, |checkup| {
        too_old_for_b2b(checkup);
        checkup["driver"] = json!({"version": "580.95.05"});
        for gpu in checkup["gpus"].as_array_mut().unwrap() {
            gpu["name"] = "NVIDIA H100 80GB HBM3".into();
        }
    });
    for (flag, right, wrong) in [
        ("model", ["h100", "'H100 80GB'"], "H10"),
        ("driver", ["580", "580.95.05"], "58"),
        ("cudnn", ["9.19", "91900"], "9.1"),
    ] {
        let expect = |value| machine.smoke(&format!("--only run_dp4a --expect-{flag} {value}"));
        right.into_iter().for_each(|value| drop(expect(value).is("passed")));
        expect(wrong).is("failed").because(&format!("--expect-{flag} is {wrong}"));
    }
}

#[test]
fn a_slow_gpu_fails_against_its_neighbours_or_the_baseline_only_when_asked() {
    let machine = Machine::new(3);
    machine.0.write("before.json", machine.smoke("--only load").json.to_string());
    machine.child(
        "cudnn_stress",
        &format!("case \"$*\" in *'--device 2'*) report passed passed 13 0;; esac; {PASS}"),
    );
    machine.smoke("--only load --max-slowdown 40").is("passed");
    assert_eq!(
        machine.smoke("--only load --max-slowdown 10").is("failed").column("faults", "gpu"),
        [2]
    );
    machine.child("cudnn_stress", "report passed passed 13 0");
    machine.smoke("--only load --baseline before.json").is("passed");
    machine.smoke("--only load --baseline before.json --max-slowdown 10").is("failed");
}

#[test]
fn an_uncorrected_ecc_error_fails_the_run_only_if_it_came_during_it() {
    let machine =
        Machine::with(1, |checkup| checkup["gpus"][0]["health"] = json!({"ecc_uncorrected": 3}));
    for (after, status) in [(3, "passed"), (4, "failed")] {
        let health = json!({"health": {"under_load": true, "ecc_uncorrected": after}});
        let report =
            json!({"status": "passed", "verified": 1, "provider": "cudnn", "details": health});
        machine.child("cudnn_stress", &format!("echo '{report}'"));
        assert_eq!(
            machine.smoke("--only load").is(status).json["gpus"][0]["health"]["ecc_uncorrected"],
            after
        );
    }
}

#[test]
fn a_known_defect_fails_no_machine_and_a_baseline_shows_its_coming_and_going() {
    let (machine, id) = (Machine::new(1), "wgrad-uneven-padding");
    let smoke = |more: &str| machine.smoke(&format!("--level full --only defect-{id} {more}"));
    let showing = |defect: Option<&str>| {
        let plans = json!([{"tag": "ConvBwdFilter_eng20", "outcome": "incorrect", "defect": defect}, {"tag": "ConvBwdFilter_eng2", "outcome": "passed"}]);
        let report = json!({"status": "failed", "verified": 1, "provider": "cudnn", "only_known_defects": true, "plans": plans});
        machine.child("cudnn_stress", &format!("echo '{report}'; exit 1"));
    };
    let absent = smoke("").is("passed");
    assert_eq!(absent.json["defects"], json!([{"id": id, "status": "absent"}]));
    machine.0.write("absent.json", absent.json.to_string());
    showing(Some(id));
    let present = smoke("--baseline absent.json").is("passed");
    assert_eq!(
        (&present.json["defects"][0]["status"], &present.json["baseline"]["new_defects"]),
        (&json!("present"), &json!([id]))
    );
    machine.0.write("present.json", present.json.to_string());
    showing(None);
    smoke("").is("failed");
    machine.child("cudnn_stress", PASS);
    assert_eq!(
        smoke("--baseline present.json").is("passed").json["baseline"]["fixed_defects"],
        json!([id])
    );
}
