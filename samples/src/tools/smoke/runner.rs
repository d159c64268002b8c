//! Running tasks, each in its own process.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use common::child;
use common::device::open::Device;
use common::report::output;
use common::report::status::Status;
use indicatif::ProgressBar;
use itertools::Itertools;
use tools::machine::checkup::{Checkup, GpuInfo};

use crate::result::TaskResult;
use crate::tasks::{DEFECT, Sharing, Task};

/// A new context takes twice its final memory for a moment, so starts are kept this far apart.
const STAGGER: Duration = Duration::from_millis(250);
/// With this much free, the memory of so many contexts is in nobody's way.
const AMPLE_MEMORY: u64 = 16 << 30;

pub struct Runner<'a> {
    pub checkup: &'a Checkup,
    pub bin_dir: PathBuf,
    /// Arguments for every child.
    pub shared: Vec<OsString>,
    /// More for all but those that look for a defect, which a blocked plan would hide.
    pub errata: Vec<OsString>,
    /// A cache folder that ends with the run.
    pub cache: PathBuf,
    pub time_limit: Duration,
    /// Processes at a time on one device, if the user has said.
    pub jobs: Option<usize>,
    /// Otherwise the least, which a device with little memory free gets, and the most.
    pub usual_jobs: [usize; 2],
    /// The host's cores for each device.
    pub cores: usize,
    pub progress: ProgressBar,
}

impl Runner<'_> {
    /// Runs every task on one device, and returns the results in the tasks' order.
    pub fn run_all(
        &self,
        tasks: &[Task],
        device: &Device,
        gpu: Option<&GpuInfo>,
    ) -> Vec<TaskResult> {
        let is_exclusive = gpu.is_some_and(|gpu| gpu.exclusive);
        let has_room =
            self.jobs.is_none() && gpu.is_some_and(|gpu| gpu.free_bytes >= Some(AMPLE_MEMORY));
        let [least, most] = self.usual_jobs;
        // A process waits for the driver a quarter of the time, so there is one more than there are cores.
        let jobs =
            self.jobs.unwrap_or(if has_room { (self.cores + 1).clamp(least, most) } else { least });
        let sharing_of = |task: &Task| match task.sharing {
            _ if is_exclusive => Sharing::Alone,
            Sharing::Large if has_room => Sharing::Shared,
            Sharing::Large | Sharing::Timed if !has_room => Sharing::Alone,
            other => other,
        };
        let all =
            |sharing| tasks.iter().enumerate().filter(move |(_, task)| sharing_of(task) == sharing);
        // Later tasks take longer, and a long one at the end would run with no other beside it.
        let [beside, shared, alone] = [
            all(Sharing::Beside).collect_vec(),
            all(Sharing::Shared).rev().chain(all(Sharing::Timed)).collect(),
            all(Sharing::Alone).collect(),
        ]
        .map(|queue| Mutex::new(queue.into_iter()));
        // Each running task reads it, and one that is being timed writes it.
        let floor = RwLock::new(());
        let run = |task: &Task| {
            let (company, is_hurried) = match sharing_of(task) {
                Sharing::Timed => ("stop", false),
                Sharing::Beside | Sharing::Shared if jobs > 1 && tasks.len() > 1 => ("hurry", true),
                _ => ("", false),
            };
            let mut share = Some(floor.read());
            let turn = || {
                share = None;
                floor.write()
            };
            match self.run(task, device, gpu, company, turn) {
                result if is_hurried => TaskResult { time_us: None, time_spread: None, ..result },
                result => result,
            }
        };
        let (results, gate) = (Mutex::new(Vec::new()), Mutex::new(()));
        let drain = |queue: &Mutex<_>| loop {
            let Some((index, task)) = Iterator::next(&mut *queue.lock().unwrap()) else { return };
            let result = thread::scope(|scope| {
                let turn = gate.lock();
                let running = scope.spawn(|| run(task));
                let started = Instant::now();
                while gpu.is_some()
                    && !has_room
                    && started.elapsed() < STAGGER
                    && !running.is_finished()
                {
                    thread::sleep(Duration::from_millis(5));
                }
                drop(turn);
                running.join().unwrap()
            });
            results.lock().unwrap().push((index, result));
        };
        thread::scope(|scope| {
            (0..2).for_each(|_| drop(scope.spawn(|| drain(&beside))));
            (0..jobs).for_each(|_| drop(scope.spawn(|| drain(&shared))));
        });
        drain(&alone);
        let mut results: Vec<(usize, TaskResult)> = results.into_inner().unwrap();
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }

    fn run<Turn>(
        &self,
        task: &Task,
        device: &Device,
        gpu: Option<&GpuInfo>,
        company: &str,
        turn: impl FnOnce() -> Turn,
    ) -> TaskResult {
        if child::interrupted() {
            return TaskResult::without_run(
                &task.name,
                device,
                Status::Unavailable,
                "the run was interrupted".into(),
            );
        }
        let mut command = Command::new(self.bin_dir.join(task.binary));
        command.args(&task.arguments).arg("--device").arg(device.to_string()).args(&self.shared);
        command.args(self.errata.iter().filter(|_| !task.name.starts_with(DEFECT)));
        let line = child::shell_line([command.get_program()].into_iter().chain(command.get_args()));
        child::with_one_queue(&mut command)
            .arg("--json")
            .env(child::COMPANY, company)
            .env("RAYON_NUM_THREADS", self.cores.to_string())
            .env("XDG_CACHE_HOME", &self.cache)
            .env_remove(common::run::arguments::ERRATA_VARIABLE);
        // cuDNN's log would otherwise be able to land in the JSON.
        if std::env::var_os("CUDNN_LOGDEST_DBG").is_some_and(|to| to == "stdout") {
            command.env("CUDNN_LOGDEST_DBG", "stderr");
        }

        self.progress.set_message(task.name.clone());
        let (finished, took) = output::timed(|| {
            child::run_in_turn(&mut command, self.time_limit.saturating_add(task.length), turn)
        });
        // A device profile's architecture is known only from the child's report.
        let is_required = |reported: Option<u32>| {
            let arch = gpu.map(|gpu| gpu.arch).or(reported);
            task.least.zip(arch).is_some_and(|(least, arch)| self.checkup.meets(least, arch))
        };
        let result = match finished {
            Ok(finished) if finished.ending == child::Ending::Interrupted => {
                TaskResult::without_run(
                    &task.name,
                    device,
                    Status::Unavailable,
                    "the run was interrupted".into(),
                )
            }
            Ok(finished) => TaskResult::judge(task, device, is_required, &finished),
            Err(error) => TaskResult::without_run(
                &task.name,
                device,
                Status::Failed,
                format!("it could not start: {error}"),
            ),
        };
        self.progress.inc(1);
        if self.progress.is_hidden() {
            output::aside(format_args!(
                "[{}/{}] {} on {}: {}",
                self.progress.position(),
                self.progress.length().unwrap_or(0),
                task.name,
                result.place(),
                result.status
            ));
        }
        TaskResult { command: line, seconds: took.as_secs_f64(), ..result }
    }
}
