//! cuDNN's reasons for turning a graph down, merged into a few lines.
//!
//! Its log has a block for each config: a line of JSON that names the engine, then the reason, then
//! a line for each function that passed the refusal on.

use std::cmp::Reverse;
use std::fmt;

use itertools::Itertools;

use crate::Status;

const MOST_SHOWN: usize = 4;
const LONGEST_REASON: usize = 200;

/// What can go from a condition in cuDNN's source without changing its sense.
const CLUTTER: [&str; 9] = [
    "this->",
    "cfo->",
    "getDeviceProp()->",
    "DescriptorPtr()->get",
    "().kern_type",
    "().api_type",
    "CUDNN_DTYPE_",
    "CUDNN_DATA_",
    "CUDNN_POINTWISE_",
];

/// What each status is about, the most telling first.
const SUBJECTS: [(Status, &str); 10] = [
    (Status::NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING, "a missing library"),
    (Status::NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE, "a missing library"),
    (Status::NOT_SUPPORTED_LAYOUT, "the layout"),
    (Status::NOT_SUPPORTED_DATA_TYPE, "the types"),
    (Status::NOT_SUPPORTED_SHAPE, "the sizes"),
    (Status::NOT_SUPPORTED_PADDING, "the padding"),
    (Status::NOT_SUPPORTED_ARCH_MISMATCH, "this GPU"),
    (Status::NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT, "shared memory"),
    (Status::NOT_SUPPORTED, "the problem"),
    (Status::NOT_SUPPORTED_GRAPH_PATTERN, "the operations"),
];

/// One reason, and the engines that gave it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// What kind of thing was refused.
    pub status: Status,
    /// A sentence where cuDNN has one, and else the condition in its source that held.
    pub reason: String,
    /// Their global indices.
    pub engines: Vec<u32>,
}

/// Every distinct reason, the most telling first. It prints as a few lines.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Refusals(pub Vec<Refusal>);

impl Refusals {
    pub(crate) fn from_log(log: &str) -> Refusals {
        let mut merged: Vec<Refusal> = Vec::new();
        for block in log.split("\n\n") {
            let Some((status, text)) = reasons(block).find(|(_, text)| !is_relayed(text)) else {
                continue;
            };
            let reason = text.split(" at: ").next().unwrap_or(text).trim_end_matches('.');
            let reason =
                CLUTTER.iter().fold(reason.to_owned(), |text, part| text.replace(part, ""));
            let reason = reason.split_whitespace().join(" ");
            let known = merged.iter().position(|known| known.reason == reason);
            let index = known.unwrap_or_else(|| {
                merged.push(Refusal { status, reason, engines: Vec::new() });
                merged.len() - 1
            });
            let engines = &mut merged[index].engines;
            *engines = engines.iter().copied().chain(engine(block)).sorted().dedup().collect();
        }
        // Every list has engines for other generations of GPU, which say nothing about the graph.
        if !merged.iter().all(Refusal::is_for_another_gpu) {
            merged.retain(|refusal| !refusal.is_for_another_gpu());
        }
        merged.sort_by_key(|refusal| {
            (refusal.rank(), !refusal.is_sentence(), Reverse(refusal.engines.len()))
        });
        Refusals(merged)
    }
}

impl Refusal {
    fn rank(&self) -> usize {
        let known = SUBJECTS.iter().position(|(status, _)| *status == self.status);
        known.unwrap_or(SUBJECTS.len())
    }

    fn is_sentence(&self) -> bool {
        !["==", "!=", "&&", "||", "()", "->"].iter().any(|code| self.reason.contains(code))
            && self.reason.contains(' ')
    }

    fn is_for_another_gpu(&self) -> bool {
        let reason = self.reason.to_lowercase();
        self.status == Status::NOT_SUPPORTED_ARCH_MISMATCH
            && !["bf16", "bfloat", "fp8", "fp4", "int8"].iter().any(|dtype| reason.contains(dtype))
    }
}

/// The status and text of each line that has a reason.
fn reasons(block: &str) -> impl Iterator<Item = (Status, &str)> {
    block.lines().filter_map(|line| {
        let (status, text) = line.split_once("CUDNN_STATUS_")?.1.split_once("; Reason: ")?;
        Some((Status::from_name(status).unwrap_or(Status::NOT_SUPPORTED), text.trim()))
    })
}

/// The first reason in one call's error text.
pub(crate) fn first_reason(text: &str) -> Option<&str> {
    reasons(text).map(|(_, reason)| reason).find(|reason| !is_relayed(reason))
}

/// Whether a line only passes on the status of a call, such as `finalize_internal()`.
fn is_relayed(text: &str) -> bool {
    let is_plain_call =
        !text.contains(['!', '=', '&', '|']) && !text.replace(", ", "").contains(' ');
    text.is_empty()
        || text == "status"
        || text.contains("CUDNN_STATUS_")
        // The heuristics' way of saying that they have nothing to propose.
        || text.contains("global index -1")
        || (is_plain_call && text.ends_with(')'))
}

fn engine(block: &str) -> Option<u32> {
    block.split_once("\"engineId\":")?.1.split([',', '}']).next()?.parse().ok()
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = SUBJECTS.get(self.rank()).map_or("the problem", |(_, subject)| subject);
        match &self.engines[..] {
            [] => write!(f, "cuDNN objects")?,
            [one] => write!(f, "engine {one} objects")?,
            few @ ([_, _] | [_, _, _]) => write!(f, "engines {} object", few.iter().join(", "))?,
            many => write!(f, "{} engines object", many.len())?,
        }
        let cut = if self.reason.chars().count() > LONGEST_REASON { "…" } else { "" };
        write!(f, " to {subject}: {:.LONGEST_REASON$}{cut}", self.reason)
    }
}

impl fmt::Display for Refusals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f
                .write_str("cuDNN gives no reason: none of its engines is made for such a graph");
        }
        // The best reason of each kind comes before a second one of any.
        let (best, others): (Vec<_>, Vec<_>) = (0..self.0.len())
            .partition(|&at| at == 0 || self.0[at - 1].status != self.0[at].status);
        let shown = best.into_iter().chain(others).take(MOST_SHOWN).sorted();
        write!(f, "{}", shown.map(|at| &self.0[at]).format("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(engine: u32, status: &str, reason: &str) -> String {
        format!(
            "{{\"engineId\":{engine},\"smVersion\":900,\"knobChoices\":{{}}}}\n\
             Warning: CUDNN_STATUS_{status}; Reason: {reason}\n\
             Warning: CUDNN_STATUS_{status}; Reason: check(node, port)\n\
             Warning: CUDNN_STATUS_NOT_SUPPORTED; Reason: ptr->isSupported()\n\n"
        )
    }

    #[test]
    fn reasons_are_merged_and_ranked_and_noise_is_left_out() {
        let other_gpu = block(9, "NOT_SUPPORTED_ARCH_MISMATCH", "deviceVer < 1000");
        let log = [
            other_gpu.clone(),
            block(1, "NOT_SUPPORTED", "engine.getStatus()"),
            block(3, "NOT_SUPPORTED_GRAPH_PATTERN", "no such pattern at: true"),
            block(5, "NOT_SUPPORTED_LAYOUT", "!is_NHWC"),
            block(4, "NOT_SUPPORTED_LAYOUT", "x must be NHWC. at: !nhwc"),
            block(2, "NOT_SUPPORTED_LAYOUT", "x must be NHWC. at: !nhwc"),
            block(4, "NOT_SUPPORTED_LAYOUT", "x must be NHWC. at: !nhwc"),
        ];
        assert_eq!(
            Refusals::from_log(&log.concat()).to_string(),
            "engines 2, 4 object to the layout: x must be NHWC\n\
             engine 5 objects to the layout: !is_NHWC\n\
             engine 3 objects to the operations: no such pattern"
        );
        let alone = Refusals::from_log(&other_gpu).to_string();
        assert_eq!(alone, "engine 9 objects to this GPU: deviceVer < 1000");
        assert!(Refusals::from_log("").to_string().contains("no reason"));
    }
}
