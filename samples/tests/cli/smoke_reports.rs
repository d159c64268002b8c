//! The files that the smoke test leaves for a fleet and for monitoring.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::smoke::{Machine, PASS};
use crate::support::{Run, wait_until};

#[test]
fn a_report_is_left_under_slurms_node_name_however_the_run_ends() {
    let machine = Machine::new(1);
    for (body, flags, status) in
        [(PASS, "", "passed"), ("exit 9", "", "failed"), (PASS, "--jobs 0", "invalid")]
    {
        machine.child("run_dp4a", body);
        let mut smoke = machine.0.command(&format!("cudnn_smoke --bin-dir bin --only run_dp4a --report-dir new/reports --prometheus m.prom {flags}"));
        let ran = Run::of(smoke.env("SLURMD_NODENAME", "gpu017")).is(status);
        assert_eq!(
            serde_json::from_str::<Value>(&machine.0.read("new/reports/gpu017.json")).unwrap(),
            ran.json
        );
        assert!(
            machine
                .0
                .read("m.prom")
                .contains(&format!("\ncudnn_smoke_passed {}\n", u8::from(status == "passed")))
        );
    }
}

#[test]
fn a_namesake_does_not_overwrite_another_machines_failure() {
    let shared = tempfile::tempdir().unwrap();
    let flags = format!("--only run_dp4a --report-dir {:?}", shared.path());
    let [broken, sound] = ["GPU-a", "GPU-b"]
        .map(|uuid| Machine::with(1, |checkup| checkup["gpus"][0]["uuid"] = uuid.into()));
    let has_failure = || {
        let fleet = sound.0.run(&format!("cudnn_fleet {:?}", shared.path()));
        fleet.column("outliers", "kind").contains(&&json!("failed"))
    };
    broken.child("run_dp4a", "exit 9");
    broken.smoke(&flags).is("failed");
    sound.smoke(&flags).is("passed");
    assert!(has_failure());
    broken.child("run_dp4a", PASS);
    broken.smoke(&flags).is("passed");
    assert!(!has_failure());
    assert_eq!(std::fs::read_dir(shared.path()).unwrap().count(), 2);
}

#[test]
fn the_metric_to_alert_on_is_0_for_a_run_that_died_and_not_for_one_that_goes_on() {
    let machine = Machine::new(1);
    machine.child("run_dp4a", "touch started; sleep 20");
    let mut smoke =
        machine.0.command("cudnn_smoke --bin-dir bin --only run_dp4a --prometheus m.prom");
    let mut smoke = smoke.stdout(Stdio::null()).spawn().unwrap();
    wait_until("the lesson starts", || machine.0.path("started").exists());
    let running = machine.0.read("m.prom");
    assert!(running.contains("cudnn_smoke_running 1") && !running.contains("cudnn_smoke_passed"));
    smoke.kill().and_then(|()| smoke.wait()).unwrap();
    wait_until("it says failed", || machine.0.read("m.prom").contains("\ncudnn_smoke_passed 0"));
}

#[test]
fn metrics_leave_out_what_nvml_did_not_say_and_warn_of_a_name_that_is_never_read() {
    for (reasons, has_gauge) in [(Value::Null, false), (json!([]), true)] {
        let health = json!({"temperature_c": 40, "throttle_reasons": reasons});
        let machine = Machine::with(1, |checkup| checkup["gpus"][0]["health"] = health);
        machine.smoke("--only run_dp4a --prometheus m.txt").says("end in .prom");
        assert_eq!(machine.0.read("m.txt").contains("gpu_throttled{"), has_gauge);
    }
}

#[test]
fn gpus_that_are_all_equally_slow_are_warned_of() {
    let machine = Machine::with(2, |checkup| {
        (0..2).for_each(|gpu| checkup["gpus"][gpu]["name"] = "NVIDIA H100 80GB HBM3".into())
    });
    assert_eq!(machine.smoke("--only load").is("passed").list("warnings").len(), 0);
    machine.child("cudnn_stress", "report passed passed 900 0");
    let ran = machine.smoke("--only load").is("passed").says("a sound card of its model");
    assert_eq!(ran.list("warnings").len(), 2);
}
