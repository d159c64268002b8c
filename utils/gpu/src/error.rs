use cudarc::driver::DriverError;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The loader could not open a shared library.
    #[error("cannot load {library}: {detail}")]
    Load {
        /// The name or path asked for.
        library: String,
        /// The loader's message.
        detail: String,
    },
    /// A library is too old to have a function.
    #[error("the installed CUDA library has no {0}")]
    MissingFunction(&'static str),
    /// `cuInit` returned this code.
    #[error("cuInit returned error {0}")]
    Init(u32),
    /// A driver call failed.
    #[error("{name} ({code})")]
    Cuda {
        /// The `CUresult`.
        code: u32,
        /// Its name, such as `CUDA_ERROR_OUT_OF_MEMORY`.
        name: String,
    },
    /// NVRTC refused the source. This holds its log.
    #[error("NVRTC failed: {0}")]
    Compile(String),
    /// The arguments were refused before any CUDA call.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// Whether the GPU had too little free memory.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Error::Cuda { code: 2, .. } | Error::Init(2))
    }

    /// Whether the loader found no `libcuda.so.1` at all, as opposed to a broken one.
    pub fn is_driver_absent(&self) -> bool {
        matches!(self, Error::Load { detail, .. } if detail.starts_with("libcuda.so.1: cannot open"))
    }

    pub(crate) fn load(library: impl std::fmt::Display, error: &libloading::Error) -> Self {
        let detail =
            std::error::Error::source(error).map_or(error.to_string(), ToString::to_string);
        Error::Load { library: library.to_string(), detail }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let name = error.error_name().unwrap_or(c"CUDA error").to_string_lossy().into_owned();
        Error::Cuda { code: error.0 as u32, name }
    }
}
