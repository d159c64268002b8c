//! What NVML, the driver's management library, says of a GPU. A machine need not have it.

use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons as Reasons;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use serde::{Deserialize, Serialize};

/// Each reason for a lowered clock, with its name in a report and its meaning.
const THROTTLES: [(Reasons, &str, &str); 7] = [
    (Reasons::HW_THERMAL_SLOWDOWN, "hw_thermal_slowdown", "it is overheating"),
    (Reasons::SW_THERMAL_SLOWDOWN, "sw_thermal_slowdown", "it is too hot"),
    (Reasons::HW_POWER_BRAKE_SLOWDOWN, "hw_power_brake_slowdown", "the power supply is braking it"),
    (Reasons::HW_SLOWDOWN, "hw_slowdown", "the hardware has cut its clock"),
    (Reasons::SW_POWER_CAP, "sw_power_cap", "it is at its power limit"),
    (
        Reasons::APPLICATIONS_CLOCKS_SETTING,
        "applications_clocks_setting",
        "its clocks are set by hand",
    ),
    (Reasons::SYNC_BOOST, "sync_boost", "its clock is tied to a slower GPU's"),
];

/// One reading. What the GPU does not report is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    pub under_load: bool,
    pub sm_clock_mhz: Option<u32>,
    pub max_sm_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub power_limit_w: Option<f64>,
    pub default_power_limit_w: Option<f64>,
    pub temperature_c: Option<u32>,
    pub throttle_reasons: Vec<String>,
    /// Memory errors since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
}

pub struct Monitor(Nvml);

impl Monitor {
    pub fn open() -> Option<Monitor> {
        // The name without a version belongs to a toolkit.
        Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().ok().map(Monitor)
    }

    pub fn driver_version(&self) -> Option<String> {
        self.0.sys_driver_version().ok()
    }

    /// NVML numbers GPUs in its own way. A MIG slice is read through the card that it is part of.
    pub fn read(&self, uuid: &str, pci_address: &str) -> Option<Health> {
        let whole = uuid.starts_with("GPU-").then(|| self.0.device_by_uuid(uuid).ok());
        let gpu = whole.flatten().or_else(|| self.0.device_by_pci_bus_id(pci_address).ok())?;
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1e3;
        let reasons = gpu.current_throttle_reasons().unwrap_or(Reasons::NONE);
        let active = THROTTLES.iter().filter(|(reason, ..)| reasons.contains(*reason));
        Some(Health {
            under_load: false,
            sm_clock_mhz: gpu.clock_info(Clock::SM).ok(),
            max_sm_clock_mhz: gpu.max_clock_info(Clock::SM).ok(),
            memory_clock_mhz: gpu.clock_info(Clock::Memory).ok(),
            power_limit_w: gpu.enforced_power_limit().ok().map(watts),
            default_power_limit_w: gpu.power_management_limit_default().ok().map(watts),
            temperature_c: gpu.temperature(TemperatureSensor::Gpu).ok(),
            throttle_reasons: active.map(|(_, name, _)| name.to_string()).collect(),
            ecc_corrected: gpu.total_ecc_errors(MemoryError::Corrected, EccCounter::Volatile).ok(),
            ecc_uncorrected: gpu
                .total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)
                .ok(),
        })
    }
}

impl Health {
    /// What may make this GPU slow, as words to follow a sentence that says that it is.
    pub fn why_slow(health: Option<&Health>) -> String {
        let Some(health) = health else { return String::new() };
        let limits = health
            .power_limit_w
            .zip(health.default_power_limit_w)
            .filter(|(set, usual)| set < usual);
        let clocks = health.sm_clock_mhz.zip(health.max_sm_clock_mhz);
        let clocks = clocks
            .filter(|&(now, most)| health.under_load && f64::from(now) < 0.85 * f64::from(most));
        let throttles = THROTTLES
            .iter()
            .filter(|(_, name, _)| health.throttle_reasons.iter().any(|reason| reason == name));
        let reasons: Vec<String> = (limits
            .map(|(set, usual)| format!("its power limit is {set:.0} W of {usual:.0}"))
            .into_iter())
        .chain(throttles.map(|(_, name, meaning)| format!("{meaning} ({name})")))
        .chain(clocks.map(|(now, most)| format!("it runs at {now} MHz of {most}")))
        .collect();
        let heat =
            health.temperature_c.map_or(String::new(), |degrees| format!(", at {degrees} °C"));
        match reasons.is_empty() {
            true => format!("; NVML shows no cause{heat}"),
            false => format!("; likely because {}{heat}", reasons.join(", ")),
        }
    }
}
