//! Links the library that makes `libcuda.so` another name for `libcuda.so.1`.

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=embedded");
    // The linker records a need only for a library that it is shown. Zig's knows one by its ending.
    let needed = link("needed.so", "libcuda.so.1", None)?;
    link("alias", "libcuda.so", Some(&needed)).map(drop)
}

fn link(name: &str, soname: &str, needed: Option<&Path>) -> Result<PathBuf, Box<dyn Error>> {
    let output = Path::new(&env::var("OUT_DIR")?).join(name);
    let joined = |flag: &str, value: OsString| OsString::from_iter([flag.into(), value]);
    let status = Command::new(env::var("RUSTC")?)
        .args(["--edition=2024", "--crate-type=cdylib", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(["--target", &env::var("TARGET")?, "embedded/alias.rs", "-Copt-level=s"])
        .arg(format!("-Clink-arg=-Wl,-soname,{soname},--no-as-needed"))
        .args(needed.map(|file| joined("-Clink-arg=", file.into())))
        .args(env::var_os("RUSTC_LINKER").map(|linker| joined("-Clinker=", linker)))
        .arg("-o")
        .arg(&output)
        .status()?;
    if status.success() { Ok(output) } else { Err(format!("linking {soname}: {status}").into()) }
}
