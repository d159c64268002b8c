//! What is recorded of a defect, and how a plan is matched against it.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use itertools::Itertools;

use crate::{GraphBuilder, KnobType, PlanTag, Version};

/// The ids and versions that `CUDNN_HIDE_DEFECTS` names. It tests what happens where they are unknown.
static HIDDEN: LazyLock<Vec<String>> = LazyLock::new(|| {
    let list = std::env::var("CUDNN_HIDE_DEFECTS").unwrap_or_default();
    list.split(',').map(|word| word.trim().to_owned()).collect()
});

/// How a defect shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Symptom {
    /// Results are wrong, in any way.
    Wrong,
    /// Results hold NaN.
    NaN,
    /// A NaN in an input does not reach the result.
    HiddenNaN,
    /// Results are right, and their last bits differ between runs.
    Varies,
    /// Random numbers that should be independent repeat.
    Correlated,
    /// The plan builds, and executing it gives an error.
    Refusal,
    /// The kernel never ends.
    Hang,
    /// The process dies, or a kernel's fault takes its GPU context.
    Crash,
}

/// How a defect is kept away, besides leaving out the engines that it was seen on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guard {
    /// Where it has not been looked for, each plan is tried once on the GPU.
    Trial,
    /// There, every engine that compiles at run time is left out.
    CompiledEngines,
    /// There, every engine with the note `WINOGRAD` is left out.
    WinogradEngines,
    /// There, every engine that has this knob is left out.
    EnginesWith(KnobType),
    /// There, every engine is left out.
    AllEngines,
    /// Every engine is left out everywhere, even those that it was not seen on.
    Refusal,
    /// Only those engines are left out.
    SeenEngines,
    /// Like [`Guard::AllEngines`], and only for a filter that asks for repeatable results.
    Determinism,
    /// No engine is left out. Everywhere, each execution first waits for the work ahead of it.
    Fence,
}

/// Where a defect was reproduced.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Sighting {
    /// The cuDNN.
    pub cudnn: Version,
    /// The GPU's compute capability.
    pub arch: u32,
    /// The engines' global indices. There are none where leaving one out would not help.
    pub engines: &'static [u32],
}

/// One fault of cuDNN's.
#[derive(Debug)]
#[non_exhaustive]
pub struct Defect {
    /// Its name, which never changes.
    pub id: &'static str,
    /// How it shows.
    pub symptom: Symptom,
    /// What goes wrong, and under which condition.
    pub description: &'static str,
    /// How to stay clear of it, other than by leaving out its engines.
    pub remedy: &'static str,
    /// Where it was reproduced. One that others have reported may have no such place.
    pub seen: &'static [Sighting],
    /// The smallest problem that shows it, as flags of `cudnn_stress`. One that would hang, or
    /// show only by chance, is not given.
    pub reproducer: Option<&'static str>,
    /// The cuDNNs that may have it, as [`Version`] numbers them.
    pub versions: Range<u32>,
    /// What keeps it away.
    pub guard: Guard,
    pub(super) condition: fn(&GraphBuilder) -> bool,
    pub(super) knobs: fn(&PlanTag) -> bool,
    /// Makes a graph that computes the same, and no longer meets the condition, where there is one.
    pub(super) rewrite: Option<fn(&mut GraphBuilder)>,
}

pub(super) const fn hopper(cudnn: u32, engines: &'static [u32]) -> Sighting {
    Sighting { cudnn: Version(cudnn), arch: 90, engines }
}

pub(super) const USUAL: Defect = Defect {
    id: "",
    symptom: Symptom::Wrong,
    description: "",
    remedy: "",
    seen: &[],
    reproducer: None,
    versions: 0..u32::MAX,
    guard: Guard::Trial,
    condition: |_| false,
    knobs: |_| true,
    rewrite: None,
};

/// A plan that meets a defect's condition, on an engine that has the defect or may have it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Match {
    /// The defect.
    pub defect: &'static Defect,
    /// Whether it was reproduced on this cuDNN and architecture. If not, it may or may not be there.
    pub is_seen: bool,
    pub(super) failed_trial: bool,
    pub(super) place: (Version, u32),
}

impl Defect {
    /// The engines that it was seen on anywhere.
    pub fn engines(&self) -> Vec<u32> {
        self.seen.iter().flat_map(|seen| seen.engines).copied().sorted().dedup().collect()
    }

    /// Such as "cuDNN 9.14.0 and 9.19.0 on sm_90".
    pub fn places(&self) -> String {
        let by_arch = self.seen.iter().chunk_by(|seen| seen.arch);
        let mut places = by_arch.into_iter().map(|(arch, seen)| {
            format!("cuDNN {} on sm_{arch}", seen.map(|seen| seen.cudnn).join(" and "))
        });
        places.join(", ")
    }

    pub(super) fn is_met_by(&self, graph: &GraphBuilder, cudnn: Version) -> bool {
        let is_hidden = HIDDEN.iter().any(|word| word == self.id);
        self.versions.contains(&cudnn.0) && !is_hidden && (self.condition)(graph)
    }

    pub(super) fn is_seen_at(&self, place: (Version, u32)) -> bool {
        self.sightings().any(|seen| (seen.cudnn, seen.arch) == place)
    }

    /// Matches a plan of a graph that meets the condition. `is_of_kind` says whether a guard describes its engine.
    pub(super) fn matches(
        &'static self,
        tag: &PlanTag,
        is_of_kind: impl Fn(Guard) -> bool,
        place: (Version, u32),
    ) -> Option<Match> {
        let on_engine = self.sightings().filter(|seen| seen.engines.contains(&tag.engine));
        let places = on_engine.map(|seen| (seen.cudnn, seen.arch)).collect_vec();
        let may_be_renumbered = || match self.guard {
            Guard::Refusal => true,
            _ if self.is_seen_at(place) => false,
            Guard::Trial | Guard::Fence | Guard::SeenEngines => false,
            Guard::AllEngines | Guard::Determinism => true,
            kind => is_of_kind(kind),
        };
        let found =
            Match { defect: self, is_seen: places.contains(&place), failed_trial: false, place };
        ((self.knobs)(tag) && (!places.is_empty() || may_be_renumbered())).then_some(found)
    }

    fn sightings(&self) -> impl Iterator<Item = &Sighting> {
        self.seen.iter().filter(|seen| !HIDDEN.contains(&seen.cudnn.to_string()))
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Match { defect, place: (cudnn, arch), .. } = self;
        write!(f, "the known defect {}", defect.id)?;
        if !defect.seen.is_empty() {
            write!(f, ", seen with {}", defect.places())?;
        }
        match (self.is_seen || defect.seen.is_empty(), self.failed_trial) {
            (_, true) => write!(f, ", whose trial it failed with {cudnn} on sm_{arch}"),
            (true, _) => Ok(()),
            (false, _) => write!(f, ", and neither seen nor ruled out with {cudnn} on sm_{arch}"),
        }
    }
}
