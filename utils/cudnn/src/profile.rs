use std::path::Path;
use std::sync::{Arc, LazyLock};

use itertools::Itertools;
use serde_json::{Map, Value};

use crate::descriptor::{Descriptor, attr, kind};
use crate::embedded::Embedded;
use crate::error::require;
use crate::{Cudnn, Error, Handle, Result, Version, install};

/// cuDNN's heuristics divide by several of these.
const POSITIVE: [&str; 14] = [
    "deviceVer",
    "driverVer",
    "multiProcessorCount",
    "warpSize",
    "regsPerBlock",
    "maxRegistersPerSM",
    "maxCtasPerSM",
    "maxThreadsPerBlock",
    "maxThreadsPerSM",
    "maxSharedMemoryPerBlock",
    "maxSharedMemoryPerBlockOptin",
    "smClockRateKHz",
    "memClockRateKHz",
    "l2CacheSize",
];

/// cuDNN 9.29 requires these, and 9.19 does not write them.
const ADDED_LATER: [&str; 3] = ["smCountOrigin", "oversizedSharedMemoryPerBlock", "memoryBusWidth"];

/// The library that stands where no driver is, or why it would not load. `Driver::load` is asked
/// first and remembers its answer, so it goes on saying that there is no driver.
static NO_DRIVER: LazyLock<Result<Option<Embedded>, String>> = LazyLock::new(|| {
    if !gpu::Driver::load().is_err_and(|error| error.is_driver_absent()) {
        return Ok(None);
    }
    let library = Embedded::no_driver().map_err(|cause| cause.to_string())?;
    install::open_library(&library.path).map(|_| Some(library))
});

/// A device profile that comes with this crate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BundledProfile {
    /// Such as `h100`.
    pub name: &'static str,
    /// The compute capability: 90 is sm_90.
    pub arch: u32,
    /// Whether it is the H100's edited to a card's published figures, and not read from the card.
    pub is_derived: bool,
    /// What [`DeviceProfile::from_json`] reads.
    pub json: &'static str,
}

macro_rules! bundled {
    ($name:literal, $arch:literal, is_derived: $is_derived:literal) => {
        BundledProfile {
            name: $name,
            arch: $arch,
            is_derived: $is_derived,
            json: include_str!(concat!("../devices/", $name, ".json")),
        }
    };
}

/// cuDNN's description of a GPU. With one, cuDNN plans for that GPU on a machine that has none.
#[derive(Debug, Clone)]
pub struct DeviceProfile {
    cudnn: Cudnn,
    fields: Arc<Map<String, Value>>,
    pub(crate) descriptor: Arc<Descriptor>,
}

impl DeviceProfile {
    /// The first cuDNN that plans for a device profile.
    pub const SINCE: Version = Version(90800);

    /// The profiles that come with this crate.
    pub const BUNDLED: &[BundledProfile] = &[
        bundled!("h100", 90, is_derived: false),
        bundled!("h200", 90, is_derived: false),
        bundled!("a100", 80, is_derived: true),
        bundled!("rtx4090", 89, is_derived: true),
        bundled!("t4", 75, is_derived: true),
        bundled!("b200", 100, is_derived: true),
        bundled!("rtx5090", 120, is_derived: true),
    ];

    /// One of [`Self::BUNDLED`], by its name.
    pub fn bundled(cudnn: Cudnn, name: &str) -> Result<Self> {
        let found = Self::BUNDLED.iter().find(|known| known.name.eq_ignore_ascii_case(name.trim()));
        let unknown = || {
            let names = Self::BUNDLED.iter().map(|known| known.name).join(", ");
            Error::Invalid(format!("there is no device profile {name:?}: there are {names}"))
        };
        Self::from_json(cudnn, found.ok_or_else(unknown)?.json)
    }

    /// Reads the JSON that [`Self::to_json`] or cuDNN itself wrote.
    ///
    /// Where there is no driver, this loads a `libcuda.so.1` that refuses every call, since cuDNN
    /// otherwise keeps its run-time compiled engines to itself. [`gpu::Driver`] never takes it.
    pub fn from_json(cudnn: Cudnn, json: &str) -> Result<Self> {
        cudnn.require_version(Self::SINCE, "a device profile")?;
        let mut fields: Map<String, Value> = serde_json::from_str(json)
            .map_err(|error| Error::Invalid(format!("not a device profile ({error})")))?;
        let has_name = fields.get("deviceName").is_some_and(Value::is_string);
        require!(has_name, "not a device profile: it has no deviceName");
        for key in POSITIVE.into_iter().chain(["totalGlobalMem"]) {
            let limit = if key == "totalGlobalMem" { i64::MAX } else { i32::MAX.into() };
            let value = fields.get(key).and_then(Value::as_i64).unwrap_or(0);
            require!(
                (1..=limit).contains(&value),
                "the device profile's {key} must be from 1 to {limit}"
            );
        }
        // cuDNN passes over a value that it cannot read, and then plans for another GPU.
        for key in ["maxGridSize", "maxBlockSize"] {
            let sizes = fields.get(key).and_then(Value::as_array);
            let is_whole =
                sizes.is_some_and(|sizes| sizes.len() == 3 && sizes.iter().all(Value::is_u64));
            require!(is_whole, "the device profile's {key} must be three whole numbers");
        }
        for key in ADDED_LATER {
            fields.entry(key).or_insert(0.into());
        }
        let descriptor = Descriptor::new(cudnn, kind!(DEVICEPROP), "")?
            .set_text(
                attr!(DEVICEPROP_JSON_REPRESENTATION),
                &Value::from(fields.clone()).to_string(),
            )
            .and_then(Descriptor::finalize)
            .map_err(|error| {
                Error::Invalid(format!("cuDNN refuses the device profile: {error}"))
            })?;
        LazyLock::force(&NO_DRIVER);
        Ok(DeviceProfile { cudnn, fields: Arc::new(fields), descriptor })
    }

    /// Reads a device profile from a file.
    pub fn load(cudnn: Cudnn, path: &Path) -> Result<Self> {
        let json = files::read_text(path)?;
        Self::from_json(cudnn, &json).map_err(|error| files::Error::new(path, error).into())
    }

    /// Describes the GPU behind a handle.
    pub fn of(handle: &Handle) -> Result<Self> {
        handle.cudnn().require_version(Self::SINCE, "a device profile")?;
        let descriptor = handle.with_raw(|raw| {
            Descriptor::new(handle.cudnn(), kind!(DEVICEPROP), "")?
                .set(attr!(DEVICEPROP_HANDLE), &[raw])?
                .finalize()
        })?;
        Self::from_json(
            handle.cudnn(),
            &descriptor.get_text(attr!(DEVICEPROP_JSON_REPRESENTATION))?,
        )
    }

    /// The profile in cuDNN's own format.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", Value::from((*self.fields).clone()))
    }

    /// Why cuDNN cannot answer for its run-time compiled engines here, if this machine forbids
    /// loading a library from memory.
    pub fn why_no_compiled_engines(&self) -> Option<&'static str> {
        NO_DRIVER.as_ref().err().map(String::as_str)
    }

    /// The library that plans for it.
    pub fn cudnn(&self) -> Cudnn {
        self.cudnn
    }

    /// The GPU's model.
    pub fn name(&self) -> &str {
        self.fields["deviceName"].as_str().unwrap_or_default()
    }

    /// The compute capability: 90 is sm_90.
    pub fn arch(&self) -> u32 {
        self.number("deviceVer") as u32 / 10
    }

    /// Streaming multiprocessors.
    pub fn sm_count(&self) -> u32 {
        self.number("multiProcessorCount") as u32
    }

    /// Bytes of device memory.
    pub fn memory(&self) -> u64 {
        self.number("totalGlobalMem")
    }

    fn number(&self, key: &str) -> u64 {
        self.fields[key].as_u64().unwrap_or_default()
    }
}
