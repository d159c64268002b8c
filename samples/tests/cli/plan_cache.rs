//! `run_from_heuristics` and its cache file.

use crate::support::{Run, Sandbox, in_parallel};

fn look_up(sandbox: &Sandbox, flags: &str) -> Run {
    sandbox.run(&format!("run_from_heuristics --device h100 {flags}"))
}

#[test]
#[ignore = "needs cuDNN"]
fn a_second_run_hits_and_any_change_of_key_misses() {
    let sandbox = Sandbox::new();
    look_up(&sandbox, "--expect-in-cache").is("failed").because("--expect-in-cache");
    let first = look_up(&sandbox, "").is("planned");
    let second = look_up(&sandbox, "--expect-in-cache").is("planned");
    assert!(
        first.json["cache"] == "miss"
            && second.json["cache"] == "hit"
            && first.chosen() == second.chosen()
    );
    assert!(sandbox.read(".cache/cudnn-samples/plans.json").contains("\"version\": 1"));
    for flags in [
        "--no-cache",
        "--heuristic b",
        "--deterministic",
        "--pad 0",
        "--device h200",
        "--cache other.json",
    ] {
        assert_eq!(look_up(&sandbox, flags).json["cache"], "miss", "{flags}");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn concurrent_runs_lose_no_entry() {
    let (sandbox, pads) = (Sandbox::new(), ["--pad 0", "--pad 1", "--pad 2", "--pad 3"]);
    in_parallel(pads, |pad| drop(look_up(&sandbox, pad).is("planned")));
    in_parallel(pads, |pad| assert_eq!(look_up(&sandbox, pad).json["cache"], "hit"));
}

#[test]
#[ignore = "needs cuDNN"]
fn a_file_that_cannot_serve_is_reported_and_left_as_it_is() {
    let sandbox = Sandbox::new();
    sandbox.write("thesis.txt", "Chapter 1");
    for file in ["thesis.txt", "thesis.txt/plans.json", "."] {
        let ran = look_up(&sandbox, &format!("--cache {file}")).is("planned");
        assert_eq!(ran.list("warnings").len(), 1, "{file}");
    }
    assert_eq!(sandbox.read("thesis.txt"), "Chapter 1");
}
