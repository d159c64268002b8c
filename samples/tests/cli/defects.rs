//! Known defects, and the hunt for more.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use common::ops::conv::Problem;
use common::ops::family::Family;
use common::ops::problem::AnyProblem;
use cudnn::Version;
use cudnn::defects::{Defect, Guard, KNOWN};
use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Run, Sandbox, in_parallel, root, run};

const UNEVEN: &str = "--op wgrad --input 8,32,56,56 --filter 64,32,3,3 --post-pad 1 --stride 2 --dtype f32 --layout nchw";
/// Their engines do not answer for a device profile.
const ONLY_ON_A_GPU: [&str; 5] = [
    "fprop-long-stride",
    "dgrad-uneven-padding",
    "dgrad-transposed-part-tile",
    "wgrad-long-stride",
    "dgrad-winograd-wide-padding",
];
const REWRITTEN: [&str; 4] = [
    "attention-f8-last-keys-nan",
    "pointwise-batch-unwritten",
    "attention-dq-nan",
    "attention-last-keys-nan",
];

fn entry(defect: &Defect) -> String {
    let places = defect.seen.iter().map(|seen| {
        let arch = if seen.arch == 90 { String::new() } else { format!(" on sm_{}", seen.arch) };
        match seen.engines {
            [] => format!("{}{arch}", seen.cudnn),
            engines => format!("{}{arch} ({})", seen.cudnn, engines.iter().join(", ")),
        }
    });
    let seen = match places.format(" and ").to_string() {
        none if none.is_empty() => "We have not seen it.".to_owned(),
        places => format!("Seen with {places}."),
    };
    let versions = match [defect.versions.start, defect.versions.end].map(Version) {
        [Version(0), Version(u32::MAX)] => String::new(),
        [start, Version(u32::MAX)] => format!(" It applies from {start}."),
        [Version(0), end] => format!(" It applies before {end}."),
        [start, end] => format!(" It applies from {start}, and before {end}."),
    };
    let has_engines = defect.seen.is_empty() || !defect.engines().is_empty();
    let guard = match defect.guard {
        Guard::Trial if has_engines => " Guard: a trial.",
        Guard::CompiledEngines => " Guard: no compiled engine.",
        Guard::AllEngines => " Guard: no engine.",
        Guard::WinogradEngines => " Guard: no Winograd engine.",
        Guard::EnginesWith(_) => " Guard: no engine with the same knobs.",
        Guard::Refusal => " It is always refused.",
        Guard::Determinism => " Guard: no such plan, where bits must repeat.",
        Guard::Fence => " Guard: a fence.",
        _ => "",
    };
    let command = defect
        .reproducer
        .map_or(String::new(), |flags| format!("\n```sh\ncudnn_stress {flags}\n```\n"));
    let Defect { id, description, remedy, .. } = defect;
    format!("\n### {id}\n\n{description}\n{remedy}\n\n{seen}{versions}{guard}\n{command}")
}

/// A reproducer without these flags of `cudnn_stress`.
fn without(flags: &str, names: &[&str]) -> String {
    flags.split("--").filter(|flag| !names.iter().any(|name| flag.starts_with(name))).join("--")
}

#[test]
fn the_page_lists_the_defects_as_the_data_has_them() {
    let (file, heading) = (root().join("docs/defects.md"), "## The list\n");
    let page = std::fs::read_to_string(&file).unwrap();
    let expected = format!(
        "{}{heading}{}",
        page.split_once(heading).unwrap().0,
        KNOWN.iter().map(entry).join("")
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(file, &expected).unwrap();
    }
    assert!(page == expected, "docs/defects.md is out of date: run this test with UPDATE_DOCS=1");
}

#[test]
fn every_reproducer_is_a_valid_problem_and_a_task_of_the_full_level() {
    let tasks = run("cudnn_smoke --list --level full --only defect");
    for defect in KNOWN {
        assert_eq!(
            tasks.list("samples").contains(&format!("defect-{}", defect.id).into()),
            defect.reproducer.is_some()
        );
        defect
            .reproducer
            .map(|flags| run(&format!("cudnn_stress {flags} --device host")).is("host_only"));
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn with_other_wheels_each_reproducer_meets_its_own_condition() {
    let is_offered = |defect: &&Defect| is_in_9_19(defect) && !ONLY_ON_A_GPU.contains(&defect.id);
    meet_their_conditions(KNOWN.iter().filter(is_offered), "CUDNN_TEST_OLDER");
}

#[test]
#[ignore = "needs cuDNN"]
fn with_old_wheels_each_mended_defect_meets_its_own_condition() {
    meet_their_conditions(KNOWN.iter().filter(|defect| !is_in_9_19(defect)), "CUDNN_TEST_9_10");
}

#[test]
fn each_reproducer_that_a_profile_cannot_plan_meets_its_own_condition() {
    for id in ONLY_ON_A_GPU {
        let defect = cudnn::defects::by_id(id).unwrap();
        let flags = without(defect.reproducer.unwrap(), &["engine", "seed"]);
        let graph = Problem::parse(&flags).unwrap().graphs().remove(0);
        for seen in defect.seen {
            assert!(
                cudnn::defects::met_by(&graph, seen.cudnn).iter().any(|met| met.id == id),
                "{id}"
            );
        }
    }
}

fn is_in_9_19(defect: &Defect) -> bool {
    defect.seen.iter().any(|seen| seen.cudnn.0 == 91900)
}

fn meet_their_conditions(defects: impl Iterator<Item = &'static Defect>, library: &str) {
    let folder = crate::support::folder_in(library);
    in_parallel(
        defects.filter_map(|defect| Some((defect.id, defect.reproducer?))),
        |(id, flags)| {
            let ran = run(&format!(
                "cudnn_stress {flags} --device h100 --avoid-defects --cudnn {folder:?}"
            ));
            let is_blocked = ran.column("plans", "defect").iter().any(|defect| *defect == id);
            assert_eq!(is_blocked, !REWRITTEN.contains(&id), "{id}\n{}", ran.stderr);
            if ran.json["status"] != "planned" {
                ran.is("skipped").because(cudnn::defects::by_id(id).unwrap().remedy);
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_filter_that_needs_the_end_padding_is_ranked_without_a_crash() {
    let problem = "--input 3,1,1,31 --filter 95,1,2,10 --pad 0,6 --post-pad 1 --dtype f32";
    for op in ["fprop", "dgrad", "wgrad"] {
        run(&format!("cudnn_stress --op {op} {problem} --avoid-defects")).is("passed");
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn a_long_stride_loses_two_engines_only_where_it_is_fused_or_in_fp8() {
    let blocked = |command: &str, flags: &str| {
        let shape = "--input 2,16,20,20 --filter 16,16,1,1 --layout nhwc --device h100";
        let ran = run(&format!("{command} {shape} {flags}")).is("planned");
        let plans = ran.list("plans").iter().filter(|plan| plan["defect"] == "fprop-long-stride");
        plans.filter_map(|plan| plan["engine"].as_u64()).sorted().dedup().collect_vec()
    };
    let (fused, plain) = ("run_fused_epilogues --activation gelu", "cudnn_stress --avoid-defects");
    assert_eq!(blocked(fused, "--stride 1,9 --dtype bf16"), [2, 4]);
    assert_eq!(blocked(plain, "--stride 9,1 --dtype f8"), [2, 4]);
    assert!(blocked(fused, "--stride 8").is_empty());
    assert!(blocked(plain, "--stride 9 --dtype f32").is_empty());
}

#[test]
#[ignore = "needs cuDNN"]
fn the_default_blocks_only_their_plans_and_says_whether_this_version_was_seen() {
    let blocked = |flags: &str| {
        let ran = run(&format!("run_from_heuristics {UNEVEN} --device h100 --no-cache {flags}"))
            .is("planned");
        ran.list("plans").iter().filter(|plan| plan["outcome"] == "blocked").cloned().collect_vec()
    };
    assert!(blocked("--avoid-defects --allow-defects").is_empty() && blocked("--pad 1").is_empty());
    let plans = blocked("");
    assert_eq!(plans, blocked("--allow-defects --avoid-defects"));
    assert!(plans.iter().any(|plan| plan["engine"] == 20));
    for plan in plans {
        assert_eq!(plan["defect"], "wgrad-uneven-padding");
        assert!(
            plan["reason"].as_str().unwrap().contains("seen with cuDNN 9.14.0 and 9.19.0 on sm_90")
        );
    }
    let elsewhere = run(&format!("run_from_heuristics {UNEVEN} --device a100 --no-cache"));
    assert!(elsewhere.json["plans"].to_string().contains("neither seen nor ruled out"));
}

#[test]
#[ignore = "needs cuDNN"]
fn a_hunt_on_a_profile_only_plans_and_its_seed_fixes_the_problems() {
    let hunt = |seed| {
        let ran = run(&format!("cudnn_stress --hunt 3s --jobs 1 --device h100 --seed {seed}"))
            .is("planned");
        assert!(ran.json["checked_plans"] == 0 && ran.json["plans"].as_u64() > Some(0));
        ran.list("drawn")[0].clone()
    };
    assert!(hunt(5) == hunt(5) && hunt(5) != hunt(6));
}

#[test]
#[ignore = "needs cuDNN"]
fn an_interrupted_hunt_keeps_what_it_has() {
    let sandbox = Sandbox::new();
    let mut hunt = sandbox.command("cudnn_stress --hunt 10m --jobs 1 --device h100 --json");
    let mut running = hunt.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(running.stderr.take().unwrap()).lines();
    progress
        .by_ref()
        .map(Result::unwrap)
        .find(|line| line.contains(" planned") && !line.contains("] 0 problems"))
        .unwrap();
    kill_process(Pid::from_child(&running), Signal::INT).unwrap();
    let ran = Run::from_output("Ctrl-C".into(), running.wait_with_output().unwrap());
    assert!(!ran.is("unavailable").because("interrupted after").list("drawn").is_empty());
}

#[test]
fn bad_hunts_are_refused() {
    for (flags, words) in [
        ("--hunt 0", "no time"),
        ("--hunt 1s --device host", "no plans to hunt"),
        ("--hunt 1s --family rnn", "rnn"),
        ("--family all", "needs --hunt"),
    ] {
        run(&format!("cudnn_stress {flags}")).is("invalid").because(words);
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn the_pooling_lesson_keeps_clear_of_the_overrun_in_bf16_alone() {
    for (flags, is_blocked) in [
        ("--kind avg --dtype bf16", true),
        ("--kind max --dtype bf16", true),
        ("--kind max --dtype f16", false),
    ] {
        let ran = run(&format!("run_pooling --op forward --device h100 {flags}")).is("planned");
        let on_engine_3 = ran.list("plans").iter().find(|plan| plan["engine"] == 3).unwrap();
        assert_eq!(on_engine_3["outcome"] == "blocked", is_blocked, "{flags}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_a_plan_that_cannot_execute_brings_no_blame_on_its_neighbour() {
    let flags = cudnn::defects::by_id("pooling-backward-wants-x").unwrap().reproducer.unwrap();
    let ran = run(&format!("cudnn_stress {flags}"));
    let forward = |plan: &&serde_json::Value| plan["tag"].as_str().unwrap().contains("ResampleFwd");
    let outcomes = ran.list("plans").iter().filter(forward).map(|plan| &plan["outcome"]);
    assert_eq!(outcomes.unique().collect_vec(), ["passed"]);
}

#[test]
#[ignore = "needs cuDNN"]
fn cudnn_stress_sees_every_plan_and_knows_its_engines_by_name() {
    let stress = |flags: &str| run(&format!("cudnn_stress {UNEVEN} --device h100 {flags}"));
    assert!(stress("").is("planned").column("plans", "defect").iter().all(|id| id.is_null()));
    stress("--avoid-defects")
        .is("planned")
        .says("blocked by the known defect wgrad-uneven-padding");
    stress("--engine Matmul_eng1").is("invalid").because("ConvBwdFilter_eng");
}

#[test]
#[ignore = "needs cuDNN"]
fn the_profiler_names_the_defects_that_a_problem_meets() {
    let problem = "cudnn_profile --family attention --op backward --seq-len 704";
    let listed = run(&format!("{problem} --list")).says("meets the known defect attention-dq-nan");
    assert_eq!(listed.list("problems")[0]["defects"][0], "attention-dq-nan");
    let planned = run(&format!("{problem} --device h100")).says("Give the lengths");
    assert_eq!(planned.list("results")[0]["defects"], serde_json::json!(["attention-dq-nan"]));
    run(&format!("cudnn_profile {UNEVEN} --device h100"))
        .says("meets the known defect wgrad-uneven-padding");
    let clear = run("cudnn_profile --op wgrad --input 1,8,8,8 --filter 8,8,3,3 --list");
    assert_eq!(clear.list("problems")[0]["defects"], serde_json::json!([]));
}

/// Through its lesson, and then every plan: with all sightings, without this version's, and with none.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_no_reproducer_gets_a_wrong_plan_wherever_its_defect_was_seen() {
    let ours = cudnn::Cudnn::find().unwrap().version().to_string();
    let all = KNOWN.iter().flat_map(|defect| defect.seen).map(|seen| seen.cudnn).unique().join(",");
    let reproducers = KNOWN.iter().filter_map(|defect| Some((defect, defect.reproducer?)));
    let ways = [None, Some(""), Some(&*ours), Some(&*all)];
    in_parallel(reproducers.cartesian_product(ways), |((defect, flags), hidden)| {
        let family = flags.strip_prefix("--family ").and_then(|rest| rest.split(' ').next());
        let lesson = match family {
            None => "from_cudnn_get",
            Some("attention") if flags.contains("backward") => "attention_backward",
            Some(family) => family,
        };
        let line = match hidden {
            None => format!(
                "run_{lesson} {}",
                without(flags, &["engine", "family", "compile", "unfused"])
            ),
            _ => format!(
                "cudnn_stress {} --avoid-defects --compile-limit 1",
                without(flags, &["engine"])
            ),
        };
        let ran =
            Run::of(Sandbox::new().command(&line).env("CUDNN_HIDE_DEFECTS", hidden.unwrap_or("")));
        let blocked = ran.list("plans").iter().filter(|plan| plan["outcome"] == "blocked");
        let engines = blocked.map(|plan| &plan["engine"]).unique().join(" ");
        println!(
            "{} hiding {hidden:?}: {}, without engines [{engines}]",
            defect.id, ran.json["status"]
        );
        if ran.json["status"] != "passed" {
            ran.is("skipped").because(defect.remedy);
        }
    });
}
