use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use serde::{Deserialize, Serialize};

use crate::{
    Graph, GraphBuilder, Heuristic, Origin, Plan, PlanFilter, PlanTag, Rejection, Result, Target,
};

const FORMAT: files::Format = files::Format { name: "cudnn-samples plan cache", version: 1 };

/// How a cached plan was chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Search {
    /// From one heuristic mode's list, and the fallback list.
    Heuristic(Heuristic),
    /// By a wider search. Every look-up tries this first.
    Tuned,
}

impl fmt::Display for Search {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Search::Heuristic(mode) => mode.fmt(f),
            Search::Tuned => f.write_str("tuned"),
        }
    }
}

/// The answer to a look-up.
#[derive(Debug, Clone)]
pub enum Lookup {
    /// A built plan that the filter accepts.
    Hit(Plan),
    /// No usable plan.
    Miss(Miss),
}

/// Why a look-up missed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Miss {
    /// Nothing is stored under this key.
    #[error("no entry")]
    Absent,
    /// The stored plan is blocked now, or no longer builds.
    #[error("the stored plan {0} is unusable: {1}")]
    Unusable(PlanTag, Box<Rejection>),
    /// The file is damaged or is no cache. It is never overwritten.
    #[error(transparent)]
    Unreadable(files::Error),
}

/// What [`PlanCache::store`] did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    /// The plan is in the cache.
    Yes,
    /// The plan must win this many more times.
    AfterMoreWins(u32),
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    plans: BTreeMap<String, PlanTag>,
}

/// Remembers the plan chosen for each graph, search, filter, GPU model and cuDNN version.
///
/// Built plans are kept in memory. A file keeps their tags for later processes.
#[derive(Debug, Default)]
pub struct PlanCache {
    file: Option<PathBuf>,
    built: HashMap<String, Plan>,
    /// Plans by the caller's own keys. One key may have one for each handle and filter.
    named: HashMap<String, Vec<Plan>>,
    wins: HashMap<(String, PlanTag), u32>,
    wins_needed: u32,
}

impl PlanCache {
    /// A cache that ends with the process.
    pub fn in_memory() -> Self {
        Self::default()
    }

    /// A cache backed by a file, which need not exist yet. Processes may share it.
    pub fn at(file: impl Into<PathBuf>) -> Self {
        PlanCache { file: Some(file.into()), ..Self::default() }
    }

    /// Stores a plan only once it has won `wins` times, so that one lucky timing is not kept.
    pub fn after_wins(self, wins: u32) -> Self {
        PlanCache { wins_needed: wins, ..self }
    }

    /// The file, if there is one.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The plan for a graph that the caller knows by `key`, such as a layer's sizes.
    ///
    /// Only the first call with a key describes and builds the graph. It takes the stored plan, or
    /// else the heuristics' best. Bind its tensors by name or uid, since tokens differ in each builder.
    pub fn plan(
        &mut self,
        key: &str,
        target: &Target,
        filter: &PlanFilter,
        describe: impl FnOnce() -> GraphBuilder,
    ) -> Result<Plan> {
        let held = self.named.get(key).into_iter().flatten();
        let mut held = held.filter(|plan| plan.graph().target().is(target));
        if let Some(plan) = held.find_map(|plan| filter.admit(plan.clone()).ok()) {
            return Ok(plan);
        }
        let graph = filter.build_graph(&describe(), target)?;
        let plan = match self.lookup(&graph, Search::Heuristic(Heuristic::A), filter) {
            Lookup::Hit(plan) => plan,
            Lookup::Miss(_) => filter.plan_built(&graph)?,
        };
        self.named.entry(key.to_owned()).or_default().push(plan.clone());
        Ok(plan)
    }

    /// Finds the tuned plan, or else the one from `search`.
    pub fn lookup(&mut self, graph: &Graph, search: Search, filter: &PlanFilter) -> Lookup {
        let keys = [Search::Tuned, search].map(|search| key(graph, search, filter));
        // Plans in memory belong to the graph object they were built from: its tokens and stream.
        let held = keys.iter().filter_map(|key| self.built.get(key));
        let mut held = held.filter(|plan| plan.graph().as_raw() == graph.as_raw());
        if let Some(plan) = held.find_map(|plan| filter.admit(plan.clone()).ok()) {
            return Lookup::Hit(plan);
        }

        let (stored, mut miss) = match self.file.as_deref().map(read).transpose() {
            Ok(contents) => (contents.unwrap_or_default(), Miss::Absent),
            Err(error) => (Contents::default(), Miss::Unreadable(error)),
        };
        for key in keys {
            let tag = self.built.get(&key).map(Plan::tag).or(stored.plans.get(&key));
            let Some(tag) = tag.cloned() else { continue };
            let config = graph.config(&tag).map_err(Rejection::NotSupported);
            match config.and_then(|config| filter.build(&config).plan) {
                Ok(plan) => {
                    self.built.insert(key, plan.clone());
                    return Lookup::Hit(plan);
                }
                Err(rejection) => miss = Miss::Unusable(tag, Box::new(rejection)),
            }
        }
        Lookup::Miss(miss)
    }

    /// Records that `plan` won. If the file cannot be updated, the plan is still kept in memory.
    ///
    /// A win on a GPU that another process was using does not count.
    pub fn store(&mut self, plan: &Plan, search: Search, filter: &PlanFilter) -> Result<Stored> {
        let key = key(plan.graph(), search, filter);
        let wins = self.wins.entry((key.clone(), plan.tag().clone())).or_default();
        *wins += u32::from(!plan.was_timed_on_a_busy_gpu());
        if *wins < self.wins_needed || plan.was_timed_on_a_busy_gpu() {
            return Ok(Stored::AfterMoreWins(self.wins_needed.saturating_sub(*wins).max(1)));
        }
        self.built.insert(key.clone(), plan.clone());
        if let Some(file) = &self.file {
            add(file, key, plan.tag())?;
        }
        Ok(Stored::Yes)
    }
}

fn key(graph: &Graph, search: Search, filter: &PlanFilter) -> String {
    format!("{} | {} | {search} | {}", Origin::of(graph.target()).key(), graph.key(), filter.key())
}

/// An empty file, as `mktemp` makes, is an empty cache.
fn read(file: &Path) -> Result<Contents, files::Error> {
    match fs::metadata(file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Contents::default()),
        Ok(found) if !found.is_file() => Err(files::Error::new(file, "not a regular file")),
        Ok(found) if found.len() == 0 => Ok(Contents::default()),
        _ => FORMAT.read(file),
    }
}

/// A writer holds the lock for milliseconds, so one that takes this long has been stopped.
const LOCK_WAIT: Duration = Duration::from_secs(3);

/// Reads, extends and replaces the file under a lock, so that concurrent writers lose no entry.
fn add(file: &Path, key: String, tag: &PlanTag) -> Result<(), files::Error> {
    read(file)?;
    // The file itself is replaced on each write, so the lock needs a name of its own.
    let lock = || {
        let real = file.canonicalize().or_else(|_| std::path::absolute(file))?;
        fs::create_dir_all(real.parent().unwrap_or(&real))?;
        let mut name = real.into_os_string();
        name.push(".lock");
        let lock = File::options().append(true).create(true).open(name)?;
        let started = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::Error(cause)) => return Err(cause),
                Err(_) if started.elapsed() < LOCK_WAIT => thread::sleep(Duration::from_millis(5)),
                Err(_) => return Err(io::Error::other("another process keeps it locked")),
            }
        }
    };
    let _held =
        lock().map_err(|cause| files::Error::new(file, format!("cannot write: {cause}")))?;
    let mut contents = read(file)?;
    contents.plans.insert(key, tag.clone());
    FORMAT.write(file, &contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tag() -> PlanTag {
        "ConvFwd_eng1_k2=4".parse().unwrap()
    }

    #[test]
    fn concurrent_writers_lose_no_entry() {
        let folder = tempfile::tempdir().unwrap();
        let file = &folder.path().join("new/plans.json");
        std::thread::scope(|scope| {
            for writer in 0..8 {
                scope.spawn(move || {
                    (0..10)
                        .for_each(|entry| add(file, format!("{writer} {entry}"), &tag()).unwrap())
                });
            }
        });
        assert_eq!(read(file).unwrap().plans.len(), 80);
    }

    #[test]
    fn what_is_not_a_cache_is_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("plans.json");
        let newer = r#"{"format": "cudnn-samples plan cache", "version": 2, "plans": {}}"#;
        for text in ["my thesis", "{}", &newer[..40], newer] {
            fs::write(&file, text).unwrap();
            assert!(add(&file, "key".into(), &tag()).is_err());
            assert_eq!(fs::read_to_string(&file).unwrap(), text);
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn version_1_opens() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = r#"{"format": "cudnn-samples plan cache", "version": 1,
                       "plans": {"key": "ConvFwd_eng1_k2=4"}}"#;
        fs::write(&file, text).unwrap();
        assert_eq!(read(file.path()).unwrap().plans["key"], tag());
    }
}
