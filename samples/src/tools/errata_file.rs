//! `--write-errata`: a file that gains the narrowest rule for each wrong or failed plan.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cudnn::errata::{Errata, Rule, Subject};
use cudnn::{GraphBuilder, Version};

use common::report::json::{Environment, PlanRow};
use common::run::flags::{self, Flags};

pub struct ErrataFile {
    file: PathBuf,
    errata: Errata,
}

impl ErrataFile {
    /// It keeps the file's own rules, and those of `--errata`.
    pub fn open(file: &Path, flags: &Flags) -> Result<ErrataFile> {
        let has_rules = file.metadata().is_ok_and(|old| old.is_file() && old.len() > 0);
        let errata = flags::read_errata(&Vec::from_iter(has_rules.then(|| file.to_owned())))?;
        let mut opened = ErrataFile { file: file.to_owned(), errata };
        flags.filter()?.errata().rules.iter().for_each(|rule| opened.add(rule.clone()));
        Ok(files::require_writable(file).map(|()| opened)?)
    }

    /// Adds a rule for each faulty plan of the problem that has these flags and graphs.
    pub fn block(
        &mut self,
        plans: &[PlanRow],
        flags: &str,
        graphs: &[GraphBuilder],
        on: &Environment,
    ) {
        let (cudnn, arch) = (Version(on.cudnn_version.unwrap_or(0)), on.arch.unwrap_or(0));
        for row in plans.iter().filter(|row| row.outcome.is_fault()) {
            let graph = graphs.iter().find(|graph| graph.tag() == row.tag.operations);
            let subject = graph
                .into_iter()
                .fold(Subject::new(row.tag.clone(), cudnn, arch), Subject::in_graph);
            let name = row.defect.as_deref().unwrap_or("found");
            let mut rule =
                Rule::for_exactly(&format!("{name}-{}", self.errata.rules.len() + 1), &subject);
            let cause =
                row.reason.as_deref().unwrap_or_default().lines().next().unwrap_or_default();
            rule.comment = format!("{} with {flags}: {cause}", row.outcome);
            self.add(rule);
        }
    }

    /// With nothing to add, a file keeps the form that its author gave it.
    pub fn save(&self) -> Result<()> {
        if !self.file.is_file() || Errata::load(&self.file).ok().as_ref() != Some(&self.errata) {
            files::write(&self.file, self.errata.to_json())?;
        }
        Ok(())
    }

    fn add(&mut self, rule: Rule) {
        let is_the_same = |old: &Rule| {
            let mut renamed = rule.clone();
            (renamed.id, renamed.comment) = (old.id.clone(), old.comment.clone());
            renamed == *old
        };
        if !self.errata.rules.iter().any(is_the_same) {
            self.errata.rules.push(rule);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::problems::FAMILIES;

    #[test]
    fn written_errata_block_the_faulty_plan_and_no_neighbour() {
        let graphs = |more: &str| {
            (FAMILIES[0].parse)(&format!("--input 2,4,9,9 --filter 8,4,3,3 --post-pad 1 {more}"))
                .unwrap()
                .0
                .graphs()
        };
        let plans = json!([{"tag": "ConvFwd_eng5_k2=4", "outcome": "incorrect"}, {"tag": "ConvFwd_eng5_k2=3", "outcome": "passed"}]);
        let on =
            Environment { cudnn_version: Some(91900), arch: Some(90), ..Environment::default() };
        let mut file = ErrataFile { file: PathBuf::new(), errata: Errata::default() };
        for _ in 0..2 {
            file.block(
                &serde_json::from_value::<Vec<_>>(plans.clone()).unwrap(),
                "",
                &graphs(""),
                &on,
            );
        }

        let written = Errata::from_json(&file.errata.to_json()).unwrap();
        let blocks = |knob: u32, version, more: &str| {
            let subject = Subject::new(
                format!("ConvFwd_eng5_k2={knob}").parse().unwrap(),
                Version(version),
                90,
            );
            written.blocks(&subject.in_graph(&graphs(more)[0])).is_some()
        };
        assert!(written.rules.len() == 1 && blocks(4, 91900, ""));
        assert!(!blocks(3, 91900, "") && !blocks(4, 91901, ""));
        assert!(!blocks(4, 91900, "--input 3,4,9,9") && !blocks(4, 91900, "--pad 1"));
    }
}
