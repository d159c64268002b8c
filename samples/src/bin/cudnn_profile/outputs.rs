//! The files that a run writes: the CSV, the page and the errata.

use anyhow::Result;
use common::ops::conv::Problem;
use common::report::json::Environment;
use common::run::{arguments, flags};
use cudnn::errata::{Errata, Rule, Subject};
use serde::Deserialize;

use crate::args::Args;
use crate::case::Case;
use crate::supervisor::Outcome;
use crate::{html, print};

/// A file that cannot be written is better refused now than after an hour's tuning.
pub fn require_writable(args: &Args) -> Result<()> {
    let mut outputs = [&args.csv, &args.html, &args.write_errata].into_iter().flatten();
    Ok(outputs.try_for_each(|file| files::require_writable(file))?)
}

/// The rules that `--write-errata` must keep: its file's own, and those of `--errata`.
pub fn known_errata(args: &Args) -> Result<Errata> {
    let has_rules =
        |file: &_| std::fs::metadata(file).is_ok_and(|old| old.is_file() && old.len() > 0);
    let own = Vec::from_iter(args.write_errata.clone().filter(has_rules));
    let mut known = flags::read_errata(&own)?;
    for rule in args.flags.filter()?.errata().rules.clone() {
        add(&mut known, rule);
    }
    Ok(known)
}

fn add(errata: &mut Errata, rule: Rule) {
    let is_the_same = |old: &Rule| {
        let mut renamed = rule.clone();
        (renamed.id, renamed.comment) = (old.id.clone(), old.comment.clone());
        renamed == *old
    };
    if !errata.rules.iter().any(is_the_same) {
        errata.rules.push(rule);
    }
}

/// Empties an earlier run's reports, which would pass for this one's. Other files are left alone.
pub fn withdraw(verdict: &str) -> Result<()> {
    let page = html::page(&Environment::default(), &[], verdict)?.into_bytes();
    let title = page.windows(14).position(|words| words == b"cudnn_profile:").unwrap_or(0);
    let headings = print::csv(&[])?;
    for (flag, start, empty) in
        [("--html", &page[..title + 14], &page), ("--csv", &headings, &headings)]
    {
        let file = arguments::output_of(flag).unwrap_or_default().filter(|file| file.is_file());
        if let Some(file) =
            file.filter(|file| std::fs::read(file).is_ok_and(|old| old.starts_with(start)))
        {
            files::write(&file, empty)?;
        }
    }
    Ok(())
}

pub fn save(
    args: &Args,
    outcome: &Outcome,
    cases: &[Case],
    known: &Errata,
    verdict: &str,
) -> Result<()> {
    if let Some(file) = &args.csv {
        files::write(file, print::csv(&outcome.results)?)?;
    }
    if let Some(file) = &args.html {
        files::write(file, html::page(&outcome.environment, &outcome.results, verdict)?)?;
    }
    if let Some(file) = &args.write_errata {
        // With nothing to add, a file keeps the form that its author gave it.
        let errata = errata(outcome, cases, known);
        if !file.is_file() || Errata::load(file).ok().as_ref() != Some(&errata) {
            files::write(file, errata.to_json())?;
        }
    }
    Ok(())
}

fn errata(outcome: &Outcome, cases: &[Case], known: &Errata) -> Errata {
    let (version, arch) =
        (outcome.environment.cudnn_version.unwrap_or(0), outcome.environment.arch.unwrap_or(0));
    let mut errata = known.clone();
    let sections = outcome.results.iter().zip(cases).flat_map(|(result, case)| {
        let forms = result.comparisons.iter().filter_map(|form| {
            Some((Problem::deserialize(&form.section.problem).ok()?, &form.section))
        });
        forms.chain([(case.problem.clone(), &result.section)])
    });
    for (problem, section) in sections {
        for row in section.plans.iter().filter(|row| row.outcome.is_fault()) {
            let mut subject = Subject::new(row.tag.clone(), cudnn::Version(version), arch);
            (subject.input, subject.filter) =
                (problem.x().dims().to_vec(), problem.w().dims().to_vec());
            let mut rule =
                Rule::for_exactly(&format!("profile-{}", errata.rules.len() + 1), &subject);
            rule.comment = format!(
                "{} with {problem}: {}",
                row.outcome,
                row.reason.as_deref().unwrap_or_default().lines().next().unwrap_or_default()
            );
            add(&mut errata, rule);
        }
    }
    errata
}

#[cfg(test)]
mod tests {
    use common::ops::family::Family;
    use serde_json::json;

    use super::*;
    use crate::result;

    #[test]
    fn written_errata_block_the_faulty_plan_and_no_neighbour() {
        let case = Case {
            problem: Problem::parse("--input 2,4,9,9 --filter 8,4,3,3").unwrap(),
            name: String::new(),
            count: 1,
        };
        let row = |tag: &str, outcome: &str| json!({"tag": tag, "engine": 5, "knobs": {}, "notes": [], "outcome": outcome});
        let mut result = result::CaseResult::new(&case.task(), &case.problem);
        result.section.plans = serde_json::from_value(json!([
            row("ConvFwd_eng5_k2=4", "incorrect"),
            row("ConvFwd_eng5_k2=3", "passed")
        ]))
        .unwrap();
        let mut outcome = Outcome { results: vec![result], ..Outcome::default() };
        (outcome.environment.cudnn_version, outcome.environment.arch) = (Some(91900), Some(90));

        let written =
            Errata::from_json(&errata(&outcome, &[case], &Errata::default()).to_json()).unwrap();
        let blocks = |tag: &str, version, batch| {
            let mut subject = Subject::new(tag.parse().unwrap(), cudnn::Version(version), 90);
            (subject.input, subject.filter) = (vec![batch, 4, 9, 9], vec![8, 4, 3, 3]);
            written.blocks(&subject).is_some()
        };
        assert!(blocks("ConvFwd_eng5_k2=4", 91900, 2));
        assert!(
            !blocks("ConvFwd_eng5_k2=3", 91900, 2)
                && !blocks("ConvFwd_eng5_k2=4", 91901, 2)
                && !blocks("ConvFwd_eng5_k2=4", 91900, 3)
        );
    }
}
