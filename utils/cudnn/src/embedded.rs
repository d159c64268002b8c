//! The two tiny programs that `build.rs` compiles. They run from memory, so nothing is installed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};

/// A file in memory, with a path that holds in this process and its children until they exec.
pub(crate) struct Embedded {
    pub path: PathBuf,
    _file: File,
}

impl Embedded {
    pub fn no_driver() -> io::Result<Self> {
        Self::new("no-driver", include_bytes!(concat!(env!("OUT_DIR"), "/no_driver")))
    }

    pub fn identify() -> io::Result<Self> {
        Self::new("identify-cudnn", include_bytes!(concat!(env!("OUT_DIR"), "/identify")))
    }

    fn new(name: &str, bytes: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        Ok(Embedded { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), _file: file })
    }
}
