//! Files that version 0.1.0 wrote, given to today's binaries.

use std::fs;

use serde_json::Value;

use crate::support::{Sandbox, folder_in, released, run};

#[test]
#[ignore = "needs cuDNN"]
fn a_released_plan_cache_keeps_every_entry_when_more_are_added() {
    let (sandbox, text) = (Sandbox::new(), fs::read_to_string(released("plans.json")).unwrap());
    sandbox.write("plans.json", &text);
    let ran = sandbox.run("run_from_heuristics --device a100 --cache plans.json").is("planned");
    assert!(ran.list("warnings").is_empty());
    let [before, after] = [text, sandbox.read("plans.json")]
        .map(|text| serde_json::from_str::<Value>(&text).unwrap()["plans"].take());
    let (before, after) = (before.as_object().unwrap(), after.as_object().unwrap());
    assert!(before.iter().all(|(key, plan)| after[key] == *plan));
    assert_eq!(after.len(), before.len() + 1);
}

#[test]
#[ignore = "needs cuDNN 9.19"]
fn with_other_wheels_a_released_config_plans_on_a_released_profile() {
    let [config, profile] = ["config.json", "profile.json"].map(released);
    let problem =
        "--op dgrad --input 4,32,16,16 --filter 32,32,3,3 --pad 1 --dtype f32 --layout nchw";
    let line =
        format!("run_with_external_config {problem} --config {config:?} --device {profile:?}");
    assert!(
        run(&format!("{line} --cudnn {:?}", folder_in("CUDNN_TEST_OLDER")))
            .is("planned")
            .chosen()
            .starts_with("ConvBwdData_eng28_k2=8")
    );
}
