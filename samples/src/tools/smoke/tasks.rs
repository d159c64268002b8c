//! What each level runs.

use std::time::Duration;

use common::catalogue::{Habit, LESSONS, LOAD, Least};
use tools::problems::FAMILIES;
use tools::problems::{Case, Purpose};

/// How the task that reproduces a defect starts. The defect's id follows.
pub const DEFECT: &str = "defect-";
const STRESS: &str = "cudnn_stress";
/// Compiling all of a norm's plans would take a core several minutes.
const SWEEP: &str = "--compile-limit 3";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Quick,
    Full,
}

common::spelled!(Level { Quick: "quick", Full: "full" });

/// How a task shares its GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    /// It may wait for cuDNN's compiler for half a minute, so it runs beside the others.
    Beside,
    Shared,
    /// It has two contexts, so it is alone where memory is short.
    Large,
    /// It is checked beside the others where there is room, and timed alone.
    Timed,
    /// Nothing else runs meanwhile.
    Alone,
}

#[derive(Debug, Clone)]
pub struct Task {
    pub name: String,
    pub binary: &'static str,
    pub arguments: Vec<String>,
    /// On a machine that meets this, a skip is a failure. `None` if cuDNN may refuse it anywhere.
    pub least: Option<Least>,
    pub sharing: Sharing,
    /// Whether its results must come from cuDNN, and not from our own kernels.
    pub tests_cudnn: bool,
    /// How long it is meant to run, on top of the time limit.
    pub length: Duration,
}

impl Task {
    pub fn is_lesson(&self) -> bool {
        self.binary != STRESS
    }

    fn new(name: &str, binary: &'static str, arguments: &str) -> Task {
        let arguments = arguments.split_whitespace().map(str::to_owned).collect();
        Task {
            name: name.to_owned(),
            binary,
            arguments,
            least: None,
            sharing: Sharing::Shared,
            tests_cudnn: true,
            length: Duration::ZERO,
        }
    }
}

/// `is_met` says whether this machine meets a need.
pub fn tasks(level: Level, soak: Option<Duration>, is_met: impl Fn(Least) -> bool) -> Vec<Task> {
    let lessons = LESSONS.iter().map(|lesson| {
        let sharing = match lesson.habit {
            Habit::WaitsForCompiler(least) if is_met(least) => Sharing::Beside,
            Habit::Forks => Sharing::Large,
            _ => Sharing::Shared,
        };
        let no_cache = if lesson.habit == Habit::Caches { "--no-cache" } else { "" };
        // Compiling plans that have a precompiled rival would make the quick level several seconds longer.
        let brief = if level == Level::Quick { "--avoid-compiling" } else { "" };
        let task = Task::new(lesson.name, lesson.name, &format!("{no_cache} {brief}"));
        Task {
            sharing,
            least: Some(lesson.least),
            tests_cudnn: lesson.habit != Habit::OwnKernels,
            ..task
        }
    });
    let of_case = |family: &str, Case { name, flags, purpose, least }: Case| {
        let (how, sharing, length) = match purpose {
            Purpose::Load if name == LOAD => {
                ("--first --health".to_owned(), Sharing::Timed, Duration::ZERO)
            }
            Purpose::Load => ("--first".to_owned(), Sharing::Timed, Duration::ZERO),
            Purpose::Sweep if level == Level::Full => {
                (SWEEP.to_owned(), Sharing::Shared, Duration::ZERO)
            }
            Purpose::Sweep => return None,
            Purpose::Soak => {
                (format!("--health --soak {}ms", soak?.as_millis()), Sharing::Alone, soak?)
            }
        };
        let task =
            Task::new(&name, STRESS, &format!("--family {family} {how} {flags} --avoid-defects"));
        Some(Task { sharing, least, length, ..task })
    };
    let cases = FAMILIES.iter().flat_map(|family| {
        (family.cases)().into_iter().filter_map(|case| of_case(family.name, case))
    });
    let defects =
        cudnn::defects::KNOWN.iter().filter(|_| level == Level::Full).filter_map(|defect| {
            Some(Task::new(
                &format!("{DEFECT}{}", defect.id),
                STRESS,
                &format!("{} {SWEEP}", defect.reproducer?),
            ))
        });
    lessons.chain(cases).chain(defects).collect()
}
