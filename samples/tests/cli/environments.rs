//! Python environments made of real wheels' files, and cuDNNs that are too old for the job.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Run, Sandbox, folder_in, run};

pub const PACKAGES: &str = ".venv/lib/python3.12/site-packages";

pub fn link(sandbox: &Sandbox, from: &Path, to: &str) {
    fs::create_dir_all(sandbox.path(to).parent().unwrap()).unwrap();
    fs::remove_file(sandbox.path(to)).ok();
    symlink(from, sandbox.path(to)).unwrap();
}

/// Installs the wheels that `fetch_cudnn.sh` unpacked, over whatever is there, as pip does.
fn install(sandbox: &Sandbox, variable: &str) {
    let libraries = folder_in(variable);
    for entry in fs::read_dir(libraries.ancestors().nth(2).unwrap()).unwrap().flatten() {
        match entry.file_name().to_str().unwrap() {
            name if name.ends_with(".dist-info") => {
                link(sandbox, &entry.path(), &format!("{PACKAGES}/{name}"))
            }
            "cudnn" => {}
            name => link(sandbox, &entry.path(), &format!("{PACKAGES}/nvidia/{name}")),
        }
    }
    for entry in fs::read_dir(libraries).unwrap().flatten() {
        link(
            sandbox,
            &entry.path(),
            &format!("{PACKAGES}/nvidia/cudnn/lib/{}", entry.file_name().display()),
        );
    }
}

pub fn venv_with(variable: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    install(&sandbox, variable);
    sandbox.write(".venv/bin/python", "");
    sandbox
}

pub fn inside(sandbox: &Sandbox, line: &str) -> Command {
    let mut command = sandbox.command(line);
    command.env("PATH", "").env_remove("CUDNN_PATH").env_remove("LD_LIBRARY_PATH");
    command
}

#[track_caller]
pub fn fix_of(ran: &Run, code: &str, severity: &str) -> String {
    let found: Vec<&Value> =
        ran.list("findings").iter().filter(|found| found["code"] == code).collect();
    assert!(!found.is_empty() && found[0]["severity"] == severity, "{}", ran.stderr);
    found[0]["fix"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs two more cuDNNs, and no other part of CUDA installed"]
fn with_other_wheels_on_a_bare_machine_a_clash_and_its_half_repair_are_named() {
    let sandbox = venv_with("CUDNN_TEST_OLDER");
    let doctor =
        |flags: &str| Run::of(&mut inside(&sandbox, &format!("cudnn_doctor --no-gpu {flags}")));
    for flags in
        ["", "--cudnn .venv", &format!("--cudnn {PACKAGES}/nvidia/cudnn/lib/libcudnn.so.9")]
    {
        assert_eq!(doctor(flags).is("healthy").json["installs"][0]["version"], 91900);
    }
    install(&sandbox, "CUDNN_TEST_CUDA12");
    let fix = fix_of(&doctor("").is("unavailable"), "cudnn_wheel_clash", "error");
    assert!(fix.contains("python -m pip uninstall -y nvidia-cudnn-cu12 && "), "{fix}");
    assert!(fix.ends_with("--force-reinstall --no-deps nvidia-cudnn-cu13==9.19.0.56"), "{fix}");

    // Uninstalling one takes the other's files with it.
    fs::remove_dir_all(sandbox.path(PACKAGES).join("nvidia/cudnn")).unwrap();
    let mut records = fs::read_dir(sandbox.path(PACKAGES)).unwrap().flatten();
    let is_cu12 = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().contains("cudnn_cu12");
    fs::remove_file(records.find(is_cu12).unwrap().path()).unwrap();
    for ran in [
        doctor(""),
        doctor("--cudnn .venv"),
        Run::of(&mut inside(&sandbox, "run_dp4a --device h100")),
    ] {
        let ran = ran.is("unavailable");
        assert!(
            fix_of(&ran, "cudnn_incomplete", "error").contains("pip install --force-reinstall")
        );
        assert!(!ran.stderr.contains("cudnn_missing"));
    }
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_dangling_links_are_named_with_their_installers_repair() {
    let sandbox = Sandbox::new();
    link(
        &sandbox,
        "/cleaned/cache".as_ref(),
        &format!("{PACKAGES}/nvidia/cudnn/lib/libcudnn.so.9"),
    );
    sandbox.write(&format!("{PACKAGES}/nvidia_cudnn_cu13-9.19.0.56.dist-info/INSTALLER"), "uv");
    let ran = Run::of(&mut inside(&sandbox, "run_dp4a --device h100")).because("/cleaned/cache");
    assert!(
        fix_of(&ran, "cudnn_incomplete", "error")
            .contains("uv pip install --python python3 --reinstall")
    );

    sandbox.write("conda/conda-meta/libcudnn-9.10.2.21-h1_0.json", "{}");
    let ran = Run::of(&mut inside(&sandbox, "cudnn_doctor --no-gpu --cudnn conda/lib"));
    assert!(ran.stderr.contains("conda install --force-reinstall --prefix conda libcudnn"));
}

#[test]
#[ignore = "needs cuDNN 9.1 and 9.10, and no other part of CUDA installed"]
fn with_old_wheels_on_a_bare_machine_pins_and_shadows_are_warned_of() {
    let sandbox = venv_with("CUDNN_TEST_9_10");
    let pin = |version: &str| {
        let line =
            format!("Requires-Dist: nvidia-cudnn-cu12=={version}; platform_system == \"Linux\"");
        sandbox.write(
            &format!("{PACKAGES}/torch-2.8.0.dist-info/METADATA"),
            format!("Name: torch\r\n{line}\r\n"),
        );
    };
    let doctor = || inside(&sandbox, "cudnn_doctor --no-gpu");
    pin("9.10.2.21");
    assert!(!Run::of(&mut doctor()).is("healthy").stderr.contains("warning: cudnn_"));

    let ran = Run::of(doctor().env("LD_LIBRARY_PATH", folder_in("CUDNN_TEST_9_1"))).is("healthy");
    for code in ["cudnn_shadowed", "cudnn_version_mismatch"] {
        assert!(fix_of(&ran, code, "warning").ends_with("out of LD_LIBRARY_PATH."));
    }
    // Another package may have asked for the newer one, and it serves this one too.
    pin("9.1.0.70");
    assert!(!Run::of(&mut doctor()).is("healthy").stderr.contains("cudnn_version_mismatch"));
}

#[test]
#[ignore = "needs cuDNN 9.1 and 9.10, and no other part of CUDA installed"]
fn with_old_wheels_on_a_bare_machine_9_1_is_passed_over() {
    let sandbox = venv_with("CUDNN_TEST_9_1");
    let lesson =
        |flags: &str| Run::of(&mut inside(&sandbox, &format!("run_from_heuristics {flags}")));
    fix_of(&lesson("").is("host_only"), "cudnn_too_old", "note");
    fix_of(&lesson("--cudnn .venv").is("unavailable"), "cudnn_too_old", "error");
    let profiler =
        Run::of(&mut inside(&sandbox, "cudnn_profile --device h100")).because("cudnn_too_old");
    assert!(!profiler.stderr.contains("--device host"));

    let fetched = folder_in("CUDNN_TEST_9_10").ancestors().nth(3).unwrap().to_owned();
    link(&sandbox, &fetched, ".cache/cudnn-samples/cudnn/cu12");
    let ran = lesson("").is("planned").says("passed over an install: cuDNN 9.1.0");
    assert_eq!(ran.json["environment"]["cudnn_version"], 91002);
}

#[test]
#[ignore = "needs cuDNN 9.1 and 9.10"]
fn with_old_wheels_9_10_plans_every_lesson_that_the_catalogue_expects() {
    run(&format!("cudnn_smoke --device h100 --cudnn {:?}", folder_in("CUDNN_TEST_9_10")))
        .is("planned");
}

#[test]
#[ignore = "needs a cuDNN for CUDA 12, with NVRTC 12.8"]
fn with_other_wheels_an_nvrtc_older_than_the_gpu_compiles_what_it_can_run() {
    let library = folder_in("CUDNN_TEST_CUDA12").join("../../cuda_nvrtc/lib/libnvrtc.so.12");
    let (nvrtc, text) =
        (gpu::Nvrtc::open(&library).unwrap(), "__global__ void nothing() {}".into());
    let source = gpu::Source { text, options: Vec::new() };
    let compile = |arch| nvrtc.compile(&source, arch).unwrap();
    assert!(compile(103) == compile(100) && compile(121) == compile(120));
    assert!(String::from_utf8_lossy(&compile(110)).contains(".target sm_100"));
    let warning =
        |arch| common::device::finding::Finding::nvrtc_too_old(&nvrtc.archs().unwrap(), arch);
    assert!(warning(120).is_none() && warning(121).is_some());
}

#[test]
#[ignore = "needs cuDNN"]
fn a_toolkit_that_cudnn_cannot_compile_with_is_a_warning() {
    let sandbox = Sandbox::new();
    let doctor = || Run::of(sandbox.command("cudnn_doctor --no-gpu").env("CUDA_HOME", "toolkit"));
    sandbox.write("toolkit/include/cuda_fp16.h", "");
    let before = doctor();
    if before.stderr.contains("feature_too_new") {
        return assert!(!before.stderr.contains("cuda_headers_missing"));
    }
    before.says("lacks cuda/std/tuple");
    sandbox.write("toolkit/include/cccl/cuda/std/tuple", "");
    assert!(!doctor().stderr.contains("cuda_headers_missing"));
    sandbox.write("toolkit/include/cuda.h", "#define CUDA_VERSION 11080\n");
    doctor().says("is for CUDA 11");
}
