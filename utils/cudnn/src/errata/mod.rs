//! Block lists for plans that are known to be faulty, in cudnn-frontend's JSON format.
//!
//! ```
//! use cudnn::errata::{Errata, Subject};
//!
//! let errata = Errata::from_json(
//!     r#"{"version": 1, "rules": [{"operation": "ConvFwd", "engine": 7, "knob": "k2=4"}]}"#,
//! )?;
//! let plan = |tag: &str| tag.parse().map(|tag| Subject::new(tag, cudnn::Version(91900), 90));
//! assert!(errata.blocks(&plan("ConvFwd_eng7_k2=4_k3=0")?).is_some());
//! assert!(errata.blocks(&plan("ConvFwd_eng7_k2=41")?).is_none());
//! # Ok::<(), cudnn::Error>(())
//! ```

mod json;
mod operations;
mod rule;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use self::rule::{Rule, Subject};
use crate::{Error, Result};

/// A list of rules. The default blocks nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Errata {
    /// The rules, in the file's order.
    pub rules: Vec<Rule>,
}

impl Errata {
    /// Reads a whole document or nothing: one bad rule or unknown field is an error naming it.
    pub fn from_json(text: &str) -> Result<Self> {
        json::read(text).map(|rules| Errata { rules }).map_err(Error::Invalid)
    }

    /// Reads a file, as [`Self::from_json`] does.
    pub fn load(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        Self::from_json(&text).map_err(|error| files::Error::new(path, error).into())
    }

    /// The document that [`Self::from_json`] reads back.
    pub fn to_json(&self) -> String {
        json::write(&self.rules)
    }

    /// The first rule that matches.
    pub fn blocks(&self, subject: &Subject) -> Option<&Rule> {
        self.blocks_if(subject, |_| true)
    }

    /// The first rule that matches and that the caller's predicate agrees with.
    pub fn blocks_if(&self, subject: &Subject, agrees: impl Fn(&Rule) -> bool) -> Option<&Rule> {
        self.rules.iter().find(|rule| rule.mismatch(subject).is_none() && agrees(rule))
    }
}
