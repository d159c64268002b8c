//! What NVML, the driver's management library, says of a GPU. A machine need not have it.

use nvml_wrapper::bitmasks::device::ThrottleReasons as Reasons;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::{
    NVML_FI_DEV_REMAPPED_COR, NVML_FI_DEV_REMAPPED_FAILURE, NVML_FI_DEV_REMAPPED_PENDING,
    NVML_FI_DEV_REMAPPED_UNC,
};
use nvml_wrapper::{Device, EventSet, Nvml};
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
    pub throttle_reasons: Option<Vec<String>>,
    /// Memory errors since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    /// Over the card's life. Unlike the others, this count survives the driver's unloading.
    pub ecc_uncorrected_ever: Option<u64>,
    /// Rows of memory that spare ones have replaced.
    pub remapped_rows: Option<u64>,
    /// Whether a row, or on older GPUs a page, is to be replaced at the next reset.
    pub remapping_pending: Option<bool>,
    pub remapping_failed: Option<bool>,
    pub pcie_generation: Option<u32>,
    pub pcie_width: Option<u32>,
    /// The most that both the card and its slot can do.
    pub max_pcie_generation: Option<u32>,
    pub max_pcie_width: Option<u32>,
    /// The driver's numbered errors during a run of the smoke test.
    pub xid_errors: Option<Vec<u64>>,
}

/// The Xid errors of one GPU, which the driver queues from now on.
pub struct Xids<'nvml>(EventSet<'nvml>);

impl Xids<'_> {
    pub fn so_far(&self) -> Vec<u64> {
        let events = std::iter::from_fn(|| self.0.wait(0).ok()).take(10_000);
        let number = |error| if let XidError::Value(number) = error { number } else { 999 };
        events.filter_map(|event| event.event_data).map(number).collect()
    }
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
    fn gpu(&self, uuid: &str, pci_address: &str) -> Option<Device<'_>> {
        let whole = uuid.starts_with("GPU-").then(|| self.0.device_by_uuid(uuid).ok());
        whole.flatten().or_else(|| self.0.device_by_pci_bus_id(pci_address).ok())
    }

    pub fn watch_xids(&self, uuid: &str, pci_address: &str) -> Option<Xids<'_>> {
        let (gpu, set) = (self.gpu(uuid, pci_address)?, self.0.create_event_set().ok()?);
        gpu.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok().map(Xids)
    }

    pub fn read(&self, uuid: &str, pci_address: &str) -> Option<Health> {
        let gpu = self.gpu(uuid, pci_address)?;
        let field = |id| match gpu.field_values_for(&[FieldId(id)]).ok()?.pop()?.ok()?.value.ok()? {
            SampleValue::U32(count) => Some(u64::from(count)),
            SampleValue::U64(count) => Some(count),
            _ => None,
        };
        let rows = field(NVML_FI_DEV_REMAPPED_COR).zip(field(NVML_FI_DEV_REMAPPED_UNC));
        let is_pending = field(NVML_FI_DEV_REMAPPED_PENDING).map(|pending| pending > 0);
        let errors = |kind, counter| gpu.total_ecc_errors(kind, counter).ok();
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1e3;
        let active = gpu.current_throttle_reasons().ok().map(|reasons| {
            let active = THROTTLES.iter().filter(|(reason, ..)| reasons.contains(*reason));
            active.map(|(_, name, _)| name.to_string()).collect()
        });
        Some(Health {
            under_load: false,
            sm_clock_mhz: gpu.clock_info(Clock::SM).ok(),
            max_sm_clock_mhz: gpu.max_clock_info(Clock::SM).ok(),
            memory_clock_mhz: gpu.clock_info(Clock::Memory).ok(),
            power_limit_w: gpu.enforced_power_limit().ok().map(watts),
            default_power_limit_w: gpu.power_management_limit_default().ok().map(watts),
            temperature_c: gpu.temperature(TemperatureSensor::Gpu).ok(),
            throttle_reasons: active,
            ecc_corrected: errors(MemoryError::Corrected, EccCounter::Volatile),
            ecc_uncorrected: errors(MemoryError::Uncorrected, EccCounter::Volatile),
            ecc_uncorrected_ever: errors(MemoryError::Uncorrected, EccCounter::Aggregate),
            remapped_rows: rows.map(|(correctable, uncorrectable)| correctable + uncorrectable),
            remapping_pending: is_pending.or_else(|| gpu.are_pages_pending_retired().ok()),
            remapping_failed: field(NVML_FI_DEV_REMAPPED_FAILURE).map(|failed| failed > 0),
            pcie_generation: gpu.current_pcie_link_gen().ok(),
            pcie_width: gpu.current_pcie_link_width().ok(),
            max_pcie_generation: gpu.max_pcie_link_gen().ok(),
            max_pcie_width: gpu.max_pcie_link_width().ok(),
            xid_errors: None,
        })
    }
}

impl Health {
    /// This reading's counts, with the clocks and the link of one that was taken under load.
    pub fn with_load(self, loaded: Option<Health>) -> Health {
        let Some(loaded) = loaded else { return self };
        Health {
            ecc_corrected: self.ecc_corrected,
            ecc_uncorrected: self.ecc_uncorrected,
            ecc_uncorrected_ever: self.ecc_uncorrected_ever,
            remapped_rows: self.remapped_rows,
            remapping_pending: self.remapping_pending,
            remapping_failed: self.remapping_failed,
            xid_errors: self.xid_errors,
            ..loaded
        }
    }

    /// Says so if the PCIe link is slower than it could be. An idle GPU lowers its generation on purpose.
    pub fn weak_link(&self) -> Option<String> {
        let (generation, width) = self.pcie_generation.zip(self.pcie_width)?;
        let (newest, widest) = self.max_pcie_generation.zip(self.max_pcie_width)?;
        (width < widest || (self.under_load && generation < newest)).then(|| {
            format!("its link is PCIe {generation} x{width}, and its card and slot can do PCIe {newest} x{widest}")
        })
    }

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
        let throttles = THROTTLES.iter().filter(|(_, name, _)| {
            health.throttle_reasons.iter().flatten().any(|reason| reason == name)
        });
        let reasons: Vec<String> = (limits
            .map(|(set, usual)| format!("its power limit is {set:.0} W of {usual:.0}"))
            .into_iter())
        .chain(throttles.map(|(_, name, meaning)| format!("{meaning} ({name})")))
        .chain(clocks.map(|(now, most)| format!("it runs at {now} MHz of {most}")))
        .collect();
        let heat =
            health.temperature_c.map_or(String::new(), |degrees| format!(", at {degrees} °C"));
        match reasons.is_empty() {
            true if health.throttle_reasons.is_none() => heat,
            true => format!("; NVML shows no cause{heat}"),
            false => format!("; likely because {}{heat}", reasons.join(", ")),
        }
    }
}
