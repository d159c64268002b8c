//! Which of an environment's packages use cuDNN, and what each would be given when it asks for it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use common::child::shell_line;
use common::device::finding::{Finding, Severity};
use common::device::python::{Package, Packages};
use itertools::Itertools;
use rayon::prelude::*;

use crate::loader::{Loader, Object};

/// Libraries that open cuDNN by name as they run, and whose dependencies do not show it.
const OPEN_IT_LATER: [&str; 1] = ["libonnxruntime_providers_cuda.so"];
/// Packages that hold cudnn-frontend. Before 1.26 that refuses to start beside two CUDA runtimes.
const HOLD_THE_FRONTEND: [&str; 2] = ["nvidia-cudnn-frontend", "transformer-engine"];
const RUNTIME_VARIABLE: &str = "CUDNN_FRONTEND_CUDART_LIB_NAME";
const DEEPEST: usize = 4;

/// A package's shared libraries.
pub struct Program {
    /// Such as "torch 2.8.0", or a folder's name where no metadata claims it.
    pub label: String,
    objects: Vec<Object>,
    /// The rpath of the environment's Python.
    of_python: Vec<PathBuf>,
}

/// One library's call for a part of cuDNN.
pub struct Need<'a> {
    object: &'a Object,
    library: String,
    /// What the loader would give it.
    pub found: Option<PathBuf>,
}

/// Every package that has a shared library, other than NVIDIA's own libraries.
pub fn programs(packages: &Packages) -> Vec<Program> {
    let of_python = packages.prefix().join("bin/python").canonicalize().ok();
    let of_python = of_python.and_then(|file| Object::read(&file)).unwrap_or_default().rpath;
    let mut files = packages
        .installed
        .par_iter()
        .map(|package| (package.label(), package.files()))
        .collect::<Vec<_>>();
    let tops = |file: &PathBuf| {
        packages
            .folders
            .iter()
            .find_map(|folder| Some(folder.join(file.strip_prefix(folder).ok()?.iter().next()?)))
    };
    let claimed: HashSet<PathBuf> =
        files.iter().flat_map(|(_, files)| files).filter_map(tops).collect();
    for folder in packages
        .folders
        .iter()
        .flat_map(|folder| entries(folder))
        .filter(|folder| !claimed.contains(folder))
    {
        let name = folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .trim_end_matches(".libs")
            .to_lowercase()
            .replace('_', "-");
        let owner = packages
            .installed
            .iter()
            .find(|package| package.name == name || package.name == format!("{name}-gpu"));
        files.push((owner.map_or(name, Package::label), below(&folder, DEEPEST)));
    }
    let is_library = |file: &&PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        (name.ends_with(".so") || name.contains(".so."))
            && !packages.folders.iter().any(|folder| file.starts_with(folder.join("nvidia")))
    };
    let by_label = files.into_iter().into_group_map().into_iter().sorted().collect_vec();
    let read = |(label, files): (String, Vec<Vec<PathBuf>>)| {
        let objects = files
            .concat()
            .iter()
            .filter(is_library)
            .filter_map(|file| Object::read(file))
            .collect();
        Program { label, objects, of_python: of_python.clone() }
    };
    by_label.into_par_iter().map(read).filter(|program| !program.objects.is_empty()).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn below(path: &Path, depth: usize) -> Vec<PathBuf> {
    let inside = entries(path).filter(|_| depth > 0).flat_map(|entry| below(&entry, depth - 1));
    inside.chain([path.to_owned()]).collect()
}

/// The number after `.so.`.
fn major(library: &str) -> Option<u32> {
    library.split_once(".so.")?.1.split('.').next()?.parse().ok()
}

impl Program {
    /// Its libraries' calls for cuDNN. `pinned` is the major version that its metadata asks for.
    pub fn needs(&self, loader: &Loader, pinned: u32) -> Vec<Need<'_>> {
        let is_bundled = |library: &str| self.objects.iter().any(|object| object.name() == library);
        let wanted = |object: &Object| {
            let (name, mut paths) = (object.name(), object.rpath.iter().chain(&object.runpath));
            let linked = object.needed.iter().find(|library| library.starts_with("libcudnn"));
            match linked {
                Some(library) => (!is_bundled(library)).then(|| library.clone()),
                // A wheel may bundle only cuDNN's small front, under a new name. That opens the real parts.
                None if name.starts_with("libcudnn-") => major(&name).map(|major| match major {
                    ..9 => format!("libcudnn_ops_infer.so.{major}"),
                    _ => format!("libcudnn_ops.so.{major}"),
                }),
                None => {
                    let opens_it = OPEN_IT_LATER.contains(&&*name)
                        || paths.any(|folder| folder.ends_with("cudnn/lib"));
                    opens_it.then(|| format!("libcudnn.so.{pinned}"))
                }
            }
        };
        let mut needs = self
            .objects
            .iter()
            .filter_map(|object| {
                let library = wanted(object)?;
                Some(Need { object, found: self.find(&library, object, loader), library })
            })
            .collect_vec();
        // What a library is linked to says more than a folder on its path.
        let is_linked = |need: &Need| need.object.needed.contains(&need.library);
        if needs.iter().any(is_linked) {
            needs.retain(is_linked);
        }
        needs
    }

    fn find(&self, library: &str, object: &Object, loader: &Loader) -> Option<PathBuf> {
        let callers = self
            .objects
            .iter()
            .filter(|other| other.needed.contains(&object.name()) && other.runpath.is_empty());
        let inherited =
            callers.flat_map(|caller| &caller.rpath).chain(&self.of_python).cloned().collect_vec();
        loader.find(library, object, &inherited)
    }

    /// Says so if none of its libraries would get its cuDNN. `elsewhere` are the folders that have one.
    pub fn missing(
        &self,
        needs: &[Need],
        packages: &Packages,
        loader: &Loader,
        elsewhere: &[&Path],
    ) -> Option<Finding> {
        // Once one library of a process has loaded it, the others share it.
        let is_loaded = |need: &Need| {
            needs.iter().any(|other| other.library == need.library && other.found.is_some())
        };
        let Need { object, library, .. } = needs.iter().find(|need| !is_loaded(need))?;
        let wheels = packages
            .folders
            .iter()
            .flat_map(|folder| entries(&folder.join("nvidia")))
            .map(|wheel| wheel.join("lib"))
            .collect_vec();
        let holder = |library: &str| {
            let mut folders = wheels.iter().map(PathBuf::as_path).chain(elsewhere.iter().copied());
            std::path::absolute(folders.find(|folder| folder.join(library).is_file())?).ok()
        };
        let lacking =
            object.needed.iter().filter(|other| self.find(other, object, loader).is_none());
        let companions = lacking.filter_map(|other| holder(other));
        let export = |first: PathBuf| {
            let folders = [first]
                .into_iter()
                .chain(companions)
                .unique()
                .map(|folder| shell_line([folder]))
                .join(":");
            format!("export LD_LIBRARY_PATH={folders}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}")
        };
        let start = format!("{} needs {library}, for {}", self.label, object.file.display());
        let (message, fix) = match holder(library) {
            Some(folder) => {
                let own = object
                    .rpath
                    .iter()
                    .chain(&object.runpath)
                    .find(|path| path.ends_with("cudnn/lib"));
                let why = own.map_or("it has no path to that folder".into(), |own| {
                    format!("it looks in {}", own.display())
                });
                (
                    format!(
                        "{start}. That is in {}, which its loader will miss: {why}",
                        folder.display()
                    ),
                    export(folder),
                )
            }
            None => {
                let (cudnn, cuda) = (
                    major(library)?,
                    object.needed.iter().find(|name| name.starts_with("libcudart")),
                );
                // In a folder of its own it replaces no wheel that another package needs.
                let folder =
                    std::path::absolute(packages.prefix().join(format!("cudnn{cudnn}"))).ok()?;
                let wheel = format!(
                    "nvidia-cudnn-cu{}=={cudnn}.*",
                    cuda.and_then(|name| major(name)).unwrap_or(12)
                );
                let install = format!(
                    "{} --no-deps --target {}",
                    packages.pip("install"),
                    shell_line([folder.as_os_str(), wheel.as_ref()])
                );
                (
                    format!(
                        "{start}, and there is no cuDNN {cudnn} in its reach. No other major version serves it"
                    ),
                    format!("{install} && {}", export(folder.join("nvidia/cudnn/lib"))),
                )
            }
        };
        Some(Finding::error("program_misses_cudnn", message, &format!("Run: {fix}")))
    }
}

/// Says so if a package that holds cudnn-frontend can load the CUDA runtimes 12 and 13.
pub fn two_runtimes(
    packages: &Packages,
    programs: &[Program],
    loader: &Loader,
    wanted: u32,
) -> Option<Finding> {
    let holder = packages
        .installed
        .iter()
        .find(|package| HOLD_THE_FRONTEND.iter().any(|name| package.name.starts_with(name)))?;
    let release: Vec<u32> = holder.version.split('.').map_while(|part| part.parse().ok()).collect();
    let only_warns = holder.name == HOLD_THE_FRONTEND[0] && release >= vec![1, 26];
    let reach = |cuda: u32| {
        let library = format!("libcudart.so.{cuda}");
        // A runtime that any package of the process has loaded is found by its name as well.
        let linking = programs
            .iter()
            .flat_map(|program| program.objects.iter().map(move |object| (program, object)));
        let mut linking = linking.filter(|(program, object)| {
            program.label == holder.label() || object.needed.contains(&library)
        });
        loader.find(&library, &Object::default(), &[]).or_else(|| {
            linking.find_map(|(program, object)| program.find(&library, object, loader))
        })
    };
    let (kept, other) = (reach(wanted)?, reach(if wanted == 12 { 13 } else { 12 })?);
    if only_warns && std::env::var_os(RUNTIME_VARIABLE).is_some() {
        return None;
    }
    let choose = format!("export {RUNTIME_VARIABLE}=libcudart.so.{wanted}");
    let on_path = loader
        .library_path
        .iter()
        .filter(|_| kept.parent() != other.parent())
        .find(|folder| folder.canonicalize().ok().as_deref() == other.parent());
    let fix = match (only_warns, on_path) {
        (true, _) => format!("Run: {choose}"),
        (false, Some(folder)) => format!("Take {} out of LD_LIBRARY_PATH.", folder.display()),
        (false, None) if holder.name == HOLD_THE_FRONTEND[0] => format!(
            "Run: {} --no-deps 'nvidia-cudnn-frontend>=1.26' && {choose}",
            packages.pip("install")
        ),
        (false, None) => format!(
            "Remove {}, or run it where that is out of reach, as in a container.",
            other.display()
        ),
    };
    let effect = if only_warns { "warns, and may take the wrong one" } else { "refuses to start" };
    let message = format!(
        "{} and {} can both be loaded, and then the cudnn-frontend in {} {effect}",
        kept.display(),
        other.display(),
        holder.label()
    );
    let finding = Finding::error("program_sees_two_runtimes", message, &fix);
    Some(if only_warns { finding.with_severity(Severity::Warning) } else { finding })
}
