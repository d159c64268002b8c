//! Running one command for each node, none of which outlives this process.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use common::child;
use common::report::output;
use rustix::process::{Pid, Signal, kill_process_group, set_parent_process_death_signal};

/// It holds the id of the process that a command must end with.
const PARENT: &str = "CUDNN_SAMPLES_END_WITH";
const MOST_AT_ONCE: usize = 500;
/// How long a command has to end, once it has been asked to.
const GRACE: Duration = Duration::from_secs(30);

/// A command for `program` that gets SIGTERM when this process ends, even by SIGKILL.
pub fn tied_command(program: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(program).env(PARENT, std::process::id().to_string());
    Ok(command)
}

/// In a process that [`tied_command`] started, ties the knot and becomes the program.
pub fn become_tied_command() {
    let Ok(parent) = std::env::var(PARENT) else { return };
    let words: Vec<OsString> = std::env::args_os().skip(1).collect();
    set_parent_process_death_signal(Some(Signal::TERM)).ok();
    if let Some((program, arguments)) =
        words.split_first().filter(|_| parent == parent_id().to_string())
    {
        let error = Command::new(program).args(arguments).env_remove(PARENT).exec();
        output::aside(format_args!("{} cannot start: {error}", program.display()));
    }
    std::process::exit(127);
}

struct Job<'a> {
    node: &'a str,
    log: PathBuf,
    child: Child,
    started: Instant,
    asked_to_end: Option<Instant>,
}

/// Runs each node's command for at most `limit`, with its output in `logs`. Ctrl-C ends them all.
pub fn run_all(
    nodes: &[String],
    logs: &Path,
    limit: Duration,
    command: impl Fn(&str) -> Result<Command>,
) -> Result<()> {
    child::catch_interrupts()?;
    let (mut waiting, mut running) = (nodes.iter(), Vec::<Job>::new());
    loop {
        let room = if child::interrupted() { 0 } else { MOST_AT_ONCE - running.len() };
        for node in waiting.by_ref().take(room) {
            let log = logs.join(format!("{node}.log"));
            let file = File::create(&log).map_err(|cause| files::Error::new(&log, cause))?;
            let mut command = command(node)?;
            command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
            running.push(Job {
                node,
                log,
                child: command.spawn()?,
                started: Instant::now(),
                asked_to_end: None,
            });
        }
        if running.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
        running.retain_mut(|job| job.goes_on(limit));
    }
    if child::interrupted() {
        output::aside("Interrupted. The summary has the nodes that finished.");
    }
    Ok(())
}

impl Job<'_> {
    /// Stops it if it is due, and says how it ended once it has.
    fn goes_on(&mut self, limit: Duration) -> bool {
        let (group, is_late) = (Pid::from_child(&self.child), self.started.elapsed() > limit);
        if matches!(self.child.try_wait(), Ok(None)) {
            match self.asked_to_end {
                None if is_late || child::interrupted() => {
                    self.asked_to_end = Some(Instant::now());
                    kill_process_group(group, Signal::TERM).ok();
                }
                Some(asked) if asked.elapsed() > GRACE => {
                    kill_process_group(group, Signal::KILL).ok();
                }
                _ => {}
            }
            return true;
        }
        let log = std::fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let is_telling = |line: &&str| match line.strip_prefix("srun: ") {
            Some(own) => own.starts_with("error: ") && !own.contains("Exited with"),
            None => true,
        };
        let how = match self.asked_to_end {
            Some(_) if is_late => "stopped at the time limit",
            Some(_) => "interrupted",
            None => log.lines().rfind(is_telling).unwrap_or_default(),
        };
        output::aside(format_args!("{}: {:.160}", self.node, how.replace(char::is_control, " ")));
        false
    }
}
