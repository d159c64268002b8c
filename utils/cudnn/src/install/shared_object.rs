//! Opening one shared library so that a bad file is an error and not a signal.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use elf::{ElfStream, endian::AnyEndian};
use itertools::Itertools;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::error::InstallError;

/// Checks that `file` is whole. The loader maps a cut file without complaint, then dies of SIGBUS.
pub(super) fn check(file: &Path) -> Result<(), InstallError> {
    if !file.exists() {
        return Err(InstallError::Incomplete(file.to_owned()));
    }
    let corrupt = |detail: String| InstallError::Corrupt { file: file.to_owned(), detail };
    let opened = File::open(file).map_err(|error| corrupt(error.to_string()))?;
    let len = opened.metadata().map_err(|error| corrupt(error.to_string()))?.len();
    let elf = ElfStream::<AnyEndian, _>::open_stream(opened).map_err(|error| {
        corrupt(format!("its {len} bytes are not a whole shared library ({error})"))
    })?;
    let ends = elf.segments().iter().map(|part| part.p_offset.saturating_add(part.p_filesz));
    match ends.max() {
        Some(end) if end > len => Err(corrupt(format!("it has {len} bytes and needs {end}"))),
        _ => Ok(()),
    }
}

/// Opens a path or a name for the life of the process, resolving every symbol now.
pub(crate) fn open(library: &Path) -> Result<ManuallyDrop<libloading::Library>, String> {
    // SAFETY: the initialisers of NVIDIA's libraries have no preconditions.
    match unsafe { Library::open(Some(library.as_os_str()), RTLD_NOW | RTLD_LOCAL) } {
        Ok(opened) => Ok(ManuallyDrop::new(opened.into())),
        Err(error) => {
            Err(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))
        }
    }
}

/// Checks and opens one of cuDNN's own libraries.
pub(super) fn open_part(file: &Path) -> Result<ManuallyDrop<libloading::Library>, InstallError> {
    check(file)?;
    open(file).map_err(|detail| blame(file, detail))
}

/// Finds the party at fault in the loader's complaint about `file`.
pub(super) fn blame(file: &Path, detail: String) -> InstallError {
    let blames_file = detail.starts_with(&*file.to_string_lossy());
    let file = file.to_owned();
    match detail.split_once("undefined symbol") {
        Some((_, symbol)) if symbol.contains("cudnn") => InstallError::Mixed { file, detail },
        None if blames_file => InstallError::Corrupt { file, detail },
        _ => InstallError::Dependency { file, detail },
    }
}

/// The shared libraries that this process has really mapped, with links resolved.
pub fn mapped_libraries() -> Vec<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let paths = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    paths.filter(|path| path.contains(".so")).unique().map(PathBuf::from).collect()
}
