//! Configs and plans as files.

use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::descriptor::attr;
use crate::error::require;
use crate::{Error, Graph, Notes, Origin, Plan, PlanTag, Result};

const CONFIG: files::Format = files::Format { name: "cudnn-samples config", version: 1 };
const PLAN: files::Format = files::Format { name: "cudnn-samples plan", version: 1 };

/// An engine and its knobs, with where they were chosen. Elsewhere they may mean something else.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SavedConfig {
    /// Pass this to [`Graph::config`].
    pub tag: PlanTag,
    /// The key of the graph that it was chosen for.
    pub graph: String,
    /// The GPU and cuDNN that it was chosen on.
    #[serde(flatten)]
    pub origin: Origin,
}

impl SavedConfig {
    /// Describes the config behind a plan.
    pub fn of(plan: &Plan) -> Self {
        let (graph, origin) = (plan.graph().key().to_owned(), Origin::of(plan.graph().target()));
        SavedConfig { tag: plan.tag().clone(), graph, origin }
    }

    /// Reads a config file.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(CONFIG.read(path)?)
    }

    /// Writes a config file, atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(CONFIG.write(path, self)?)
    }

    /// How `graph` and its target differ from what this was chosen for, if they do.
    pub fn difference(&self, graph: &Graph) -> Option<String> {
        let other_graph = || "it was made for another problem".to_owned();
        let other_origin = self.origin.difference(&Origin::of(graph.target()));
        other_origin.or_else(|| {
            (graph.in_form(|form| form.key() == self.graph).key() != self.graph).then(other_graph)
        })
    }
}

/// A built plan with its compiled kernels. Loading it skips heuristics and compilation.
///
/// The checksum finds damage, not tampering.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SavedPlan {
    #[serde(flatten)]
    config: SavedConfig,
    notes: Notes,
    sha256: String,
    cudnn_json: String,
}

impl SavedPlan {
    /// Asks cuDNN to serialise a plan.
    pub fn of(plan: &Plan) -> Result<Self> {
        let serialise = || plan.0.descriptor.get_text(attr!(EXECUTION_PLAN_JSON_REPRESENTATION));
        let mut saved = SavedPlan {
            config: SavedConfig::of(plan),
            notes: plan.notes().clone(),
            sha256: String::new(),
            cudnn_json: plan.graph().target().locked(serialise)?,
        };
        saved.sha256 = saved.checksum();
        Ok(saved)
    }

    /// Reads a plan file, and refuses a damaged one.
    pub fn read(path: &Path) -> Result<Self> {
        let saved: SavedPlan = PLAN.read(path)?;
        saved.verify().map_err(|error| files::Error::new(path, error))?;
        Ok(saved)
    }

    /// Writes a plan file, atomically.
    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(PLAN.write(path, self)?)
    }

    /// Its tag, and what it was built for.
    pub fn config(&self) -> &SavedConfig {
        &self.config
    }

    /// Turns it back into a plan of `graph`.
    ///
    /// One from another graph, GPU or cuDNN is [`Error::Invalid`], and cuDNN never sees it. One that
    /// matches a known defect is [`Error::Defect`].
    ///
    /// # Safety
    /// A saved plan holds code that will run on the GPU, and that cuDNN does not validate. It must be
    /// one that [`Self::of`] made, and that no one whom you distrust could have changed.
    pub unsafe fn load(&self, graph: &Graph) -> Result<Plan> {
        self.verify()?;
        let graph = &graph.in_form(|form| form.key() == self.config.graph);
        if let Some(difference) = self.config.difference(graph) {
            return Err(Error::Invalid(format!("the saved plan cannot run here: {difference}")));
        }
        Plan::finalize(graph, graph.target(), &self.config.tag, &self.notes, |plan| {
            plan.set_text(attr!(EXECUTION_PLAN_JSON_REPRESENTATION), &self.cudnn_json)
        })
    }

    fn verify(&self) -> Result<()> {
        let intact = self.sha256.eq_ignore_ascii_case(&self.checksum());
        require!(intact, "the saved plan is damaged: its checksum does not match");
        Ok(())
    }

    /// Covers the description too: an edited graph key would let buffers of the wrong size through.
    fn checksum(&self) -> String {
        let SavedConfig { tag, graph, origin } = &self.config;
        let numerical: Vec<_> = self.notes.numerical.iter().map(|note| note.0).collect();
        let behavior: Vec<_> = self.notes.behavior.iter().map(|note| note.0).collect();
        let head = format!("{tag}\n{graph}\n{}\n{numerical:?}\n{behavior:?}\n", origin.key());
        hex::encode(Sha256::new().chain_update(head).chain_update(&self.cudnn_json).finalize())
    }
}
