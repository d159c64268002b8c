//! Each GPU's health over the run: under load, and whether it failed meanwhile.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use common::child::Running;
use common::device::install;
use common::report::output::count;
use itertools::Itertools;
use tools::machine::checkup::GpuInfo;
use tools::machine::health::{Health, Monitor};

use crate::result::{Fault, TaskResult};

const WATCH: &str = "CUDNN_SAMPLES_WATCH_HEALTH";
const PATIENCE: Duration = Duration::from_secs(60);
/// Xid errors that a faulty program causes on a sound GPU.
const OF_PROGRAMS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// Each GPU's reading at the start and at the end.
type Readings = Vec<[Option<Health>; 2]>;

/// A child that has NVML open throughout, since on a failing GPU a call may never return. As a client
/// of the driver it also keeps the counts of errors from starting again between tasks.
pub struct Watcher(Running, UnixStream);

/// In the watcher's process: says that it is ready, waits for the end of its input, answers and exits.
pub fn answer_parent() {
    common::child::die_with_parent();
    install::answer(WATCH, |gpus: &OsStr| -> Option<Readings> {
        let gpus: Vec<GpuInfo> = serde_json::from_slice(gpus.as_encoded_bytes()).ok()?;
        let monitor = Monitor::open()?;
        let read = |gpu: &GpuInfo| monitor.read(&gpu.uuid, &gpu.pci_address);
        let before = gpus.iter().map(read).collect_vec();
        let xids =
            gpus.iter().map(|gpu| monitor.watch_xids(&gpu.uuid, &gpu.pci_address)).collect_vec();
        let mut parent = UnixStream::from(rustix::io::dup(io::stdin()).ok()?);
        writeln!(parent).and_then(|()| parent.read_to_end(&mut Vec::new())).ok()?;
        let after = gpus.iter().zip(xids).map(|(gpu, xids)| {
            let xid_errors = xids.map(|xids| xids.so_far());
            Some(Health { xid_errors, ..read(gpu).unwrap_or_default() })
                .filter(|health| *health != Health::default())
        });
        Some(before.into_iter().zip(after).map(Into::into).collect())
    });
}

impl Watcher {
    /// There is none where the doctor could not read NVML.
    pub fn start(gpus: &[GpuInfo]) -> Option<Watcher> {
        gpus.iter().find(|gpu| gpu.health.is_some())?;
        let (ours, theirs) = UnixStream::pair().ok()?;
        let mut command = Command::new(std::env::current_exe().ok()?);
        command.env(WATCH, serde_json::json!(gpus).to_string());
        let running = Running::start(&mut command, OwnedFd::from(theirs).into()).ok()?;
        drop(command);
        ours.set_read_timeout(Some(PATIENCE)).ok()?;
        BufReader::new(&ours).read_line(&mut String::new()).ok().filter(|&bytes| bytes > 0)?;
        Some(Watcher(running, ours))
    }

    /// Nothing, if it has died or hangs.
    fn finish(self) -> Option<Readings> {
        let (Watcher(mut running, line), asked) = (self, Instant::now());
        drop(line);
        loop {
            match running.ending(asked, PATIENCE).ok()? {
                Some(ending) => {
                    return serde_json::from_str(running.finish(ending).ok()?.stdout.trim())
                        .ok()?;
                }
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

/// Replaces the doctor's readings from before the run. Returns what fails a GPU, and warnings.
pub fn update(
    gpus: &mut [GpuInfo],
    results: &[TaskResult],
    watcher: Option<Watcher>,
) -> [Vec<Fault>; 2] {
    let [mut faults, mut warnings] = [Vec::new(), Vec::new()];
    let readings = watcher.map(Watcher::finish);
    if readings == Some(None) && !common::child::interrupted() {
        faults.push(Fault { gpu: None, message: "NVML stopped answering during the run".into() });
    }
    let mut readings = readings.flatten().unwrap_or_default().into_iter();
    for gpu in gpus {
        let ours = results.iter().filter(|result| result.device == gpu.index);
        let loaded = ours.clone().rev().find_map(|result| result.health.clone());
        let [first, last] = readings.next().unwrap_or_default();
        let about = |message| Fault { gpu: Some(gpu.index), message };
        faults.extend(
            (first.is_some() && last.is_none())
                .then(|| about("NVML lost it during the run".into())),
        );
        let Some(last) = last.or(loaded.clone()) else { continue };
        let expects_faults = ours.clone().any(|result| !result.defects.is_empty());
        let (before, health) =
            (first.or(gpu.health.take()).unwrap_or_default(), last.with_load(loaded));
        let [serious, minor] = findings(&before, &health, expects_faults);
        faults.extend(serious.into_iter().map(about));
        warnings.extend(minor.into_iter().map(about));
        gpu.health = Some(health);
    }
    [faults, warnings]
}

/// What fails a GPU, and what is only a warning. A known defect's reproducer may fault on purpose.
fn findings(before: &Health, after: &Health, expects_faults: bool) -> [Vec<String>; 2] {
    let rise = |of: fn(&Health) -> Option<u64>| Some(of(after)?.saturating_sub(of(before)?));
    let new = rise(|health| health.ecc_uncorrected).max(rise(|health| health.ecc_uncorrected_ever));
    let xids = after.xid_errors.iter().flatten().unique();
    let (of_programs, of_hardware): (Vec<u64>, Vec<u64>) =
        xids.partition(|xid| OF_PROGRAMS.contains(xid));
    let xids = |list: Vec<u64>| {
        (!list.is_empty())
            .then(|| format!("Xid {} during the run (see dmesg)", list.iter().join(" and ")))
    };
    let is = |flag: Option<bool>, text: &str| (flag == Some(true)).then(|| text.to_owned());
    let serious = [
        new.filter(|&new| new > 0)
            .map(|new| format!("{} during the run", count(new, "uncorrected ECC error"))),
        xids(of_hardware),
        is(after.remapping_failed, "a faulty row of its memory could not be replaced"),
        is(
            after.remapping_pending,
            "faulty memory waits to be replaced, which takes a reset of the GPU",
        ),
    ];
    let minor = [after.weak_link(), xids(of_programs).filter(|_| !expects_faults)];
    [serious.into_iter().flatten().collect(), minor.into_iter().flatten().collect()]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn judged(after: Value, expects_faults: bool) -> [String; 2] {
        let before = from_value(json!({"ecc_uncorrected": 2, "ecc_uncorrected_ever": 7})).unwrap();
        findings(&before, &from_value(after).unwrap(), expects_faults).map(|list| list.join("; "))
    }

    #[test]
    fn an_error_counts_even_if_the_driver_has_forgotten_it() {
        assert_eq!(
            judged(json!({"ecc_uncorrected": 0, "ecc_uncorrected_ever": 7}), false),
            ["", ""]
        );
        let lost = json!({"ecc_uncorrected": 0, "ecc_uncorrected_ever": 8});
        assert_eq!(judged(lost, false), ["1 uncorrected ECC error during the run", ""]);
    }

    #[test]
    fn only_the_hardwares_own_faults_fail_a_gpu() {
        let xids = json!({"xid_errors": [13, 79, 13]});
        assert_eq!(
            judged(xids.clone(), false).map(|text| text[..6].to_owned()),
            ["Xid 79", "Xid 13"]
        );
        assert_eq!(judged(xids, true)[1], "");
        assert_eq!(
            judged(json!({"remapped_rows": 3, "remapping_pending": false}), false),
            ["", ""]
        );
        assert!(judged(json!({"remapping_pending": true}), false)[0].contains("reset"));
        assert!(
            judged(json!({"remapping_failed": true}), false)[0].contains("could not be replaced")
        );
    }

    #[test]
    fn a_link_may_rest_at_a_lower_generation_while_the_gpu_is_idle() {
        let link = |under_load, generation, width| {
            let health = json!({"under_load": under_load, "pcie_generation": generation, "max_pcie_generation": 5,
                                "pcie_width": width, "max_pcie_width": 16});
            judged(health, false)[1].clone()
        };
        assert_eq!([link(true, 5, 16), link(false, 1, 16)], ["", ""]);
        assert_eq!(
            link(true, 3, 16),
            "its link is PCIe 3 x16, and its card and slot can do PCIe 5 x16"
        );
        assert!(link(false, 1, 8).contains("x8"));
    }
}
