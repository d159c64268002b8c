//! The files that a run writes: the CSV, the page and the errata.

use std::path::PathBuf;

use anyhow::Result;
use common::report::json::Environment;
use common::run::arguments;
use tools::errata_file::ErrataFile;

use crate::args::Args;
use crate::case::Case;
use crate::result::CaseResult;
use crate::supervisor::Outcome;
use crate::{html, print};

pub struct Outputs {
    csv: Option<PathBuf>,
    html: Option<PathBuf>,
    errata: Option<ErrataFile>,
    steps: Option<u64>,
    coverage: Vec<String>,
}

impl Outputs {
    /// A file that cannot be written is better refused now than after an hour's tuning.
    pub fn open(args: &Args, steps: Option<u64>, coverage: Vec<String>) -> Result<Outputs> {
        args.flags.filter()?;
        let errata = args
            .write_errata
            .as_ref()
            .map(|file| ErrataFile::open(file, &args.flags))
            .transpose()?;
        [&args.csv, &args.html]
            .into_iter()
            .flatten()
            .try_for_each(|file| files::require_writable(file))?;
        Ok(Outputs { csv: args.csv.clone(), html: args.html.clone(), errata, steps, coverage })
    }

    /// Gives the errata a rule for each of a result's faults.
    pub fn add(&mut self, case: &Case, result: &CaseResult, place: &Environment) {
        let (Some(errata), Ok(problem)) = (&mut self.errata, case.task.problem()) else { return };
        errata.block(&result.section.plans, &result.flags, &problem.graphs(), place);
        for form in case.task.forms() {
            for tried in result.comparisons.iter().filter(|tried| tried.name == form.name) {
                let graphs = std::slice::from_ref(&form.graph);
                errata.block(&tried.section.plans, &form.problem.flags(), graphs, place);
            }
        }
    }

    pub fn save(
        &self,
        Outcome { environment, results, .. }: &Outcome,
        verdict: &str,
    ) -> Result<()> {
        if let Some(file) = &self.csv {
            files::write(file, print::csv(results)?)?;
        }
        if let Some(file) = &self.html {
            files::write(
                file,
                html::page(environment, results, self.steps, &self.coverage, verdict)?,
            )?;
        }
        self.errata.iter().try_for_each(ErrataFile::save)
    }
}

/// Empties an earlier run's reports, which would pass for this one's. Other files are left alone.
pub fn withdraw(verdict: &str) -> Result<()> {
    let page = html::page(&Environment::default(), &[], None, &[], verdict)?.into_bytes();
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
