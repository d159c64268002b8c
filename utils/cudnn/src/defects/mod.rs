//! Faults of cuDNN itself that have been reproduced, and the plans that they touch.
//!
//! [`crate::PlanFilter::avoid_defects`] leaves those plans out. To ask about one plan:
//!
//! ```no_run
//! # fn example(plan: &cudnn::Plan) {
//! if let Some(found) = cudnn::defects::matching(plan.graph(), plan.tag()) {
//!     eprintln!("{} matches {found}", plan.tag());
//! }
//! # }
//! ```

mod conditions;
mod defect;
mod known;

pub use self::defect::{Defect, Match, Sighting, Symptom};
pub use self::known::KNOWN;
use crate::{Graph, GraphBuilder, PlanTag, Version};

/// The first known defect whose condition this plan of `graph` meets.
pub fn matching(graph: &Graph, tag: &PlanTag) -> Option<Match> {
    let target = graph.target();
    matching_on(graph.source(), tag, target.cudnn().version(), target.arch())
}

/// Like [`matching`], for any cuDNN and architecture. It needs no library.
pub fn matching_on(
    graph: &GraphBuilder,
    tag: &PlanTag,
    cudnn: Version,
    arch: u32,
) -> Option<Match> {
    KNOWN.iter().find_map(|defect| defect.matches(graph, tag, cudnn, arch))
}

/// The defect with this id.
pub fn by_id(id: &str) -> Option<&'static Defect> {
    KNOWN.iter().find(|defect| defect.id == id)
}
