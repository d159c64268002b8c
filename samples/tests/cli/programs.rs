//! Why a framework would not find its cuDNN. The system's own loader confirms each finding and its fix.

use std::fs;
use std::process::Command;

use crate::environments::{PACKAGES, fix_of, inside, link, venv_with};
use crate::support::{Run, Sandbox, folder_in};

/// Makes an empty library at `path`, with the linker's `flags`.
fn library(sandbox: &Sandbox, path: &str, flags: &str) {
    let name = path.rsplit('/').next().unwrap();
    fs::create_dir_all(sandbox.path(path).parent().unwrap()).unwrap();
    let line = format!(
        "cc -shared -xc /dev/null -xnone -o {path} -Wl,-soname,{name},--no-as-needed {flags}"
    );
    assert!(shell(sandbox, &line).status().unwrap().success());
}

fn shell(sandbox: &Sandbox, script: &str) -> Command {
    let mut shell = inside(sandbox, "/bin/bash -ec");
    shell.arg(script).env("PATH", "/usr/bin:/bin");
    shell
}

fn describe(sandbox: &Sandbox, package: &str, headers: &str) {
    sandbox.write(
        &format!("{PACKAGES}/{package}.dist-info/METADATA"),
        format!("Metadata-Version: 2.1\n{headers}\n"),
    );
}

fn doctor(sandbox: &Sandbox, setup: &str) -> Run {
    let mut doctor = sandbox.shell(
        &format!("unset LD_LIBRARY_PATH CUDNN_PATH; {setup} PATH=;"),
        "cudnn_doctor --no-gpu",
    );
    Run::of(doctor.env("PATH", "/usr/bin:/bin"))
}

#[track_caller]
fn assert_quiet(ran: Run) {
    let ran = ran.is("healthy");
    assert!(
        !ran.stderr.contains(": program_") && !ran.stderr.contains("warning: cudnn_"),
        "{}",
        ran.stderr
    );
}

/// The library at `path` does not load, the doctor says `words`, and its fix mends both.
#[track_caller]
fn assert_mended(sandbox: &Sandbox, path: &str, words: &[&str]) {
    let loads = |setup: &str| {
        let listed = shell(sandbox, &format!("{setup} ldd {path}")).output().unwrap();
        listed.status.success() && !String::from_utf8_lossy(&listed.stdout).contains("not found")
    };
    assert!(!loads(""));
    let ran =
        words.iter().fold(doctor(sandbox, "").is("unavailable"), |ran, words| ran.says(words));
    let fix = fix_of(&ran, "program_misses_cudnn", "error").replace("Run: ", "") + ";";
    assert!(loads(&fix), "{fix}");
    assert_quiet(doctor(sandbox, &fix));
}

fn linked_to_9() -> String {
    format!("{:?}", folder_in("CUDNN_PATH").join("libcudnn.so.9"))
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_a_program_that_needs_cudnn_8_gets_one_beside_the_others_9() {
    let (sandbox, path) =
        (venv_with("CUDNN_PATH"), format!("{PACKAGES}/ctranslate2.libs/libctranslate2.so.4"));
    library(&sandbox, "old/libcudnn.so.8", "");
    library(&sandbox, &path, "old/libcudnn.so.8");
    describe(&sandbox, "ctranslate2-4.4.0", "");
    describe(&sandbox, "torch-2.9.0", "Requires-Dist: nvidia-cudnn-cu13==9.13.0.50");
    sandbox.script(
        ".venv/bin/python",
        r#"[ "$1 $2 $3 $5 $7" = '-m pip install --target nvidia-cudnn-cu12==8.*' ] &&
           mkdir -p "$6/nvidia/cudnn/lib" && cp old/* "$6/nvidia/cudnn/lib""#,
    );
    assert_mended(&sandbox, &path, &["ctranslate2 4.4.0 needs libcudnn.so.8"]);
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_a_program_with_no_path_to_the_wheel_is_told_of_it() {
    let path = format!("{PACKAGES}/onnxruntime/capi/libonnxruntime_providers_cuda.so");
    let sandbox = venv_with("CUDNN_PATH");
    library(&sandbox, &path, &linked_to_9());
    describe(&sandbox, "onnxruntime_gpu-1.20.0", "");
    assert_mended(&sandbox, &path, &["onnxruntime-gpu 1.20.0 needs libcudnn.so.9", "will miss"]);
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_a_relative_path_serves_from_lib_and_misses_from_lib64() {
    let sandbox = venv_with("CUDNN_PATH");
    let flags = format!("{} -Wl,-rpath,'$ORIGIN/../../nvidia/cudnn/lib'", linked_to_9());
    library(&sandbox, &format!("{PACKAGES}/torch/lib/libtorch_cuda.so"), &flags);
    assert_quiet(doctor(&sandbox, ""));

    fs::remove_dir_all(sandbox.path(PACKAGES).join("torch")).unwrap();
    let path = PACKAGES.replace("/lib/", "/lib64/") + "/torch/lib/libtorch_cuda.so";
    library(&sandbox, &path, &flags);
    assert_mended(&sandbox, &path, &["torch needs libcudnn.so.9", "it looks in", "lib64"]);
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_only_a_pin_that_applies_and_is_not_served_is_named() {
    let newer = "Requires-Dist: nvidia-cudnn-cu13>=9.999";
    for (headers, is_named) in [
        (format!("License: One\n        \n        two\n\n        three\n{newer}"), true),
        (format!("{newer}; sys_platform == 'linux' and python_version >= '3.9'"), true),
        (format!("{newer}; sys_platform == 'win32'"), false),
        (format!("Provides-Extra: cuda\n{newer}; extra == 'cuda'"), false),
        (format!("\nThe description says:\n{newer}"), false),
        ("Requires-Dist: nvidia-cudnn-cu13==9.10.2.21".into(), false),
    ] {
        let sandbox = venv_with("CUDNN_PATH");
        describe(&sandbox, "torch-2.8.0", &headers);
        let ran = doctor(&sandbox, "").is("healthy");
        assert_eq!(ran.stderr.contains("cudnn_version_mismatch"), is_named, "{headers}");
    }
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_a_conda_pin_is_met_by_a_version_that_suits_every_package() {
    let sandbox = Sandbox::new();
    for file in fs::read_dir(folder_in("CUDNN_PATH")).unwrap().flatten() {
        link(&sandbox, &file.path(), &format!("conda/lib/{}", file.file_name().display()));
    }
    for (name, versions) in [("jaxlib", ">=9.2.1.18,<9.3.0a0"), ("pytorch", ">=9.1.0.70,<10.0a0")] {
        let record = serde_json::json!({"name": name, "version": "1", "depends": ["python", format!("cudnn {versions}")]});
        sandbox.write(&format!("conda/conda-meta/{name}-1-h0.json"), record.to_string());
    }
    let ran = doctor(&sandbox, "export CONDA_PREFIX=conda;").says("jaxlib 1 needs cudnn>=9.2.1.18");
    let fix = fix_of(&ran, "cudnn_version_mismatch", "warning");
    assert!(fix.contains("conda install") && fix.contains("<9.3.0a0,>=9.1.0.70"), "{fix}");
    assert!(!ran.stderr.contains("pytorch 1 needs"));
}

#[test]
#[ignore = "needs cuDNN, and no other part of CUDA installed"]
fn on_a_bare_machine_two_cuda_runtimes_are_named_beside_a_frontend_that_refuses_them() {
    let sandbox = venv_with("CUDNN_PATH");
    library(&sandbox, "twelve/libcudart.so.12", "");
    library(&sandbox, "thirteen/libcudart.so.13", "");
    let both = "export LD_LIBRARY_PATH=$PWD/twelve:$PWD/thirteen;";
    assert_quiet(doctor(&sandbox, both));

    describe(&sandbox, "nvidia_cudnn_frontend-1.16.0", "");
    let ran =
        doctor(&sandbox, both).says("twelve/libcudart.so.12").says("thirteen/libcudart.so.13");
    assert!(
        fix_of(&ran, "program_sees_two_runtimes", "error")
            .ends_with("twelve out of LD_LIBRARY_PATH.")
    );
    assert_quiet(doctor(&sandbox, "export LD_LIBRARY_PATH=$PWD/thirteen;"));
}
