use std::path::PathBuf;

use itertools::Itertools;

use crate::{Build, Version};

/// Why a folder is not a usable cuDNN 9. cuDNN itself aborts or crashes on most of these.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum InstallError {
    /// The folder holds no cuDNN.
    #[error("no libcudnn.so.9 in {}", .0.display())]
    Missing(PathBuf),
    /// The folder holds only another major version.
    #[error("{} is not cuDNN 9", .0.display())]
    WrongMajor(PathBuf),
    /// A sub-library is absent.
    #[error("{} is missing", .0.display())]
    Incomplete(PathBuf),
    /// A library is cut short or is no library at all.
    #[error("{} is damaged: {detail}", file.display())]
    Corrupt {
        /// The library.
        file: PathBuf,
        /// The evidence.
        detail: String,
    },
    /// Libraries of two cuDNN versions met.
    #[error("{} is from another cuDNN than the rest: {detail}", file.display())]
    Mixed {
        /// The library that does not fit.
        file: PathBuf,
        /// The evidence.
        detail: String,
    },
    /// The cuBLASLt for this cuDNN's CUDA cannot be loaded.
    #[error("cuDNN needs {name}, which cannot be loaded: {detail}")]
    CublasLtMissing {
        /// Such as `libcublasLt.so.13`.
        name: String,
        /// The loader's message.
        detail: String,
    },
    /// A system library that cuDNN links to, such as zlib, cannot be loaded.
    #[error("{} needs a library that cannot be loaded: {detail}", file.display())]
    Dependency {
        /// The cuDNN library that needs it.
        file: PathBuf,
        /// The loader's message, which names the dependency.
        detail: String,
    },
    /// A process can hold one cuDNN only, and it has this one.
    #[error("this process already uses the cuDNN in {}", .0.display())]
    AlreadyOpen(PathBuf),
    /// The search found no cuDNN in these folders.
    #[error(
        "there is no cuDNN in {}. Install one (pip: nvidia-cudnn-cu13), or name its folder with CUDNN_PATH",
        .0.iter().map(|folder| folder.display()).join(", ")
    )]
    NotFound(Vec<PathBuf>),
    /// The process that was to read its version crashed, hung or could not start.
    #[error("the version of {} cannot be read: {detail}", file.display())]
    Unidentified {
        /// The library.
        file: PathBuf,
        /// What became of the process.
        detail: String,
    },
    /// It was built for a newer CUDA than the driver serves.
    #[error(
        "{build} in {} needs a newer driver: this one serves CUDA {}.{}",
        folder.display(), driver / 1000, driver % 1000 / 10
    )]
    DriverTooOld {
        /// The install.
        folder: PathBuf,
        /// What it is.
        build: Build,
        /// The newest CUDA that the driver serves: 12040 is 12.4.
        driver: u32,
    },
    /// It is older than the GPU.
    #[error("{build} in {} knows GPUs up to sm_{}, and not sm_{arch}", folder.display(), build.newest_arch)]
    GpuTooNew {
        /// The install.
        folder: PathBuf,
        /// What it is.
        build: Build,
        /// The GPU's compute capability.
        arch: u32,
    },
    /// It is from before device profiles.
    #[error("{build} in {} cannot plan without a GPU, which came with {since}", folder.display())]
    NoProfiles {
        /// The install.
        folder: PathBuf,
        /// What it is.
        build: Build,
        /// The first version that can.
        since: Version,
    },
}
