//! Broken installs, made of links to real libraries, and drivers that only refuse to start.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use itertools::Itertools;
use serde_json::Value;

use crate::support::{Run, Sandbox, folder_in, run};

/// A sandbox whose `lib` holds links to cuDNN, cuBLAS and NVRTC, less the names that contain `without`.
fn install(without: &[&str]) -> Sandbox {
    let (sandbox, healthy) = (Sandbox::new(), run("cudnn_doctor --no-gpu"));
    fs::create_dir(sandbox.path("lib")).unwrap();
    let libraries =
        healthy.list("libraries").iter().map(|library| Path::new(library.as_str().unwrap()));
    for file in libraries
        .filter_map(Path::parent)
        .unique()
        .flat_map(|folder| fs::read_dir(folder).unwrap().flatten())
    {
        let name = file.file_name().into_string().unwrap();
        let is_wanted =
            ["libcudnn", "libcublas", "libnvrtc"].iter().any(|start| name.starts_with(start));
        if is_wanted && !without.iter().any(|part| name.contains(part)) {
            symlink(file.path(), sandbox.path("lib").join(name)).ok();
        }
    }
    sandbox
}

fn with_driver(sandbox: &Sandbox, init: u32, version: u32) {
    let source = format!(
        "int cuInit(unsigned f) {{ return {init}; }} int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }}"
    );
    compile_driver(sandbox, &source);
}

fn compile_driver(sandbox: &Sandbox, source: &str) {
    compile(sandbox, "libcuda.so.1", source);
}

fn compile(sandbox: &Sandbox, library: &str, source: &str) {
    sandbox.write("first/source.c", source);
    let mut cc = Command::new("cc");
    cc.current_dir(sandbox.path("first")).args(["-shared", "-fPIC", "-o", library, "source.c"]);
    assert!(cc.status().unwrap().success());
}

/// Runs with the sandbox's `first` folder on the loader's path, and no Python to ask for wheels.
fn examine(sandbox: &Sandbox, line: &str) -> Run {
    Run::of(
        sandbox
            .command(line)
            .env("LD_LIBRARY_PATH", sandbox.path("first"))
            .env("PATH", "")
            .env_remove("CUDNN_PATH"),
    )
}

#[track_caller]
fn finding<'a>(ran: &'a Run, code: &str, severity: &str) -> &'a str {
    let is_it = |finding: &&Value| finding["code"] == code && finding["severity"] == severity;
    let found = ran
        .list("findings")
        .iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("no {severity} {code}:\n{}", ran.stderr));
    assert_ne!(found["fix"], "");
    found["message"].as_str().unwrap()
}

/// The doctor finds the fault, and a sample that cannot start gives the same diagnosis.
#[track_caller]
fn assert_broken(sandbox: &Sandbox, code: &str, evidence: &str) {
    for line in
        ["cudnn_doctor --no-gpu --cudnn lib", "run_from_heuristics --device h100 --cudnn lib"]
    {
        let ran = examine(sandbox, line).is("unavailable");
        assert!(finding(&ran, code, "error").contains(evidence), "{}", ran.stderr);
    }
}

#[test]
fn a_stub_beside_the_driver_is_never_opened() {
    let sandbox = Sandbox::new();
    let failing = |init: u32, code: u32| {
        format!(
            "int cuInit() {{ return {init}; }} int cuDeviceGetCount() {{ return {code}; }}
             int cuGraphInstantiateWithFlags() {{ return {code}; }}
             int cuGetErrorName() {{ return 1; }} int cuGetErrorString() {{ return 1; }}"
        )
    };
    compile_driver(&sandbox, &failing(0, 802));
    compile(&sandbox, "libcuda.so", &failing(34, 34));
    finding(&examine(&sandbox, "cudnn_doctor --cudnn ."), "fabric_manager", "error");
}

#[test]
fn the_drivers_version_is_nvmls_and_never_wsl2s_file_name() {
    let sandbox = Sandbox::new();
    with_driver(&sandbox, 100, 13000);
    fs::rename(sandbox.path("first/libcuda.so.1"), sandbox.path("first/libcuda.so.1.1")).unwrap();
    symlink("libcuda.so.1.1", sandbox.path("first/libcuda.so.1")).unwrap();
    let version = || examine(&sandbox, "cudnn_doctor --cudnn .").json["driver"]["version"].take();
    compile(&sandbox, "libnvidia-ml.so.1", "int nvmlInit_v2() { return 9; }");
    assert!(version().is_null());
    let source = r#"#include <string.h>
        int nvmlInit_v2() { return 0; } int nvmlInitWithFlags() { return 0; } int nvmlShutdown() { return 0; }
        int nvmlSystemGetDriverVersion(char *text, unsigned n) { strcpy(text, "576.88"); return 0; }"#;
    compile(&sandbox, "libnvidia-ml.so.1", source);
    assert_eq!(version(), "576.88");
}

#[test]
fn a_folder_that_may_not_be_read_is_not_called_empty() {
    let sandbox = Sandbox::new();
    sandbox.write("lib/libcudnn.so.9", "");
    fs::set_permissions(sandbox.path("lib"), fs::Permissions::from_mode(0o000)).unwrap();
    // Root reads anything, unless it gives that right up.
    let as_user = "[ $UID != 0 ] || exec setpriv --bounding-set=-dac_override,-dac_read_search";
    let line = "cudnn_doctor --no-gpu --cudnn lib";
    let ran = Run::of(&mut sandbox.shell(&format!("{as_user} \"$0\"/{line} \"$@\";"), line));
    fs::set_permissions(sandbox.path("lib"), fs::Permissions::from_mode(0o700)).unwrap();
    finding(&ran, "no_permission", "error");
}

#[test]
fn a_driver_that_refuses_is_named_and_never_stepped_down_from() {
    for (init, code) in [
        (34, "driver_stub"),
        (100, "no_device"),
        (802, "fabric_manager"),
        (803, "driver_mismatch"),
        (804, "driver_mismatch"),
        (46, "gpu_busy"),
    ] {
        let sandbox = Sandbox::new();
        with_driver(&sandbox, init, 13000);
        let doctor = examine(&sandbox, "cudnn_doctor --cudnn .").is("unavailable");
        finding(&doctor, code, "error");
        finding(&doctor, "cudnn_missing", "error");
        let lesson = examine(&sandbox, "run_from_heuristics --cudnn .")
            .is("unavailable")
            .because("--device host works");
        finding(&lesson, code, "error");
        examine(&sandbox, "cudnn_smoke --cudnn .").is("unavailable").because(code);
    }
}

#[test]
fn hidden_gpus_quote_the_variable() {
    let sandbox = Sandbox::new();
    with_driver(&sandbox, 100, 13000);
    let ran = Run::of(
        sandbox
            .command("cudnn_doctor")
            .env("LD_LIBRARY_PATH", sandbox.path("first"))
            .env("CUDA_VISIBLE_DEVICES", "-1"),
    );
    assert!(finding(&ran, "no_device", "error").contains("CUDA_VISIBLE_DEVICES=\"-1\""));
}

#[test]
fn a_driver_that_crashes_does_not_take_the_doctor_with_it() {
    let sandbox = Sandbox::new();
    compile_driver(&sandbox, "int cuInit(unsigned f) { __builtin_trap(); }");
    assert!(
        finding(&examine(&sandbox, "cudnn_doctor --cudnn ."), "driver_error", "error")
            .contains("crashed")
    );
}

#[test]
#[ignore = "needs cuDNN"]
fn the_probe_that_only_loads_cudnn_sees_no_gpu() {
    let sandbox = install(&[]);
    compile_driver(
        &sandbox,
        r#"#include <stdio.h>
        #include <stdlib.h>
        int cuInit(unsigned f) { return 46; }
        int cuDriverGetVersion(int *v) { *v = 13000; return 0; }
        __attribute__((constructor)) static void tell(void) {
            if (!getenv("CUDNN_SAMPLES_PROBE_LOAD")) return;
            FILE *file = fopen("visible", "w");
            fprintf(file, "[%s]", getenv("CUDA_VISIBLE_DEVICES"));
            fclose(file);
        }"#,
    );
    examine(&sandbox, "cudnn_doctor --cudnn lib").is("unavailable");
    assert_eq!(sandbox.read("visible"), "[]");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_lesson_that_cannot_open_its_gpu_loads_cudnn_only_in_a_child() {
    let sandbox = install(&[]);
    with_driver(&sandbox, 46, 13000);
    let mut lesson = sandbox.command("run_from_heuristics --device 1 --cudnn lib");
    lesson.env("LD_LIBRARY_PATH", sandbox.path("first"));
    let ran = Run::of(lesson.env("LD_DEBUG", "files")).because("--device h100 works");
    let loads_ops = |line: &&str| line.contains("calling init") && line.contains("libcudnn_ops");
    assert_eq!(ran.stderr.lines().find(loads_ops), None);
    assert!(ran.stderr.contains("calling init"));
}

#[test]
fn a_named_folder_is_final_even_if_empty_or_of_cudnn_8() {
    let sandbox = Sandbox::new();
    sandbox.write("lib/readme", "");
    assert_broken(&sandbox, "cudnn_missing", "lib");
    Run::of(sandbox.command("run_dp4a --device h100").env("CUDNN_PATH", "lib"))
        .because("Make CUDNN_PATH the folder");
    sandbox.write("lib/libcudnn.so.8", "");
    assert_broken(&sandbox, "cudnn_wrong_major", "libcudnn.so.8");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_whole_install_is_healthy_and_only_its_own_libraries_are_mapped() {
    let ran = examine(&install(&[]), "cudnn_doctor --no-gpu --cudnn .").is("healthy");
    let mapped = ran
        .list("libraries")
        .iter()
        .filter_map(Value::as_str)
        .filter(|path| path.contains("/libcudnn"))
        .collect_vec();
    assert!(
        mapped.len() >= 8 && mapped.iter().map(|path| Path::new(path).parent()).all_equal(),
        "{mapped:?}"
    );
}

#[test]
#[ignore = "needs cuDNN"]
fn a_missing_or_cut_part_is_named() {
    for part in ["libcudnn_graph", "libcudnn_ops", "libcudnn_engines_precompiled"] {
        assert_broken(&install(&[part]), "cudnn_incomplete", part);
    }
    let (sandbox, ops) = (
        install(&["libcudnn_ops"]),
        fs::read(folder_in("CUDNN_PATH").join("libcudnn_ops.so.9")).unwrap(),
    );
    sandbox.write("lib/libcudnn_ops.so.9", &ops[..ops.len() / 2]);
    assert_broken(&sandbox, "cudnn_corrupt", "libcudnn_ops");
}

#[test]
#[ignore = "needs cuDNN"]
fn a_broken_zlib_is_not_blamed_on_cudnn() {
    let sandbox = install(&[]);
    sandbox.write("first/libz.so.1", "");
    assert_broken(&sandbox, "dependency_missing", "libz.so.1");
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_each_missing_companion_is_named() {
    let ran = examine(&install(&["libcudnn_ops"]), "cudnn_doctor --cudnn lib").is("unavailable");
    finding(&ran, "driver_missing", "error");
    finding(&ran, "cudnn_incomplete", "error");
    assert_broken(&install(&["libcublas"]), "cublaslt_missing", "libcublasLt.so");
    let ran = examine(&install(&["libnvrtc"]), "cudnn_doctor --no-gpu --cudnn lib").is("healthy");
    finding(&ran, "nvrtc_missing", "warning");
    examine(&Sandbox::new(), "run_from_heuristics").is("host_only").says("fetch_cudnn.sh");
    examine(&Sandbox::new(), "cudnn_smoke").is("unavailable").because("driver_missing");
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_the_search_finds_each_kind_of_place() {
    let (sandbox, library) = (install(&[]), "nvidia/cudnn/lib");
    let place = |folder: &str| {
        fs::create_dir_all(sandbox.path(folder).parent().unwrap()).unwrap();
        symlink(sandbox.path("lib"), sandbox.path(folder)).unwrap();
    };
    let source = |variable: &str, value: &str| {
        let mut doctor = sandbox.command("cudnn_doctor --no-gpu");
        doctor
            .env_remove("CUDNN_PATH")
            .env_remove("LD_LIBRARY_PATH")
            .env("PATH", "")
            .env(variable, sandbox.path(value));
        Run::of(&mut doctor).is("healthy").json["installs"][0]["source"].clone()
    };
    place(&format!("venv/lib/python3.12/site-packages/{library}"));
    place(&format!("cache/cudnn-samples/cudnn/cu13/{library}"));
    sandbox.script(
        "bin/python3",
        &format!("echo {}", sandbox.path("venv/lib/python3.12/site-packages").display()),
    );
    assert_eq!(source("LD_LIBRARY_PATH", "lib"), "LD_LIBRARY_PATH");
    assert_eq!(source("VIRTUAL_ENV", "venv"), "the active venv");
    assert_eq!(source("CONDA_PREFIX", "."), "the active conda environment");
    assert_eq!(source("PATH", "bin"), "python3's packages");
    assert_eq!(source("XDG_CACHE_HOME", "cache"), "fetch_cudnn.sh");
}

#[test]
#[ignore = "needs two more cuDNNs"]
fn with_other_wheels_a_mixed_folder_is_an_error() {
    for part in
        ["libcudnn_ops.so.9", "libcudnn_engines_precompiled.so.9", "libcudnn_heuristic.so.9"]
    {
        let sandbox = install(&[part]);
        symlink(folder_in("CUDNN_TEST_OLDER").join(part), sandbox.path("lib").join(part)).unwrap();
        assert_broken(&sandbox, "cudnn_mixed", part);
    }
}

#[test]
#[ignore = "needs two more cuDNNs"]
fn with_other_wheels_a_second_install_on_the_loaders_path_is_only_a_warning() {
    let (sandbox, older) = (install(&[]), folder_in("CUDNN_TEST_OLDER"));
    symlink(&older, sandbox.path("first")).unwrap();
    finding(
        &examine(&sandbox, "cudnn_doctor --no-gpu --cudnn lib").is("healthy"),
        "cudnn_mixed",
        "warning",
    );
    let lesson = examine(&sandbox, "run_from_heuristics --device h100 --cudnn lib").is("planned");
    assert!(!lesson.json["environment"]["libraries"].to_string().contains(older.to_str().unwrap()));
    finding(&examine(&sandbox, "cudnn_doctor --no-gpu").is("healthy"), "feature_too_new", "note");
}

#[test]
#[ignore = "needs two more cuDNNs"]
fn with_other_wheels_a_cuda_12_driver_passes_over_cuda_13() {
    let (sandbox, cuda13, cuda12) =
        (Sandbox::new(), folder_in("CUDNN_TEST_OLDER"), folder_in("CUDNN_TEST_CUDA12"));
    with_driver(&sandbox, 0, 12040);
    let doctor =
        |folder: &Path| examine(&sandbox, &format!("cudnn_doctor --cudnn '{}'", folder.display()));
    let objects_to = |ran: &Run, folder: &Path| {
        ran.list("findings").iter().any(|found| {
            found["code"] == "driver_too_old"
                && found["message"].as_str().unwrap().contains(folder.to_str().unwrap())
        })
    };
    assert!(objects_to(&doctor(&cuda13), &cuda13));
    assert!(!doctor(&cuda12).column("findings", "code").contains(&&"driver_too_old".into()));

    let both = std::env::join_paths([&sandbox.path("first"), &cuda13, &cuda12]).unwrap();
    let ran = Run::of(
        sandbox.command("cudnn_doctor").env_remove("CUDNN_PATH").env("LD_LIBRARY_PATH", both),
    );
    let in_use = ran.list("installs").iter().find(|install| install["in_use"] == true).unwrap();
    assert!(objects_to(&ran, &cuda13) && in_use["cuda_major"] == 12);
}

#[test]
#[ignore = "needs two more cuDNNs, and no other part of CUDA installed"]
fn with_other_wheels_on_a_bare_machine_cuda_12_plans_and_lacks_only_headers() {
    let flag = format!("--cudnn '{}'", folder_in("CUDNN_TEST_CUDA12").display());
    examine(&Sandbox::new(), &format!("run_from_heuristics {flag}"))
        .is("planned")
        .says("for CUDA 12");
    finding(
        &examine(&Sandbox::new(), &format!("cudnn_doctor --no-gpu {flag}")).is("healthy"),
        "cuda_headers_missing",
        "warning",
    );
}
