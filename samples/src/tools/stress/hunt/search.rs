//! One worker's share of a hunt: take the next problem, examine it, and shrink what is new.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::draw::Probe;
use super::examine::Examined;
use super::shrink::shrink;
use super::tally::Tally;

/// Where each try compiles, shrinking could otherwise take longer than the hunt.
const SHRINKING: Duration = Duration::from_secs(20);

/// `examine` gives `None` when the hunt must end.
pub fn search(
    problems: impl Iterator<Item = (u64, Probe)>,
    mut examine: impl FnMut(&Probe) -> Option<Examined>,
    tally: &Mutex<Tally>,
) {
    for (number, probe) in problems {
        let Some(examined) = examine(&probe) else { return };
        let (new, started) = (tally.lock().unwrap().add(number, &probe, &examined), Instant::now());
        for at in new {
            let (cause, start) = {
                let finding = &tally.lock().unwrap().failures[at];
                (finding.cause.clone(), finding.smallest.clone())
            };
            shrink(start.task.clone(), |task| {
                let smaller = Probe { task: task.clone(), ..start.clone() };
                let failures = (started.elapsed() < SHRINKING)
                    .then(|| examine(&smaller))??
                    .failures(&task.family);
                let same = failures.into_iter().find(|failure| failure.cause == cause);
                Some(
                    same.map(|failure| tally.lock().unwrap().failures[at].narrow(smaller, failure))
                        .is_some(),
                )
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use common::ops::conv::{Op, Problem};
    use common::ops::family::Family;
    use common::ops::problem::AnyProblem;
    use common::report::status::Status;
    use serde_json::json;
    use tools::problems::FAMILIES;
    use verify::{Checker, Fill, Precision, Shortcuts, Source, Trial};

    use super::super::draw;
    use super::*;

    /// Two engines on the host. Number 7 negates a dilated weight gradient.
    fn examine(probe: &Probe) -> Option<Examined> {
        let problem = Problem::parse(&probe.task.flags).unwrap();
        let source = Source { seed: 1, fill: probe.fill, load: None };
        let checker = Checker::new(problem.computation().unwrap(), source);
        let row = |engine: u32| {
            let is_dilated = problem.dilation.iter().any(|&step| step > 1);
            let verdict = checker.check_on_host(Shortcuts::default(), |trial: &Trial| {
                let mut outputs = trial.compute(Precision::Reference)?;
                if engine == 7 && problem.op == Op::Wgrad && is_dilated {
                    let negated = outputs["w"].iter().map(|dw| -dw).collect();
                    outputs.insert("w".into(), std::sync::Arc::new(negated));
                }
                Ok(outputs)
            });
            let fault = verdict.ok()?.fault;
            let outcome = if fault.is_some() { "incorrect" } else { "passed" };
            serde_json::from_value(
                json!({"tag": format!("Host_eng{engine}"), "outcome": outcome, "reason": fault}),
            )
            .ok()
        };
        let mut examined = Examined::default();
        examined.section.plans = [1, 7].into_iter().filter_map(row).collect();
        Some(examined)
    }

    #[test]
    fn a_planted_wrong_engine_is_found_once_and_shrunk() {
        let tally = Mutex::default();
        let problems =
            (0..120).map(|number| (number, draw::problem(&FAMILIES[..1], Fill::Normal, 1, number)));
        search(problems, examine, &tally);
        let mut tally: Tally = tally.into_inner().unwrap();
        tally.describe(&[]);
        let [finding] = &tally.failures[..] else { panic!("{:?}", tally.failures) };
        assert!(finding.count > 1 && finding.plan.as_deref() == Some("Host_eng7"), "{finding:?}");
        let smallest = Problem::parse(&finding.smallest.task.flags).unwrap();
        assert!(smallest.op == Op::Wgrad && smallest.dilation.contains(&2), "{smallest}");
        assert!(smallest.input.iter().product::<u64>() <= 3, "{smallest}");
        assert!(
            finding.command.contains(&smallest.flags()) && finding.report.contains("wrong result")
        );
        assert_eq!(tally.verdict().0, Status::Failed);
    }
}
