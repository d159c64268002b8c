//! `run_fleet.sh`, with scripts in place of Slurm's commands. `.ci/cluster` tries a real Slurm.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::fleet::{node, outliers};
use crate::support::{Run, Sandbox, bin_dir, root, wait_until};

/// Its `srun` notes how it was called, and leaves a sound report.
fn cluster() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script(
        "slurm/sinfo",
        "echo 'gpu001 batch* infinite (null)\ngpu002 batch* infinite gpu:8\ngpu002 long 2-00:00:00 gpu:8\ngpu003 big 20:00 gpu:4'",
    );
    sandbox.script(
        "slurm/srun",
        r#"for word; do case $word in --nodelist=*) node=${word#*=};; esac; done
           echo "$* gpus=$SLURM_GPUS" > "$node.call"
           [ -e hang ] && echo $$ > "$node.pid" && exec sleep 60
           cp "sound/$node.json" "$word""#,
    );
    for number in 1..=3 {
        sandbox.write(&format!("sound/gpu00{number}.json"), node(number).to_string());
    }
    sandbox
}

fn run_fleet(sandbox: &Sandbox, flags: &str) -> Command {
    let (script, bins) = (root().join("scripts/run_fleet.sh"), bin_dir());
    let mut command =
        sandbox.command(&format!("{script:?} --bin-dir {bins:?} --report-dir out {flags}"));
    let path = format!("{}:/usr/bin:/bin", sandbox.path("slurm").display());
    command.env("PATH", path).env_remove("SLURM_JOB_ID").env_remove("SLURM_JOB_NODELIST");
    command
}

#[test]
fn every_node_of_a_list_is_tested_however_the_file_was_saved() {
    let text = "\u{feff}gpu001\r\ngpu[002-003]";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, text.into()] {
        let sandbox = cluster();
        sandbox.write("nodes.txt", bytes);
        Run::of(&mut run_fleet(&sandbox, "-w nodes.txt")).is("passed").because("3 of 3");
    }
}

#[test]
fn a_host_list_with_no_last_newline_keeps_its_names_apart() {
    let sandbox = cluster();
    sandbox.write("out/hosts.txt", "gpu001");
    let ran = Run::of(&mut run_fleet(&sandbox, "-w gpu002"));
    assert_eq!(outliers(&ran), ["missing gpu001 null"]);
    Run::of(&mut run_fleet(&sandbox, "--retry")).is("passed").because("2 of 2");
}

#[test]
fn a_bad_list_starts_nothing() {
    let sandbox = cluster();
    for (flags, words) in [
        ("-x 'gpu[4-'", "gpu[4-"),
        ("-x gpu009", "no node gpu009"),
        ("-w 'gpu[3-1]'", "gpu[3-1]"),
        ("-w gpu001 -x gpu001", "no node was chosen"),
        ("-p nowhere", "no node was chosen"),
        ("--retry", "earlier run"),
    ] {
        Run::of(&mut run_fleet(&sandbox, flags)).is("invalid").because(words);
    }
    assert!(!sandbox.path("gpu001.call").exists());
}

#[test]
fn each_node_is_reached_in_its_own_partition_for_as_long_as_that_allows() {
    let sandbox = cluster();
    Run::of(&mut run_fleet(&sandbox, "--node-limit 45m --qos=high")).is("passed");
    for (node, words) in [
        ("gpu002", "--partition=batch --exclusive --time=45 --gres=gpu:8 --qos=high"),
        ("gpu003", "--partition=big --exclusive --time=20 --gres=gpu:4"),
    ] {
        let call = sandbox.read(&format!("{node}.call"));
        assert!(call.contains(words), "{call}");
    }
}

#[test]
fn inside_an_allocation_a_step_gets_its_whole_node_and_asks_for_no_others_gpus() {
    let sandbox = cluster();
    sandbox.script(
        "slurm/scontrol",
        "echo '  Nodes=gpu[001-002] CPU_IDs=0-63 GRES=gpu:h100:8(IDX:0-7)'",
    );
    let job = [("SLURM_JOB_ID", "7"), ("SLURM_JOB_NODELIST", "gpu[001-002]"), ("SLURM_GPUS", "16")];
    Run::of(run_fleet(&sandbox, "--exclusive").envs(job)).is("passed").because("2 of 2");
    let call = sandbox.read("gpu001.call");
    assert!(
        call.contains("--whole --ntasks=1 --gres=gpu:8")
            && !call.contains("--exclusive")
            && call.ends_with("gpus=\n")
    );
}

#[test]
fn the_sruns_end_when_the_script_is_killed() {
    let sandbox = cluster();
    sandbox.write("hang", "");
    let mut script = run_fleet(&sandbox, "-w gpu001").stderr(Stdio::null()).spawn().unwrap();
    let pid = || std::fs::read_to_string(sandbox.path("gpu001.pid")).unwrap_or_default();
    wait_until("srun starts", || pid().ends_with('\n'));
    script.kill().and_then(|()| script.wait()).unwrap();
    // A process that has ended has no program, even while nobody has waited for it.
    wait_until("srun ends", || !Path::new("/proc").join(pid().trim()).join("exe").exists());
}
