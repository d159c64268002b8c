//! A run with no cuDNN: the CPU computes the workload in its own type, against f64.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::check::bounds::Shortcuts;
use crate::check::checker::Checker;
use crate::check::trial::Trial;
use crate::numbers::dims::commas;
use crate::ops::tensor::TensorDef;
use crate::ops::workload::Precision;
use crate::report::output;
use crate::report::sheet::Sheet;
use crate::say;

pub fn compute(checker: &Checker, sheet: &Sheet, dump: Option<&Path>) -> Result<()> {
    sheet.report(|report| report.provider = Some("host".into()));
    let run = |trial: &Trial| trial.compute(Precision::Working);
    let verdict = checker.check_on_host(Shortcuts::default(), run)?;

    let row = |TensorDef { name, storage, output, .. }: &TensorDef| {
        [
            name.to_string(),
            if output.is_some() { "output" } else { "input" }.to_owned(),
            storage.dtype.to_string(),
            commas(&storage.dims),
            commas(&storage.spec().described_dims()),
            commas(storage.spec().strides()),
            output::bytes(storage.bytes()),
        ]
    };
    let headings = ["tensor", "role", "type", "sizes", "as described", "strides", ">memory"];
    output::table(&headings, checker.tensors.iter().map(row));
    sheet.section(|section| section.rel_error = Some(verdict.rel_error));
    dump.iter()
        .try_for_each(|folder| checker.dump(folder, checker.given()?, &run(checker.given()?)))?;
    ensure!(verdict.passed(), "{verdict}");
    say!(
        "The CPU computed the formula in these types, with a relative error of {} against f64.",
        output::error(Some(verdict.rel_error))
    );
    Ok(())
}
