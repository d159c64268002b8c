//! What one step of a traced program would save.

use common::report::output::count;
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
            let (recorded, count) = own_part(result)?;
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

/// A problem's recorded µs and count, without the matmuls that fused attention is offered for.
fn own_part(result: &CaseResult) -> Option<(f64, f64)> {
    let share = 1.0 - result.origin.shared_us / result.recorded_us?;
    Some((share * result.recorded_us?, share * result.count as f64))
}

/// What one change to a model would save in a step, over all the problems that it reaches.
#[derive(Debug, Serialize)]
pub struct Saving {
    pub saved_us: f64,
    /// `None` where PyTorch has no way to reach the faster plans.
    pub in_pytorch: Option<String>,
    pub family: String,
    pub costs_precision: bool,
    /// Those that gain most come first.
    pub problems: Vec<String>,
}

impl Saving {
    pub fn sentence(&self) -> String {
        let Saving { saved_us, family, problems, .. } = self;
        let unreachable =
            "PyTorch has no setting for this, so the plans would have to be called directly";
        format!(
            "{saved_us:.0} µs a step in {}, most in {}: {}.{}",
            count(problems.len(), &format!("{family} problem")),
            problems[0],
            self.in_pytorch.as_deref().unwrap_or(unreachable),
            if self.costs_precision { " This costs precision." } else { "" }
        )
    }
}

/// The greatest first. A change is made for a whole model, so the problems that it slows count against it.
pub fn savings(results: &[CaseResult], steps: Option<u64>) -> Vec<Saving> {
    let saved = |result: &CaseResult| {
        let ((recorded, count), (least, form)) = (own_part(result)?, result.fastest_way()?);
        let change = form.map(|form| &form.in_pytorch).or(result.origin.in_pytorch.as_ref());
        let (micros, family) = (
            (recorded - count * least) / steps? as f64,
            result.section.problem["family"].as_str()?,
        );
        let is_for_all = form.map_or(change.is_some(), |form| form.converts_once);
        let key = (change.cloned(), family.to_owned(), result.origin.costs_precision);
        (is_for_all || micros > 0.0).then(|| (key, (micros, result.label())))
    };
    let saving = |((in_pytorch, family, costs_precision), mut parts): (_, Vec<(f64, String)>)| {
        parts.sort_by(|a, b| b.0.total_cmp(&a.0));
        let saved_us = parts.iter().map(|part| part.0).sum();
        let problems = parts.into_iter().map(|part| part.1).collect();
        Saving { saved_us, in_pytorch, family, costs_precision, problems }
    };
    let all = results.iter().filter_map(saved).into_group_map().into_iter().map(saving);
    all.filter(|it| it.saved_us >= 1.0)
        .sorted_by(|a, b| b.saved_us.total_cmp(&a.saved_us))
        .collect()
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

    #[test]
    fn changes_rank_by_what_they_save_over_all_families() {
        let result = |family, change: Option<&str>, [recorded_us, shared_us, time_us]: [f64; 3]| {
            let mut case =
                Case { recorded_us: Some(recorded_us), ..Case::parse(family, "").unwrap() };
            (case.origin.in_pytorch, case.origin.shared_us) = (change.map(Into::into), shared_us);
            let mut result = CaseResult::new(&case).unwrap();
            result.section.time_us = Some(time_us);
            result
        };
        let results = [
            result("matmul", None, [100.0, 50.0, 60.0]),
            result("matmul", None, [10.0, 0.0, 60.0]),
            result("norm", Some("autocast"), [300.0, 0.0, 100.0]),
            result("norm", Some("autocast"), [10.0, 0.0, 30.0]),
        ];
        let ranked =
            savings(&results, Some(2)).into_iter().map(|it| (it.saved_us, it.problems.len()));
        assert_eq!(ranked.collect_vec(), [(90.0, 2), (10.0, 1)]);
    }
}
