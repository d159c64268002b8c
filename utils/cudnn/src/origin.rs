use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Target, Version};

/// The GPU model and cuDNN that something was planned for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// The GPU's model.
    pub device: String,
    /// Its compute capability.
    pub arch: u32,
    /// Its SM count, which tells a partition from the whole card.
    pub sm_count: u32,
    /// Whether it was a device profile and not a real GPU.
    pub profile: bool,
    /// cuDNN's version.
    pub cudnn_version: Version,
    /// The major version of CUDA that cuDNN was built for.
    pub cuda_major: u32,
}

impl Origin {
    /// Describes a target.
    pub fn of(target: &Target) -> Self {
        Origin {
            device: target.name().to_owned(),
            arch: target.arch(),
            sm_count: target.sm_count(),
            profile: target.handle().is_none(),
            cudnn_version: target.cudnn().version(),
            cuda_major: target.cudnn().build().cuda_major(),
        }
    }

    /// A sentence naming both, if `here` is anything else.
    pub fn difference(&self, here: &Origin) -> Option<String> {
        (self != here).then(|| format!("it was made for {self}, and this is {here}"))
    }

    /// Stored cache keys depend on this text staying as it is.
    pub(crate) fn key(&self) -> String {
        let Origin { device, arch, sm_count, profile, cudnn_version, cuda_major } = self;
        let kind = if *profile { "profile" } else { "gpu" };
        format!("{kind} {device} sm_{arch} x{sm_count} | cudnn {} cu{cuda_major}", cudnn_version.0)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Origin { device, arch, sm_count, profile, cudnn_version, cuda_major } = self;
        let kind = if *profile { "a device profile of " } else { "" };
        write!(f, "{kind}{device} (sm_{arch}, {sm_count} SMs)")?;
        write!(f, " with cuDNN {cudnn_version} for CUDA {cuda_major}")
    }
}
