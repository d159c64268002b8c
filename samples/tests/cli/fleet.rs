//! `cudnn_fleet`, on simulated nodes whose reports follow a released one.

use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::{Run, Sandbox, released};

/// Eight GPUs, whose load times scatter by 4% and whose lessons' times scatter tenfold.
pub fn node(number: u64) -> Value {
    let mut report: Value =
        serde_json::from_slice(&std::fs::read(released("report.json")).unwrap()).unwrap();
    let (one, mut random) = (report.clone(), ChaCha8Rng::seed_from_u64(number));
    let (mut gpus, mut results) = (Vec::new(), Vec::new());
    for index in 0..8 {
        gpus.push(one["gpus"][0].clone());
        gpus[index]["index"] = index.into();
        gpus[index]["uuid"] = format!("GPU-{number}-{index}").into();
        for mut result in one["results"].as_array().unwrap().iter().cloned() {
            let factor = if result["sample"] == "load" {
                random.random_range(0.96..1.04)
            } else {
                random.random_range(0.5..5.0)
            };
            (result["device"], result["time_us"]) =
                (index.into(), result["time_us"].as_f64().map(|micros| micros * factor).into());
            results.push(result);
        }
    }
    (report["host"], report["gpus"], report["results"]) =
        (format!("gpu{number:03}").into(), gpus.into(), results.into());
    report
}

fn task<'a>(report: &'a mut Value, sample: &str, gpu: u64) -> &'a mut Value {
    report["results"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .find(|result| result["sample"] == sample && result["device"] == gpu)
        .unwrap()
}

fn fail(report: &mut Value, sample: &str, gpu: u64, reason: &str) {
    let task = task(report, sample, gpu);
    (task["status"], task["reason"]) = ("failed".into(), reason.into());
    report["status"] = "failed".into();
}

fn fleet(count: u64, change: impl Fn(u64, &mut Value)) -> Sandbox {
    let sandbox = Sandbox::new();
    for number in 1..=count {
        let mut report = node(number);
        change(number, &mut report);
        sandbox.write(&format!("reports/gpu{number:03}.json"), report.to_string());
    }
    sandbox
}

pub fn outliers(ran: &Run) -> Vec<String> {
    ran.list("outliers")
        .iter()
        .map(|odd| format!("{} {} {}", odd["kind"], odd["host"], odd["gpu"]).replace('"', ""))
        .collect()
}

#[test]
fn planted_odd_nodes_among_200_are_all_named_and_no_sound_one_is() {
    let sandbox = fleet(200, |number, report| match number {
        17 => fail(report, "run_dp4a", 5, "<script>alert(1)</script>\x1b[2J"),
        23 => {
            (report["status"], report["reason"], report["results"]) =
                ("unavailable".into(), "driver_mismatch".into(), json!([]))
        }
        40 => report["driver"]["version"] = "570.1".into(),
        // Another cuDNN's times are not held against it.
        41 => {
            (report["cudnn_version"], task(report, "load", 0)["time_us"]) =
                (91400.into(), 52.0.into())
        }
        42 => report["gpus"][1]["name"] = "NVIDIA H200".into(),
        43 => drop(report["gpus"].as_array_mut().unwrap().pop()),
        90..=93 => {
            task(report, "load", 2)["time_us"] = 70.0.into();
            report["gpus"][2]["health"] =
                json!({"under_load": true, "power_limit_w": 300.0, "default_power_limit_w": 700.0});
        }
        _ => {}
    });
    std::fs::remove_file(sandbox.path("reports/gpu150.json")).unwrap();
    sandbox.write("reports/gpu151.json", &node(151).to_string()[..999]);
    sandbox.write("hosts.txt", "\u{feff}# rack one\r\ngpu[001-199]\r\n\r\nGPU200\r\n");
    let ran = sandbox.run("cudnn_fleet reports --hosts hosts.txt --html fleet.html").is("failed");
    let slow = (90..=93).map(|number| format!("slow gpu0{number} 2"));
    let different = (40..=43).map(|number| format!("different gpu0{number} null"));
    let others = [
        "failed gpu017 5",
        "not_tested gpu023 null",
        "missing gpu150 null",
        "unreadable gpu151 null",
    ]
    .map(String::from);
    assert_eq!(outliers(&ran), others.into_iter().chain(different).chain(slow).collect_vec());
    let ran = ran
        .says("gpu[017,023,040-043,090-093,150-151]")
        .says("power limit is 300 W of 700")
        .says("points to this one");
    assert!(ran.stderr.lines().count() < 40 && !ran.stderr.contains('\x1b'), "{}", ran.stderr);
    let page = sandbox.read("fleet.html");
    assert!(
        !page.contains("<script>alert")
            && page.contains("&lt;script&gt;alert")
            && !page.contains("http")
    );
    assert_eq!(outliers(&sandbox.run("cudnn_fleet reports --max-slowdown 60")).len(), 7);
}

#[test]
fn a_sound_fleet_passes_and_a_failure_on_every_node_points_to_the_software() {
    let ran =
        fleet(5, |_, _| ()).run("cudnn_fleet reports").is("passed").because("5 of 5 nodes passed");
    assert_eq!((ran.list("outliers").len(), &ran.json["gpus"]), (0, &40.into()));
    let broken = fleet(5, |_, report| fail(report, "run_imma", 0, "wrong"));
    broken
        .run("cudnn_fleet reports")
        .is("failed")
        .says("gpu[001-005]")
        .says("points to the software");
}

#[test]
fn a_report_is_believed_only_as_far_as_its_results_go() {
    let sandbox = fleet(3, |number, report| match number {
        1 => task(report, "load", 0)["status"] = "failed".into(),
        2 => report["results"] = json!([]),
        _ => {}
    });
    assert_eq!(
        outliers(&sandbox.run("cudnn_fleet reports")),
        ["failed gpu001 0", "not_tested gpu002 null"]
    );
}

#[test]
fn a_released_report_is_read_as_it_is() {
    let sandbox = Sandbox::new();
    sandbox.write("reports/any name.json", std::fs::read(released("report.json")).unwrap());
    sandbox.write("hosts.txt", "node-001\n");
    sandbox.run("cudnn_fleet reports --hosts hosts.txt").is("passed");
}

#[test]
fn bad_input_is_refused() {
    let sandbox = fleet(1, |_, _| ());
    sandbox.write("empty/notes.txt", "");
    sandbox.write("huge.txt", "gpu[1-999999999999]");
    for (arguments, words) in [
        ("missing", "missing"),
        ("empty", "no .json file"),
        ("reports --hosts huge.txt", "huge.txt"),
        ("reports --max-slowdown -1", "percentage"),
        ("reports --html reports/gpu001.json", "would replace a report"),
    ] {
        sandbox.run(&format!("cudnn_fleet {arguments}")).is("invalid").because(words);
    }
}

fn drop_results(report: &mut Value, is_dropped: impl Fn(&Value) -> bool) {
    report["results"].as_array_mut().unwrap().retain(|result| !is_dropped(result));
}

fn slow_down(report: &mut Value, factor: f64) {
    for gpu in 0..8 {
        let micros = &mut task(report, "load", gpu)["time_us"];
        *micros = (micros.as_f64().unwrap() * factor).into();
    }
}

#[test]
fn a_node_that_says_passed_is_named_for_whatever_its_report_does_not_show() {
    type Change = fn(&mut Value);
    let cases: [(Change, &str, &str); 10] = [
        (
            |report| drop_results(report, |result| result["sample"] == "run_imma"),
            "not_tested gpu002 null",
            "did not run run_imma",
        ),
        (
            |report| drop_results(report, |result| result["device"] == 6),
            "not_tested gpu002 6",
            "it has no results",
        ),
        (
            |report| task(report, "run_dp4a", 3)["status"] = "skipped".into(),
            "not_tested gpu002 3",
            "skipped run_dp4a",
        ),
        (
            |report| task(report, "load", 1)["time_us"] = Value::Null,
            "not_tested gpu002 1",
            "timed no load task",
        ),
        (|report| report["pci_cards"] = 9.into(), "not_tested gpu002 null", "9 NVIDIA GPUs"),
        (|report| report["time"] = "2020-01-01T00:00:00Z".into(), "stale gpu002 null", "2020"),
        (|report| report["time"] = "2999-01-01T00:00:00Z".into(), "stale gpu002 null", "2999"),
        (|report| report["time"] = "".into(), "stale gpu002 null", "no time"),
        (
            |report| report["level_tasks"] = json!(["load", "run_newer"]),
            "not_tested gpu002 null",
            "run_newer",
        ),
        (
            |report| {
                report["gpus"][4]["health"] = json!({"pcie_generation": 5, "max_pcie_generation": 5,
                                                     "pcie_width": 8, "max_pcie_width": 16})
            },
            "unhealthy gpu002 4",
            "PCIe 5 x8",
        ),
    ];
    for (count, (change, odd, words)) in [2, 5].into_iter().cartesian_product(cases) {
        let sandbox = fleet(count, |number, report| {
            if number == 2 {
                change(report)
            }
        });
        let ran = sandbox.run("cudnn_fleet reports").is("failed").says(words);
        assert_eq!(outliers(&ran), [odd], "{words}");
    }
}

#[test]
fn a_fleet_that_ran_part_of_the_suite_everywhere_has_not_passed() {
    let sandbox = fleet(3, |_, report| drop_results(report, |result| result["sample"] != "load"));
    sandbox.run("cudnn_fleet reports").is("failed").because("0 of 3 nodes passed");
}

#[test]
fn a_node_at_another_level_is_not_comparable_and_its_slowness_still_shows() {
    for count in [2, 5] {
        let sandbox = fleet(count, |number, report| match number {
            1 => (report["level"], _) = ("quick".into(), slow_down(report, 1.6)),
            _ => report["level"] = "full".into(),
        });
        let found = outliers(&sandbox.run("cudnn_fleet reports").is("failed"));
        assert_eq!(found[..2], ["not_comparable gpu001 null", "slow gpu001 0"]);
    }
}

#[test]
fn two_nodes_show_a_slower_one_and_the_usual_times_show_both() {
    let sandbox = fleet(2, |number, report| slow_down(report, [1.0, 1.45][number as usize - 1]));
    let found = outliers(&sandbox.run("cudnn_fleet reports").is("failed"));
    assert_eq!(found, (0..8).map(|gpu| format!("slow gpu002 {gpu}")).collect_vec());
    fleet(2, |_, report| slow_down(report, 1.45))
        .run("cudnn_fleet reports")
        .says("gpu[001-002]: the median NVIDIA H100");
}

#[test]
fn one_report_does_not_stand_for_two_hosts_of_one_short_name() {
    for (host, odd) in [
        ("a", &["ambiguous a.east.example null", "ambiguous a.west.example null"][..]),
        ("a.east.example", &["missing a.west.example null"]),
    ] {
        let sandbox = fleet(1, |_, report| report["host"] = host.into());
        sandbox.write("hosts.txt", "a.east.example\na.west.example");
        assert_eq!(outliers(&sandbox.run("cudnn_fleet reports --hosts hosts.txt")), odd);
    }
}

#[test]
fn only_a_later_run_of_the_same_machine_replaces_a_failure() {
    let judge = |other_gpus: bool, time: Option<&str>, name: &str| {
        let sandbox = fleet(1, |_, report| fail(report, "run_dp4a", 0, "wrong"));
        let mut second = node(if other_gpus { 2 } else { 1 });
        second["host"] = "gpu001".into();
        second["time"] = time.map_or(second["time"].clone(), Value::from);
        sandbox.write(&format!("reports/{name}.json"), second.to_string());
        outliers(&sandbox.run("cudnn_fleet reports"))
    };
    let later = "2026-12-26T10:00:00Z";
    for name in ["a", "z"] {
        assert_eq!(judge(false, None, name), ["failed gpu001 0"]);
        assert_eq!(judge(true, Some(later), name), ["failed gpu001 0", "ambiguous gpu001 null"]);
        assert_eq!(judge(false, Some(later), name), [""; 0]);
    }
}
