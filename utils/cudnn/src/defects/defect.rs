//! What is recorded of a defect, and how a plan is matched against it.

use std::fmt;

use itertools::Itertools;

use crate::{GraphBuilder, PlanTag, Version};

/// How a defect shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Symptom {
    /// Results are wrong, in any way.
    Wrong,
    /// Results hold NaN.
    NaN,
    /// The plan builds, and executing it gives an error.
    Refusal,
    /// The kernel never ends.
    Hang,
    /// The process dies, or a kernel's fault takes its GPU context.
    Crash,
}

/// Where a defect was reproduced.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Sighting {
    /// The cuDNN.
    pub cudnn: Version,
    /// The GPU's compute capability.
    pub arch: u32,
    /// The engines' global indices. There are none where the fault comes before any is chosen.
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
    /// Where it was reproduced.
    pub seen: &'static [Sighting],
    /// The smallest problem that shows it, as flags of `cudnn_stress`. One that would hang, or
    /// show only by chance, is not given.
    pub reproducer: Option<&'static str>,
    pub(super) condition: fn(&GraphBuilder, &PlanTag) -> bool,
}

/// A plan that meets a defect's condition, on one of its engines.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Match {
    /// The defect.
    pub defect: &'static Defect,
    /// Whether it was reproduced on this cuDNN and architecture. If not, it may or may not be there.
    pub is_seen: bool,
    cudnn: Version,
    arch: u32,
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

    pub(super) fn matches(
        &'static self,
        graph: &GraphBuilder,
        tag: &PlanTag,
        cudnn: Version,
        arch: u32,
    ) -> Option<Match> {
        let mut on_engine = self.seen.iter().filter(|seen| seen.engines.contains(&tag.engine));
        let has_engine = on_engine.clone().next().is_some();
        let is_seen = on_engine.any(|seen| (seen.cudnn, seen.arch) == (cudnn, arch));
        (has_engine && (self.condition)(graph, tag)).then_some(Match {
            defect: self,
            is_seen,
            cudnn,
            arch,
        })
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Match { defect, cudnn, arch, .. } = self;
        write!(f, "the known defect {}, seen with {}", defect.id, defect.places())?;
        match self.is_seen {
            true => Ok(()),
            false => write!(f, ", and neither seen nor ruled out with {cudnn} on sm_{arch}"),
        }
    }
}
