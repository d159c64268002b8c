//! Choosing one cuDNN among those on the machine.

use std::path::Path;

use crate::search::{self, Location};
use crate::{Build, Cudnn, DeviceProfile, InstallError, install};

/// What an install must be able to do. The default is nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Needs {
    /// Run on a driver that serves this CUDA: 13000 is 13.0.
    pub driver: Option<u32>,
    /// Know this architecture: 120 is sm_120.
    pub arch: Option<u32>,
    /// Plan for a [`DeviceProfile`].
    pub profiles: bool,
}

/// What the search came to.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Choice {
    /// The install to use, if there is one.
    pub chosen: Option<Location>,
    /// The installs before it that cannot do the job, and why.
    pub passed_over: Vec<(Location, InstallError)>,
    /// The folders before it that hold no cuDNN.
    pub empty: Vec<Location>,
}

impl Needs {
    /// To run on a driver and a GPU, as far as those are known.
    pub fn gpu(driver: Option<u32>, arch: Option<u32>) -> Needs {
        Needs { driver, arch, profiles: false }
    }

    /// To plan for a device profile, of this architecture if that is known.
    pub fn profile(arch: Option<u32>) -> Needs {
        Needs { driver: None, arch, profiles: true }
    }

    /// Says why the install of `build` in `folder` cannot do the job, if it cannot.
    pub fn test(&self, build: Build, folder: &Path) -> Result<(), InstallError> {
        let folder = folder.to_owned();
        match *self {
            Needs { driver: Some(driver), .. } if build.cuda_major() > driver / 1000 => {
                Err(InstallError::DriverTooOld { folder, build, driver })
            }
            Needs { profiles: true, .. } if build.version < DeviceProfile::SINCE => {
                Err(InstallError::NoProfiles { folder, build, since: DeviceProfile::SINCE })
            }
            Needs { arch: Some(arch), .. } if arch / 10 > build.newest_arch / 10 => {
                Err(InstallError::GpuTooNew { folder, build, arch })
            }
            _ => Ok(()),
        }
    }

    /// Finds the first cuDNN 9 among [`search::folders`] that can do the job. It loads none.
    ///
    /// A broken install is still chosen: using another in silence would hide the fault.
    pub fn search(&self) -> Choice {
        let mut choice = Choice { chosen: None, passed_over: Vec::new(), empty: Vec::new() };
        for location in search::folders() {
            if !location.has_cudnn() {
                choice.empty.push(location);
                continue;
            }
            let objection = match Cudnn::probe(&location.folder) {
                Ok(build) => self.test(build, &location.folder).err(),
                Err(error @ (InstallError::WrongMajor(_) | InstallError::Missing(_))) => {
                    Some(error)
                }
                Err(_) => None,
            };
            match objection {
                Some(objection) => choice.passed_over.push((location, objection)),
                None => return Choice { chosen: Some(location), ..choice },
            }
        }
        choice
    }
}

impl Cudnn {
    /// Opens the cuDNN that this process already has, as one that runs PyTorch does. Failing that, it is
    /// the one that `CUDNN_PATH` names, or else the first that can serve this machine: its first GPU,
    /// or without one a device profile. The [`search`] module has the places.
    ///
    /// As with [`Self::open`], make a GPU current first if GPU 0 is to be left alone.
    pub fn find() -> Result<Self, InstallError> {
        let needs = || {
            let driver = gpu::Driver::load().ok()?;
            Some(Needs::gpu(driver.version().ok(), Some(driver.devices().ok()?.first()?.arch)))
        };
        Self::find_for(needs().unwrap_or(Needs::profile(None)))
    }

    /// Like [`Self::find`], for the caller's needs. Once a cuDNN is open, it is the only candidate.
    pub fn find_for(needs: Needs) -> Result<Self, InstallError> {
        let named = || Location::from_variable().map(|location| location.folder);
        let open = Cudnn::current().map(|open| open.folder().to_owned());
        let folder = match open.or_else(install::mapped_folder).or_else(named) {
            Some(folder) => folder,
            None => match needs.search() {
                Choice { chosen: Some(location), .. } => location.folder,
                Choice { mut passed_over, empty, .. } => {
                    let searched = empty.into_iter().map(|location| location.folder).collect();
                    let nowhere = InstallError::NotFound(searched);
                    return Err(passed_over.pop().map_or(nowhere, |(_, objection)| objection));
                }
            },
        };
        let cudnn = Cudnn::open_with(&folder, search::companion_folders)?;
        needs.test(cudnn.build(), &folder).map(|()| cudnn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;

    #[test]
    fn an_install_must_suit_the_driver_the_gpu_and_a_profile() {
        let old = Build { version: Version(90100), cuda: 12040, newest_arch: 90 };
        let new = Build { version: Version(92900), cuda: 13000, newest_arch: 121 };
        let suit = |needs: Needs| [old, new].map(|build| needs.test(build, "lib".as_ref()).is_ok());
        assert_eq!(suit(Needs::gpu(Some(13000), Some(90))), [true, true]);
        assert_eq!(suit(Needs::gpu(Some(12040), Some(90))), [true, false]);
        assert_eq!(suit(Needs::gpu(Some(13000), Some(120))), [false, true]);
        assert_eq!(suit(Needs::profile(None)), [false, true]);
    }
}
