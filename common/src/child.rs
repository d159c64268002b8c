//! Running a child process that may crash or hang.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use gpu::Company;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, getpid, kill_process, kill_process_group,
    set_parent_process_death_signal, waitid,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

const IS_CHILD: &str = "CUDNN_SAMPLES_CHILD";

/// Tells a child that others share its GPU: `hurry`, or `stop`. See [`mind_company`].
pub const COMPANY: &str = "CUDNN_SAMPLES_COMPANY";

static INTERRUPTED: OnceLock<Arc<AtomicBool>> = OnceLock::new();

/// From now on Ctrl-C ends the children and sets [`interrupted`], so that results can be saved.
pub fn catch_interrupts() -> io::Result<()> {
    let flag = INTERRUPTED.get_or_init(Arc::default);
    [SIGINT, SIGTERM, SIGHUP]
        .into_iter()
        .try_for_each(|signal| signal_hook::flag::register(signal, flag.clone()).map(drop))
}

pub fn interrupted() -> bool {
    INTERRUPTED.get().is_some_and(|flag| flag.load(Ordering::Relaxed))
}

/// In a child of [`run`], asks the kernel to end this process if the parent is killed.
pub fn die_with_parent() {
    if std::env::var_os(IS_CHILD).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).ok();
    }
}

/// Told to `hurry`, this process spends next to nothing on timing. Told to `stop`, it does all else
/// beside the others, stops itself before its first timing, and is continued when the GPU is free.
pub fn mind_company() {
    match std::env::var(COMPANY).as_deref() {
        Ok("hurry") => Company::Hurry.keep(),
        Ok("stop") => Company::Await(|| _ = kill_process(getpid(), Signal::STOP)).keep(),
        _ => {}
    }
}

/// For a child that starts beside others and times no streams against each other.
///
/// The driver makes contexts one at a time, and each of a context's eight usual queues makes that slower.
pub fn with_one_queue(command: &mut Command) -> &mut Command {
    unless_set(command, "CUDA_DEVICE_MAX_CONNECTIONS", "1")
}

/// For a child with tensors of gigabytes, which would spend much of its time on faults of small pages.
pub fn with_huge_pages(command: &mut Command) -> &mut Command {
    unless_set(command, "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
}

fn unless_set<'a>(command: &'a mut Command, variable: &str, value: &str) -> &'a mut Command {
    command.env(variable, std::env::var_os(variable).unwrap_or(value.into()))
}

/// Ends this process without running its libraries' destructors, which another thread may not survive.
pub fn exit_now(code: i32) -> ! {
    signal_hook::low_level::exit(code)
}

/// In a child of [`run`] that has said all, ends it. Unloading cuDNN would keep its parent waiting.
///
/// Any other process ends in the usual way, since a profiler may write its records then.
pub fn leave_parent(code: u8) {
    if std::env::var_os(IS_CHILD).is_some() && io::stdout().flush().is_ok() {
        exit_now(code.into());
    }
}

/// How a child ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exited(ExitStatus),
    TimedOut(Duration),
    Interrupted,
}

impl Ending {
    pub fn code(self) -> Option<i32> {
        if let Ending::Exited(status) = self { status.code() } else { None }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ending::Exited(status) if status.signal().is_some() => {
                write!(f, "crashed with {status}")
            }
            Ending::Exited(status) => write!(f, "ended with {status}"),
            Ending::TimedOut(limit) => write!(f, "hung, and was stopped after {limit:?}"),
            Ending::Interrupted => f.write_str("was interrupted"),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Finished {
    pub ending: Ending,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` for at most `limit`. Whatever it started ends with it.
pub fn run(command: &mut Command, limit: Duration) -> io::Result<Finished> {
    run_in_turn(command, limit, || ())
}

/// The same for a child that may [stop itself](mind_company). It is continued once `turn` returns,
/// and that value is kept until it has ended. The wait does not count towards its limit.
pub fn run_in_turn<Turn>(
    command: &mut Command,
    limit: Duration,
    turn: impl FnOnce() -> Turn,
) -> io::Result<Finished> {
    let (mut turn, mut _kept) = (Some(turn), None);
    let may_stop = command.get_envs().any(|pair| pair == (COMPANY.as_ref(), Some("stop".as_ref())));
    let (mut running, mut started) = (Running::start(command, Stdio::null())?, Instant::now());
    let pid = Pid::from_child(&running.child);
    let has_stopped = || {
        let change = waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
        change.is_ok_and(|change| change.is_some())
    };
    loop {
        if let Some(turn) = turn.take_if(|_| may_stop && has_stopped()) {
            (_kept, started) = (Some(turn()), Instant::now());
            kill_process(pid, Signal::CONT)?;
        }
        match running.ending(started, limit)? {
            Some(ending) => return running.finish(ending),
            None => thread::sleep(Duration::from_millis(2)),
        }
    }
}

/// A child whose output is being kept. Dropping it ends the child, and whatever that started.
pub struct Running {
    child: Child,
    outputs: [File; 2],
}

impl Running {
    pub fn start(command: &mut Command, stdin: Stdio) -> io::Result<Running> {
        // Files in memory need no writable folder, and unlike pipes never block a talkative child.
        let capture = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
        let outputs = [capture()?, capture()?];
        command.stdin(stdin).stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
        Ok(Running { child: command.env(IS_CHILD, "1").process_group(0).spawn()?, outputs })
    }

    /// How it has ended, or why it must end now. It has had the time `since` then.
    pub fn ending(&mut self, since: Instant, limit: Duration) -> io::Result<Option<Ending>> {
        Ok(match self.child.try_wait()? {
            Some(status) => Some(Ending::Exited(status)),
            None if interrupted() => Some(Ending::Interrupted),
            None => (since.elapsed() > limit).then_some(Ending::TimedOut(limit)),
        })
    }

    pub fn finish(self, ending: Ending) -> io::Result<Finished> {
        let [stdout, stderr] = self.outputs.each_ref().map(File::try_clone);
        drop(self);
        let text = |mut file: File| {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Finished { ending, stdout: text(stdout?)?, stderr: text(stderr?)? })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
        // A process stuck in the driver may never die, so the wait for it is bounded too.
        let killed = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && killed.elapsed() < Duration::from_secs(5)
        {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Words as a shell command that can be pasted.
pub fn shell_line<S: AsRef<std::ffi::OsStr>>(words: impl IntoIterator<Item = S>) -> String {
    let quote = |word: S| {
        let word = word.as_ref().to_string_lossy();
        // shlex quotes commas and equals signs, which most of our flags have and no shell minds.
        let is_plain = !word.is_empty()
            && word.chars().all(|c| c.is_ascii_alphanumeric() || ",=-_./".contains(c));
        if is_plain {
            word.into_owned()
        } else {
            shlex::try_quote(&word).unwrap_or_default().into_owned()
        }
    };
    words.into_iter().map(quote).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, millis: u64) -> Finished {
        run(Command::new("sh").args(["-c", script]), Duration::from_millis(millis)).unwrap()
    }

    #[test]
    fn an_exit_a_crash_and_a_hang_are_told_apart() {
        let exited = shell("echo out; echo err >&2; exit 7", 60_000);
        assert_eq!(
            (exited.ending.code(), &*exited.stdout, &*exited.stderr),
            (Some(7), "out\n", "err\n")
        );
        assert!(shell("kill -SEGV $$", 60_000).ending.to_string().contains("SIGSEGV"));
        assert!(matches!(shell("sleep 600", 50).ending, Ending::TimedOut(_)));
    }

    #[test]
    fn a_child_that_stops_goes_on_after_its_turn_has_come() {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", "kill -STOP $$; cat turn"]).current_dir(&folder).env(COMPANY, "stop");
        let turn = || std::fs::write(folder.path().join("turn"), "given").unwrap();
        let finished = run_in_turn(&mut command, Duration::from_secs(60), turn).unwrap();
        assert_eq!((finished.ending.code(), &*finished.stdout), (Some(0), "given"));
    }

    #[test]
    fn printed_words_survive_a_shell() {
        let words = ["--input", "8,3,5", "a b", "$(reboot)", "it's", ""];
        let echoed = shell(&format!("printf '%s\\n' {}", shell_line(words)), 60_000).stdout;
        assert_eq!(echoed.lines().collect::<Vec<_>>(), words);
    }
}
