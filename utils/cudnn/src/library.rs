use std::ffi::CStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cudnn_sys::{Api, cudnnStatus_t};
use itertools::Itertools;

use crate::install::{self, Loaded};
use crate::{Build, Error, InstallError, Result, Status, Version, refusal};

/// The refusals of a hundred configs fit in this many bytes.
const MAX_ERROR_TEXT: usize = 120 << 10;
const MAX_DETAIL: usize = 4096;

/// One validated cuDNN 9. It cannot be unloaded, so a process has at most one.
#[derive(Clone, Copy)]
pub struct Cudnn(&'static Opened);

static OPEN: Mutex<Option<Cudnn>> = Mutex::new(None);

struct Opened {
    folder: PathBuf,
    loaded: Loaded,
}

impl Cudnn {
    /// Opens the cuDNN whose libraries are in `folder`, with its cuBLASLt and NVRTC.
    ///
    /// A missing, cut or mixed library is an [`InstallError`]. Opening the same folder again is free.
    ///
    /// cuDNN's version checks start CUDA on the calling thread's current GPU, or else on GPU 0. So
    /// to leave GPU 0 alone, call [`gpu::Gpu::make_current`] first.
    pub fn open(folder: &Path) -> Result<Self, InstallError> {
        Self::open_with(folder, Vec::new)
    }

    /// Like [`Self::open`]. `elsewhere` gives more folders to search for cuBLASLt and NVRTC, and is
    /// called only if one is neither beside cuDNN nor on the loader's path.
    pub fn open_with(
        folder: &Path,
        elsewhere: impl Fn() -> Vec<PathBuf>,
    ) -> Result<Self, InstallError> {
        let folder = absolute(folder)?;
        let mut open = OPEN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        match *open {
            Some(cudnn) if cudnn.folder() == folder => Ok(cudnn),
            Some(cudnn) => Err(InstallError::AlreadyOpen(cudnn.folder().to_owned())),
            None => {
                let loaded = install::load(&folder, &elsewhere)?;
                Ok(*open.insert(Cudnn(Box::leak(Box::new(Opened { folder, loaded })))))
            }
        }
    }

    /// Does the slow part of [`Self::open`], which needs no GPU and so may overlap the making of a
    /// context. Any fault is left for `open` to report.
    pub fn preload(folder: &Path) {
        absolute(folder).ok().and_then(|folder| install::map(&folder));
    }

    /// Reads an install's version in a child process. It loads nothing here, and survives a crash.
    pub fn probe(folder: &Path) -> Result<Build, InstallError> {
        install::probe(&absolute(folder)?)
    }

    /// The cuDNN that this process has opened, if it has.
    pub fn current() -> Option<Cudnn> {
        *OPEN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// The version, and the CUDA that it was built for.
    pub fn build(&self) -> Build {
        self.0.loaded.build
    }

    /// Short for `build().version`.
    pub fn version(&self) -> Version {
        self.build().version
    }

    /// The folder that the libraries came from.
    pub fn folder(&self) -> &'static Path {
        &self.0.folder
    }

    /// The NVRTC that was loaded. Without one, cuDNN offers no run-time compiled engine.
    pub fn nvrtc(&self) -> Option<&'static Path> {
        self.0.loaded.nvrtc.as_deref()
    }

    /// The raw functions.
    pub fn api(&self) -> &'static Api {
        &self.0.loaded.api
    }

    /// Turns a status into a result, with this thread's last error text.
    pub(crate) fn check(&self, status: cudnnStatus_t, call: impl fmt::Display) -> Result<()> {
        if status == cudnnStatus_t::CUDNN_STATUS_SUCCESS {
            return Ok(());
        }
        let text = self.take_last_error();
        // A refusal comes with its whole chain of callers, of which the first says it all.
        let detail = refusal::first_reason(&text).unwrap_or(&text).split_whitespace().join(" ");
        let detail = detail.chars().take(MAX_DETAIL).collect();
        Err(Error::Cudnn { call: call.to_string(), status: Status(status.0), detail })
    }

    /// Reads and clears this thread's last error text. Heuristics leave their refusals there too.
    pub(crate) fn take_last_error(&self) -> String {
        let mut text = vec![0u8; MAX_ERROR_TEXT];
        if let Ok(last_error) = self.api().cudnnGetLastErrorString {
            // SAFETY: cuDNN writes at most the length given, which leaves a final NUL.
            unsafe { last_error(text.as_mut_ptr().cast(), text.len() - 1) };
        }
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
    }

    /// An older cuDNN answers a value that it does not know as if the caller had made a mistake.
    pub(crate) fn require_version(&self, since: Version, what: impl fmt::Display) -> Result<()> {
        let ours = self.version();
        if ours >= since {
            return Ok(());
        }
        Err(Error::NotSupported(format!("{what} needs cuDNN {since}, and this is {ours}")))
    }
}

fn absolute(folder: &Path) -> Result<PathBuf, InstallError> {
    folder.canonicalize().map_err(|_| InstallError::Missing(folder.to_owned()))
}

impl fmt::Debug for Cudnn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.build(), self.folder().display())
    }
}

/// The raw function, or `NotSupported` where this cuDNN lacks it.
macro_rules! function {
    ($api:expr, $name:ident) => {
        *$api.$name.as_ref().map_err(|_| {
            $crate::Error::NotSupported(concat!("this cuDNN has no ", stringify!($name)).into())
        })?
    };
}

/// Calls a raw function and checks its status. The caller supplies the `unsafe` block.
macro_rules! call {
    ($cudnn:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        tracing::trace!("{}", stringify!($name));
        let function = $crate::library::function!($cudnn.api(), $name);
        $cudnn.check(function($($argument),*), stringify!($name))
    }};
}
pub(crate) use {call, function};
