use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, KnobType, Result};

/// The name of a config or plan, such as `ConvFwd_eng1_k2=4_k3=0`.
///
/// Engine numbers and knobs change meaning between GPUs and cuDNN versions.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PlanTag {
    /// The graph's tag.
    pub operations: String,
    /// The engine's global index.
    pub engine: u32,
    /// The knobs that were set.
    pub knobs: BTreeMap<KnobType, i64>,
}

impl PlanTag {
    /// Reads one knob setting, such as `TILE_SIZE=4` or `k2=4`.
    pub fn parse_knob(text: &str) -> Result<(KnobType, i64)> {
        let parsed = text.split_once('=').and_then(|(name, value)| {
            Some((KnobType::from_name(name)?, value.trim().parse().ok()?))
        });
        parsed.ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not a knob like TILE_SIZE=4 or k2=4"))
        })
    }

    /// Whether the operations are these. Old tags write `ReluFwd` for `RELU_FWD`.
    pub fn has_operations(&self, operations: &str) -> bool {
        let letters = |tag: &str| tag.trim().replace('_', "").to_ascii_lowercase();
        letters(&self.operations) == letters(operations)
    }
}

impl fmt::Display for PlanTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_eng{}", self.operations, self.engine)?;
        self.knobs.iter().try_for_each(|(knob, value)| write!(f, "_k{}={value}", knob.0))
    }
}

impl FromStr for PlanTag {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || Error::Invalid(format!("{text:?} is not a tag like ConvFwd_eng1_k2=4"));
        let text = text.trim();
        let split = text.to_ascii_lowercase().rfind("_eng").ok_or_else(malformed)?;
        let mut parts = text[split + "_eng".len()..].split('_');
        let engine = parts.next().and_then(|number| number.parse().ok()).ok_or_else(malformed)?;
        let mut knobs = BTreeMap::new();
        for part in parts {
            let (knob, value) = PlanTag::parse_knob(part).map_err(|_| malformed())?;
            if knobs.insert(knob, value).is_some() {
                return Err(Error::Invalid(format!("{text:?} sets k{} twice", knob.0)));
            }
        }
        Ok(PlanTag { operations: text[..split].to_owned(), engine, knobs })
    }
}

impl TryFrom<String> for PlanTag {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<PlanTag> for String {
    fn from(tag: PlanTag) -> String {
        tag.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_round_trip_with_knobs_in_numeric_order() {
        let tag: PlanTag = "ConvFwd_ADD_RELU_FWD_eng45_k14=6_k2=-1_k99=3".parse().unwrap();
        assert_eq!(tag.to_string(), "ConvFwd_ADD_RELU_FWD_eng45_k2=-1_k14=6_k99=3");
        assert!(tag.has_operations("ConvFwd_Add_ReluFwd"));
        assert!(!tag.has_operations("ConvFwd"));
    }

    #[test]
    fn malformed_tags_are_refused() {
        for text in ["", "ConvFwd", "ConvFwd_eng", "ConvFwd_eng-1", "A_eng1_k2", "A_eng1_k2=1_k2=2"]
        {
            assert!(text.parse::<PlanTag>().is_err(), "{text}");
        }
    }
}
