//! What a run found, as data. docs/interface.md describes its JSON.

use cudnn::defects::Defect;
use cudnn::{Candidate, PlanTag, Rejection, Target};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::status::{Outcome, Status};
use crate::device::finding::Finding;
use crate::numbers::dtype::DType;

/// The version of every report's JSON.
pub const SCHEMA: u32 = 1;

const HOW_TO_TELL: &str = "No known defect of cuDNN's explains this. Run it again on another GPU (--device): if it \
passes there, suspect this card. If it fails alike, suspect the library, and try another cuDNN (--cudnn).";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlanRow {
    pub tag: PlanTag,
    #[serde(default)]
    pub engine: u32,
    #[serde(default)]
    pub knobs: Map<String, Value>,
    #[serde(default)]
    pub notes: Vec<String>,
    pub workspace_bytes: Option<u64>,
    pub outcome: Outcome,
    /// It is right, and less accurate than its notes declare.
    #[serde(default)]
    pub imprecise: bool,
    /// The known defect that it showed, or was blocked for.
    pub defect: Option<String>,
    pub reason: Option<String>,
    pub time_us: Option<f64>,
    pub rel_error: Option<f64>,
    /// Half the interquartile range of the timings, over their median.
    pub time_spread: Option<f64>,
    pub build_us: Option<f64>,
}

impl From<&Candidate> for PlanRow {
    fn from(Candidate { tag, notes, plan }: &Candidate) -> PlanRow {
        let (outcome, workspace_bytes) = match plan {
            Ok(plan) => (Outcome::Built, Some(plan.workspace_bytes())),
            Err(Rejection::Workspace { needed, .. }) => (Outcome::Filtered, Some(*needed)),
            Err(Rejection::Offered { workspace }) => (Outcome::Offered, *workspace),
            Err(Rejection::Filtered(_)) => (Outcome::Filtered, None),
            Err(Rejection::Blocked(_) | Rejection::Defect(_)) => (Outcome::Blocked, None),
            Err(Rejection::NotSupported(_)) => (Outcome::NotSupported, None),
            Err(_) => (Outcome::Failed, None),
        };
        PlanRow {
            tag: tag.clone(),
            engine: tag.engine,
            knobs: tag
                .knobs
                .iter()
                .map(|(knob, value)| (knob.0.to_string(), Value::from(*value)))
                .collect(),
            notes: notes.names(),
            workspace_bytes,
            outcome,
            imprecise: false,
            defect: if let Err(Rejection::Defect(found)) = plan {
                Some(found.defect.id.into())
            } else {
                None
            },
            reason: plan.as_ref().err().map(ToString::to_string),
            time_us: None,
            rel_error: None,
            time_spread: None,
            build_us: plan.as_ref().ok().map(|plan| plan.build_time().as_secs_f64() * 1e6),
        }
    }
}

impl PlanRow {
    /// Sets the outcome, unless the plan already has a fault: a later pass does not undo one.
    pub fn conclude(&mut self, outcome: Outcome, reason: Option<String>) {
        if !self.outcome.is_fault() {
            (self.outcome, self.reason) = (outcome, reason);
        }
    }
}

/// One graph, or one chain of graphs, and its plans.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Section {
    pub problem: Value,
    pub plans: Vec<PlanRow>,
    pub chosen: Option<PlanTag>,
    /// The time of the chosen plan, or of the whole chain.
    pub time_us: Option<f64>,
    pub rel_error: Option<f64>,
}

impl Section {
    /// The row for a candidate, added at the end if its tag is new.
    pub fn row(&mut self, candidate: &Candidate) -> &mut PlanRow {
        let known = self.plans.iter().position(|row| row.tag == candidate.tag);
        let index = known.unwrap_or_else(|| {
            self.plans.push(candidate.into());
            self.plans.len() - 1
        });
        &mut self.plans[index]
    }
}

/// A graph that is there for comparison with the main one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Comparison {
    pub name: String,
    /// Why it has no plan.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub section: Section,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    pub device: Option<String>,
    /// `gpu`, `profile` or `host`.
    pub kind: Option<String>,
    pub arch: Option<u32>,
    pub cudnn_version: Option<u32>,
    pub cudnn_path: Option<String>,
    /// The CUDA libraries that the process had mapped.
    pub libraries: Vec<String>,
}

impl Environment {
    pub fn of(target: Option<&Target>) -> Environment {
        let kind = target
            .map_or("host", |target| if target.handle().is_some() { "gpu" } else { "profile" });
        Environment {
            device: Some(target.map_or("host", Target::name).to_owned()),
            kind: Some(kind.to_owned()),
            arch: target.map(Target::arch),
            cudnn_version: target.map(|target| target.cudnn().version().0),
            cudnn_path: target.map(|target| target.cudnn().folder().display().to_string()),
            libraries: cuda_libraries(),
        }
    }
}

/// The paths of the driver, cuDNN and its companions, as this process has them mapped.
pub fn cuda_libraries() -> Vec<String> {
    let paths = cudnn::mapped_libraries().into_iter().map(|file| file.display().to_string());
    let is_cuda = |path: &String| {
        ["/libcuda.", "/libcudnn", "/libcublas", "/libnvrtc"].iter().any(|name| path.contains(name))
    };
    itertools::sorted(paths.filter(is_cuda)).collect()
}

/// One direction of one provider, where a lesson compares providers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PassRow {
    pub provider: String,
    pub layout: String,
    pub direction: String,
    /// B, D and L.
    pub shape: [u64; 3],
    /// For B2B, the mixer's.
    pub width: u64,
    pub proj_width: Option<u64>,
    pub dtype: DType,
    pub outcome: Outcome,
    pub rel_error: Option<f64>,
    pub time_us: Option<f64>,
    /// The time of a device copy that moves as many bytes as this must.
    pub floor_us: Option<f64>,
    pub gb_per_s: Option<f64>,
    /// The first call, which compiles.
    pub first_call_us: f64,
}

/// A lesson's whole result. Until something says otherwise, it is `failed`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub schema: u32,
    pub sample: String,
    pub status: Status,
    pub reason: Option<String>,
    pub environment: Environment,
    #[serde(flatten)]
    pub main: Section,
    pub comparisons: Vec<Comparison>,
    /// `hit` or `miss`, for the first look-up.
    pub cache: Option<String>,
    /// Who computed the result: `cudnn`, `graph`, `native` or `host`.
    pub provider: Option<String>,
    pub rows: Vec<PassRow>,
    /// How many GPU results were checked and right.
    pub verified: u64,
    /// It failed, and only through plans that showed a known defect.
    pub only_known_defects: bool,
    pub warnings: Vec<String>,
    pub findings: Vec<Finding>,
    /// Figures that only this lesson has.
    pub details: Map<String, Value>,
    /// Faults that belong to no plan. They end up in `reason`.
    #[serde(skip)]
    pub other_faults: Vec<String>,
}

impl Report {
    pub fn new(sample: &str) -> Report {
        Report { schema: SCHEMA, sample: sample.to_owned(), ..Report::default() }
    }

    /// Every plan, with words for where it is, unless that is the main graph.
    pub fn plans(&self) -> impl Iterator<Item = (&PlanRow, String)> {
        let compared =
            self.comparisons.iter().map(|other| (&other.section, format!(" in {}", other.name)));
        let sections = [(&self.main, String::new())].into_iter().chain(compared);
        sections
            .flat_map(|(section, place)| section.plans.iter().map(move |row| (row, place.clone())))
    }

    /// Each incorrect or failed plan with its cause, and every other fault.
    pub fn faults(&self) -> Vec<String> {
        let faulty = self.plans().filter(|(row, _)| row.outcome.is_fault());
        let with_cause = |(row, place): (&PlanRow, String)| {
            format!("{}{place}: {}", row.tag, row.reason.as_deref().unwrap_or_default())
        };
        faulty.map(with_cause).chain(self.other_faults.iter().cloned()).collect()
    }

    /// The known defects that plans showed, each once.
    pub fn defects(&self) -> Vec<String> {
        let faulty = self.plans().filter(|(row, _)| row.outcome.is_fault());
        faulty.filter_map(|(row, _)| row.defect.clone()).unique().collect()
    }

    /// Whether a plan is wrong or has failed, and shows no known defect.
    pub fn has_unexplained_plan(&self) -> bool {
        self.plans().any(|(row, _)| row.outcome.is_fault() && row.defect.is_none())
    }

    /// The faults, and what they say of the library and the GPU.
    pub fn diagnosis(&self) -> Vec<String> {
        let remedies = self.defects().into_iter().filter_map(|id| {
            let Defect { description, remedy, .. } = cudnn::defects::by_id(&id)?;
            Some(format!(
                "{id}: {description} {remedy} Or leave those plans out with --avoid-defects."
            ))
        });
        let is_on_gpu = self.plans().any(|(row, _)| row.rel_error.is_some());
        let how_to_tell =
            (is_on_gpu && self.has_unexplained_plan()).then(|| HOW_TO_TELL.to_owned());
        self.faults().into_iter().chain(remedies).chain(how_to_tell).collect()
    }

    /// One warning for all the plans that are imprecise, if any is.
    pub fn imprecision(&self) -> Option<String> {
        let imprecise = self.plans().filter(|(row, _)| row.imprecise).collect_vec();
        let worst = imprecise.iter().filter_map(|(row, _)| row.rel_error).reduce(f64::max)?;
        let engines = imprecise
            .iter()
            .map(|(row, place)| format!("{}_eng{}{place}", row.tag.operations, row.engine));
        Some(format!(
            "imprecise: plans of {} are right, but their error of up to {worst:.1e} is more than their notes declare",
            engines.unique().join(", ")
        ))
    }
}
