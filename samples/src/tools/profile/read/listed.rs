//! What `--list` prints: a problem's flags, and in a comment its name and count.

use anyhow::Result;

use super::found::{Format, Found, Line};
use crate::case::{Case, WITHOUT_TF32};

pub struct Listed;

pub fn is_one(line: &str) -> bool {
    ["--op ", "--input ", "--family "].iter().any(|flag| line.starts_with(flag))
}

impl Format for Listed {
    fn read(&mut self, line: &Line, found: &mut Found) {
        if is_one(line.own) {
            found.is_typed = true;
            match case(line.own) {
                Ok(case) => found.cases.push(case),
                Err(cause) => found.complain(line, cause),
            }
        }
    }
}

fn case(line: &str) -> Result<Case> {
    let (flags, comment) = line.split_once('#').unwrap_or((line, ""));
    let named = flags.strip_prefix("--family ").map(|rest| rest.trim_start());
    let (family, flags) =
        named.map_or(("conv", flags), |it| it.split_once(' ').unwrap_or((it, "")));
    let mut case = Case::parse(&family.to_lowercase(), flags)?;
    let mut name = serde_json::Deserializer::from_str(comment).into_iter();
    case.name = name.next().and_then(Result::ok).unwrap_or_default();
    let rest = comment[name.byte_offset()..].trim();
    let count = rest.strip_prefix('×').and_then(|count| count.split(',').next()?.parse().ok());
    (case.count, case.origin.no_tf32) = (count.unwrap_or(1), rest.contains(WITHOUT_TF32));
    Ok(case)
}
