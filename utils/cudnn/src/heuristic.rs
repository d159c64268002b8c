//! The modes of cuDNN's heuristics.

use std::fmt;
use std::str::FromStr;

use cudnn_sys::cudnnBackendHeurMode_t as RawMode;

use crate::descriptor::Named;
use crate::{Error, Result};

/// A way to ask cuDNN for engine configs without running any.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Heuristic {
    /// A quick ranking by expected speed.
    A,
    /// A slower ranking that is meant to be more accurate.
    B,
    /// Configs that are likely to work, in no order of speed.
    Fallback,
}

impl Heuristic {
    /// Every mode.
    pub const ALL: [Heuristic; 3] = [Heuristic::A, Heuristic::B, Heuristic::Fallback];

    pub(crate) fn raw(self) -> Named<RawMode> {
        match self {
            Heuristic::A => Named(RawMode::CUDNN_HEUR_MODE_A, "A"),
            Heuristic::B => Named(RawMode::CUDNN_HEUR_MODE_B, "B"),
            Heuristic::Fallback => Named(RawMode::CUDNN_HEUR_MODE_FALLBACK, "FALLBACK"),
        }
    }
}

impl fmt::Display for Heuristic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.raw().1.to_ascii_lowercase())
    }
}

impl FromStr for Heuristic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|mode| mode.raw().1.eq_ignore_ascii_case(text));
        found.ok_or_else(|| Error::Invalid("the heuristic modes are a, b and fallback".into()))
    }
}
