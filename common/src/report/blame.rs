//! Which plans of a chain a wrong result is held against, and whether a known defect explains it.

use cudnn::Plan;
use cudnn::defects::{self, Match, Symptom};
use verify::Verdict;

/// The plans that may have caused the first wrong output, or the one among them with a known defect.
/// `checked` names the outputs that were compared.
pub fn suspects<'a>(
    chain: &[&'a Plan],
    checked: &[&str],
    verdict: &Verdict,
) -> Vec<(&'a Plan, Option<Match>)> {
    let writes = |plan: &Plan, is_it: &dyn Fn(&str) -> bool| {
        plan.graph()
            .bound_tensors()
            .any(|tensor| plan.graph().writes(tensor) && is_it(&tensor.name))
    };
    let is_wrong = |name: &str| verdict.wrong.iter().any(|wrong| wrong.tensor == name);
    let leading = match chain.iter().position(|plan| writes(plan, &is_wrong)) {
        Some(first) => {
            let is_unproven =
                |plan: &&Plan| writes(plan, &|name| is_wrong(name) || !checked.contains(&name));
            chain[..=first].iter().copied().filter(is_unproven).collect()
        }
        None => chain.to_vec(),
    };
    let shows = |symptom| match symptom {
        Symptom::Wrong => true,
        Symptom::NaN => verdict.wrong.iter().any(|wrong| wrong.has_nan),
        _ => false,
    };
    let known = leading
        .iter()
        .find_map(|&plan| Some((plan, Some(defects::showing(plan.graph(), plan.tag(), shows)?))));
    known.map_or_else(|| leading.iter().map(|&plan| (plan, None)).collect(), |only| vec![only])
}

/// What a wrong plan's message says of the defect that it matches.
pub fn sentence(found: &Match) -> String {
    match found.is_seen {
        true => format!(
            "This is {found}. It is cuDNN's fault on any such GPU, and no sign of a bad card."
        ),
        false => format!("This matches {found}. It is very likely cuDNN's fault on any such GPU."),
    }
}
