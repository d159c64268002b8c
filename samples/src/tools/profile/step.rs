//! What one step of a traced program would save.

use itertools::Itertools;
use serde::Serialize;

use crate::result::CaseResult;

/// µs in one step, over the problems that the trace has a time for and that have a right plan.
#[derive(Debug, Serialize)]
pub struct Step {
    pub problems: usize,
    /// The traced problems that are left out.
    pub unmeasured: usize,
    pub recorded_us: f64,
    pub best_plans_us: f64,
    /// With the best forms too, and their conversions.
    pub best_forms_us: f64,
    /// Where the trace's own kernel is the fastest, it stays.
    pub saved_us: f64,
}

impl Step {
    pub fn of(results: &[CaseResult], steps: Option<u64>) -> Option<Step> {
        let times = |result: &CaseResult| {
            let (recorded, count) = (result.recorded_us?, result.count as f64);
            let least = count * result.least_micros()?;
            Some([recorded, count * result.section.time_us?, least, (recorded - least).max(0.0)])
        };
        let (measured, steps) = (results.iter().filter_map(times).collect_vec(), steps?);
        let [recorded_us, best_plans_us, best_forms_us, saved_us] = [0, 1, 2, 3]
            .map(|at| measured.iter().map(|times| times[at]).sum::<f64>() / steps as f64);
        let (problems, unmeasured) = (measured.len(), results.len() - measured.len());
        (problems > 0).then_some(Step {
            problems,
            unmeasured,
            recorded_us,
            best_plans_us,
            best_forms_us,
            saved_us,
        })
    }

    pub fn sentence(&self) -> String {
        let Step { recorded_us, best_plans_us, best_forms_us, saved_us, unmeasured, .. } = self;
        let forms = if best_forms_us < best_plans_us {
            format!(", or {best_forms_us:.0} µs with the best forms")
        } else {
            String::new()
        };
        let rest = if *unmeasured > 0 {
            format!(" Problems left out for want of a time: {unmeasured}.")
        } else {
            String::new()
        };
        format!(
            "In one step the trace spent {recorded_us:.0} µs on these problems. The best plans take {best_plans_us:.0} µs{forms}. Changing only those that gain would save {saved_us:.0} µs, or {:.0}%.{rest}",
            100.0 * saved_us / recorded_us.max(f64::MIN_POSITIVE)
        )
    }
}

/// The costliest first.
pub fn ranked(results: &[CaseResult]) -> Vec<&CaseResult> {
    results.iter().sorted_by(|a, b| b.weight().total_cmp(&a.weight())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Case;

    #[test]
    fn a_step_saves_only_where_a_plan_beats_the_trace() {
        let results = [(Some(100.0), Some(5.0)), (Some(400.0), Some(150.0)), (Some(70.0), None)]
            .map(|(recorded_us, time_us)| {
                let mut result = CaseResult::new(&Case {
                    count: 4,
                    recorded_us,
                    ..Case::parse("matmul", "").unwrap()
                })
                .unwrap();
                result.section.time_us = time_us;
                result
            });
        let step = Step::of(&results, Some(2)).unwrap();
        assert_eq!(
            (step.recorded_us, step.best_plans_us, step.saved_us, step.unmeasured),
            (250.0, 310.0, 40.0, 1)
        );
        assert_eq!(ranked(&results)[0].recorded_us, Some(400.0));
        assert!(Step::of(&results, None).is_none());
    }
}
