use cudnn_sys::{cudnnBackendBehaviorNote_t, cudnnBackendNumericalNote_t};
use serde::{Deserialize, Serialize};

use crate::descriptor::{Descriptor, attr};
use crate::{BehaviorNote, NumericalNote, Result};

/// What cuDNN says about an engine.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notes {
    /// What affects its results.
    pub numerical: Vec<NumericalNote>,
    /// What affects how it is used.
    pub behavior: Vec<BehaviorNote>,
}

impl Notes {
    /// Whether it carries a numerical note.
    pub fn has(&self, note: NumericalNote) -> bool {
        self.numerical.contains(&note)
    }

    /// Whether building its plans compiles a kernel.
    pub fn compiles_at_run_time(&self) -> bool {
        self.behavior.contains(&BehaviorNote::RUNTIME_COMPILATION)
    }

    /// The names of the numerical notes, then of the behaviour notes.
    pub fn names(&self) -> Vec<String> {
        let numerical = self.numerical.iter().map(ToString::to_string);
        numerical.chain(self.behavior.iter().map(ToString::to_string)).collect()
    }

    /// Whether its sums may lose more than their inputs' and results' rounding.
    pub(crate) fn is_rough(&self) -> bool {
        use NumericalNote as Note;
        [Note::WINOGRAD, Note::FFT, Note::REDUCED_PRECISION_REDUCTION]
            .into_iter()
            .any(|note| self.has(note))
    }

    pub(crate) fn of(engine: &Descriptor) -> Result<Self> {
        let numerical =
            engine.get_all::<cudnnBackendNumericalNote_t>(attr!(ENGINE_NUMERICAL_NOTE))?;
        let behavior = engine.get_all::<cudnnBackendBehaviorNote_t>(attr!(ENGINE_BEHAVIOR_NOTE))?;
        Ok(Notes {
            numerical: numerical.iter().map(|note| NumericalNote(note.0)).collect(),
            behavior: behavior.iter().map(|note| BehaviorNote(note.0)).collect(),
        })
    }
}
