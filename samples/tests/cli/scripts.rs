//! The shell scripts, as far as they go without a download.

use std::os::unix::fs::symlink;

use crate::support::{Run, Sandbox, bin_dir, root};

fn script(name: &str) -> String {
    format!("'{}'", root().join("scripts").join(name).display())
}

#[test]
fn run_all_works_from_an_unpacked_tarball_and_takes_the_cudnn_beside_it() {
    let sandbox = Sandbox::new();
    sandbox.write("a folder/cudnn/lib/libcudnn.so.8", "");
    sandbox.script(
        "a folder/run_all.sh",
        &format!("exec bash -c \"$(cat {})\" \"$0\" \"$@\"", script("run_all.sh")),
    );
    let line = format!(
        "'{}' --device h100 --only run_dp4a",
        sandbox.path("a folder/run_all.sh").display()
    );
    sandbox.run(&line).is("invalid").because("--bin-dir");
    symlink(bin_dir(), sandbox.path("a folder/bin")).unwrap();
    Run::of(sandbox.command(&line).env_remove("CUDNN_PATH"))
        .is("unavailable")
        .because("cudnn_wrong_major");
    sandbox
        .run(&format!(
            "{} --bin-dir 'a folder/bin' --device host --only run_dp4a",
            script("run_all.sh")
        ))
        .is("host_only");
}

#[test]
fn missing_prerequisites_are_all_named_before_anything_is_fetched() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/cargo", "echo cargo 1.70.0");
    for tool in ["bash", "dirname", "realpath", "sed", "cut", "sort"] {
        let path = std::env::split_paths(&std::env::var_os("PATH").unwrap())
            .map(|folder| folder.join(tool))
            .find(|path| path.exists());
        symlink(path.unwrap(), sandbox.path("bin").join(tool)).unwrap();
    }
    for name in ["quickstart.sh", "test.sh"] {
        let output =
            sandbox.command(&script(name)).env("PATH", sandbox.path("bin")).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(3)
                && ["this is 1.70.0", "C linker", "pip"].iter().all(|need| said.contains(need)),
            "{said}"
        );
    }
}

#[test]
fn a_fetch_states_the_licence_first_and_spares_what_it_did_not_make() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/python3", r#"[ "$3" = --version ] || { echo "pip got $*"; exit 1; }"#);
    let fetch = |flags: &str| {
        let path = format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap());
        let output = sandbox
            .command(&format!("{} {flags}", script("fetch_cudnn.sh")))
            .env("PATH", path)
            .output()
            .unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    let (code, said) = fetch("--cuda=12 --dest new");
    let (before, after) = said.split_once("pip got").unwrap();
    assert!(
        code == 3
            && before.contains("GB")
            && before.contains("licences")
            && after.contains("nvidia-cudnn-cu12=="),
        "{said}"
    );
    assert_eq!(std::fs::read_dir(sandbox.path("new")).unwrap().count(), 0);

    sandbox.write("mine/nvidia/notes", "kept");
    assert_eq!(
        ["--cuda 13 --dest mine", "--cuda 11", "--dest"].map(|flags| fetch(flags).0),
        [2; 3]
    );
    assert_eq!(sandbox.read("mine/nvidia/notes"), "kept");
}

#[test]
fn a_jetson_is_sent_to_jetpack() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/uname", "[ $1 = -r ] && echo 5.15.148-tegra || echo Linux");
    let path = format!("{}:/usr/bin:/bin", sandbox.path("bin").display());
    let ended = sandbox.command(&script("fetch_cudnn.sh")).env("PATH", path).output().unwrap();
    assert_eq!(ended.status.code(), Some(3));
    assert!(String::from_utf8_lossy(&ended.stderr).contains("JetPack"));
}
