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
/// A graph with a mistake in it has no plans, and matches nothing.
pub fn matching_on(
    graph: &GraphBuilder,
    tag: &PlanTag,
    cudnn: Version,
    arch: u32,
) -> Option<Match> {
    let mut possible = KNOWN.iter().filter(|_| graph.mistake.is_none());
    possible.find_map(|defect| defect.matches(graph, tag, cudnn, arch))
}

/// The defect with this id.
pub fn by_id(id: &str) -> Option<&'static Defect> {
    KNOWN.iter().find(|defect| defect.id == id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Conv, DataType, Layout, TensorSpec};

    fn id_for(tag: &str, graph: impl FnOnce(&mut GraphBuilder)) -> Option<&'static str> {
        let mut builder = Graph::builder();
        graph(&mut builder);
        matching_on(&builder, &tag.parse().unwrap(), Version(91900), 90)
            .map(|found| found.defect.id)
    }

    #[test]
    fn pixels_are_lost_only_where_f32_rounds_them_down_and_a_mistake_matches_nothing() {
        let fprop = |x: [u64; 4]| {
            id_for("ConvFwd_eng71", |graph| {
                let x =
                    graph.tensor("x", TensorSpec::new(DataType::F32, &x, Layout::ChannelsFirst));
                let w = graph.tensor(
                    "w",
                    TensorSpec::new(DataType::F32, &[2, 2, 1, 1], Layout::ChannelsFirst),
                );
                graph.conv_fprop(x, w, Conv::new(2));
            })
        };
        assert_eq!(fprop([97, 2, 257, 673]), Some("fprop-last-pixels-unwritten"));
        assert_eq!(fprop([25, 2, 37_500, 119]), Some("fprop-last-pixels-unwritten"));
        assert_eq!([fprop([97, 2, 257, 672]), fprop([97, 3, 257, 673])], [None, None]);
    }
}
