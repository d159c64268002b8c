//! Faults of cuDNN itself that have been reproduced, and the plans that they touch.
//!
//! No such plan is handed out, unless a filter [allows it](crate::PlanFilter::allow_defects). To ask
//! about one that was allowed:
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
mod graphs;
mod known;
mod known_attention;
mod plans;
#[cfg(test)]
mod tests;
mod trials;

pub use self::defect::{Defect, Guard, Match, Sighting, Symptom};
pub use self::graphs::{by_id, met_by};
pub(crate) use self::graphs::{conditions_met, rewritten};
pub use self::known::KNOWN;
pub use self::plans::{matching, showing, varying};
pub(crate) use self::trials::rounds_to_tf32;
