//! What the dynamic loader would give a shared library, worked out without loading anything.

use std::fs::File;
use std::path::{Path, PathBuf};

use cudnn::search;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH, SHT_DYNAMIC};
use elf::{ElfStream, endian::AnyEndian};
use itertools::Itertools;

/// What a shared library or a program says of its dependencies.
#[derive(Debug, Clone, Default)]
pub struct Object {
    pub file: PathBuf,
    pub needed: Vec<String>,
    /// Searched before `LD_LIBRARY_PATH`, and also for what its dependencies need.
    pub rpath: Vec<PathBuf>,
    /// Searched after it. Where there is one, no `rpath` counts.
    pub runpath: Vec<PathBuf>,
}

impl Object {
    pub fn read(file: &Path) -> Option<Object> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(
            File::open(file.is_file().then_some(file)?).ok()?,
        )
        .ok()?;
        let entries = elf.dynamic().ok()??.iter().collect_vec();
        let dynamic =
            elf.section_headers().iter().find(|section| section.sh_type == SHT_DYNAMIC)?;
        let names = *elf.section_headers().get(dynamic.sh_link as usize)?;
        let names = elf.section_data_as_strtab(&names).ok()?;
        let texts = |tag| {
            let ours = entries.iter().filter(move |entry| entry.d_tag == tag);
            ours.filter_map(|entry| names.get(entry.d_val() as usize).ok())
        };
        let origin = file.parent()?.to_string_lossy();
        let folders = |tag| {
            let folders =
                texts(tag).flat_map(|list| list.split(':')).filter(|folder| !folder.is_empty());
            folders
                .map(|folder| {
                    folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin).into()
                })
                .collect()
        };
        let needed = texts(DT_NEEDED).map(str::to_owned).collect();
        Some(Object {
            file: file.to_owned(),
            needed,
            rpath: folders(DT_RPATH),
            runpath: folders(DT_RUNPATH),
        })
    }

    pub fn name(&self) -> String {
        self.file.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// The places that every program on this machine searches.
pub struct Loader {
    pub library_path: Vec<PathBuf>,
    system: Vec<PathBuf>,
}

impl Loader {
    pub fn new() -> Loader {
        Loader { library_path: search::library_path(), system: search::system_folders("") }
    }

    /// The file that `object` gets for a name. `inherited` is the rpath of whatever loads the object.
    pub fn find(&self, name: &str, object: &Object, inherited: &[PathBuf]) -> Option<PathBuf> {
        let early = object.rpath.iter().chain(inherited).filter(|_| object.runpath.is_empty());
        let folders = early.chain(&self.library_path).chain(&object.runpath).chain(&self.system);
        let folder = folders.into_iter().find(|folder| folder.join(name).is_file())?;
        Some(folder.canonicalize().ok()?.join(name))
    }
}
