//! Compiles the two tiny programs in `embedded/`, which the crate carries as bytes.

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=embedded");
    compile("no_driver", &["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libcuda.so.1"])?;
    compile("identify", &["--crate-type=bin"])
}

fn compile(name: &str, flags: &[&str]) -> Result<(), Box<dyn Error>> {
    let linker =
        env::var_os("RUSTC_LINKER").map(|linker| OsString::from_iter(["-Clinker=".into(), linker]));
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "-Cpanic=abort", "-Copt-level=s", "-Cstrip=symbols"])
        .args(["--target", &env::var("TARGET")?])
        .args(flags)
        .args(linker)
        .arg(format!("embedded/{name}.rs"))
        .arg("-o")
        .arg(Path::new(&env::var("OUT_DIR")?).join(name))
        .status()?;
    if status.success() { Ok(()) } else { Err(format!("embedded/{name}.rs: {status}").into()) }
}
