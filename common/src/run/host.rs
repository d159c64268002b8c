//! A run with no cuDNN: the CPU evaluates the graphs in their own types, against f64.

use anyhow::{Result, ensure};
use verify::{Precision, Shortcuts, TensorDef, Trial};

use super::state::Run;
use crate::numbers::dims::commas;
use crate::report::output;
use crate::say;

impl Run {
    /// For a device profile too, where a lesson has no graph that cuDNN could plan.
    pub fn compute_on_host(&self) -> Result<()> {
        self.sheet.report(|report| report.provider = Some("host".into()));
        let (checker, compute) =
            (self.checker()?, |trial: &Trial| trial.compute(Precision::Working));
        let verdict = checker.check_on_host(Shortcuts::default(), compute)?;

        let row = |TensorDef { name, storage, output, .. }: &TensorDef| {
            [
                name.to_string(),
                if output.is_some() { "output" } else { "input" }.to_owned(),
                storage.dtype().to_string(),
                commas(&storage.dims),
                commas(&storage.spec.described_dims()),
                commas(storage.spec.strides()),
                output::bytes(storage.spec.bytes()),
            ]
        };
        let headings = ["tensor", "role", "type", "sizes", "as described", "strides", ">memory"];
        output::table(&headings, checker.computation.tensors.iter().map(row));
        self.sheet.section(|section| section.rel_error = Some(verdict.rel_error));
        if let Some(folder) = &self.flags.dump {
            checker.dump(folder, checker.given()?, &compute(checker.given()?)?)?;
        }
        ensure!(verdict.passed(), "{verdict}");
        say!(
            "The CPU computed the graph in these types, with a relative error of {} against f64.",
            output::error(Some(verdict.rel_error))
        );
        Ok(())
    }
}
