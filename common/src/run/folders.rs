//! Where samples keep things.

use std::path::PathBuf;

use anyhow::{Result, bail};
use cudnn::Cudnn;
use cudnn::search::{cache_folder, kernel_folder};
use gpu::Nvrtc;

use super::stop::Stop;
use crate::device::finding::Finding;

/// A folder that is removed when it is dropped.
pub fn scratch_folder() -> Result<tempfile::TempDir, Finding> {
    tempfile::tempdir().map_err(|error| {
        let message = format!("no temporary folder can be made: {error}");
        Finding::error("no_tmpdir", message, "Set TMPDIR to a folder that this user may write.")
    })
}

/// The default plan cache.
pub fn plan_cache_file() -> Option<PathBuf> {
    Some(cache_folder()?.join("plans.json"))
}

/// cuDNN's own NVRTC, with our cache of compiled kernels.
pub fn nvrtc(cudnn: Cudnn) -> Result<Nvrtc> {
    let Some(library) = cudnn.nvrtc() else {
        bail!(Stop::Skipped(Finding::nvrtc_missing(cudnn.build()).to_string()));
    };
    Ok(kernel_folder().into_iter().fold(Nvrtc::open(library)?, Nvrtc::with_cache))
}
